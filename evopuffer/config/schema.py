"""The whole config, and the rules that span its sections. The settings' docstrings are the source of docs/config.md."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, Self

from pydantic import field_validator, model_validator

from evopuffer.config import large_batches
from evopuffer.config.curriculum import CurriculumConfig
from evopuffer.config.evolution import EvolutionConfig, FitnessConfig, PopulationConfig
from evopuffer.config.genes import GenesConfig
from evopuffer.config.pooling import POOLING_DEPENDENT, pooling_defaults, wants_pooling
from evopuffer.config.ppo import (
    BUDGET_DEPENDENT,
    HYPERPARAMETERS,
    PLAIN_DEFAULTS,
    PLAIN_NETWORK,
    PPOConfig,
    defaults_for_budget,
)
from evopuffer.config.sections import AgentsConfig, EnvConfig, ImitationConfig, LogConfig, NetworkConfig, TrainConfig
from evopuffer.config.values import Section

# A win or a loss carries less information than a return, so competition needs more episodes.
_COMPETITIVE_FITNESS = {"source": "evaluation", "evaluation_episodes": 64, "pick_episodes": 256}


class Config(Section):
    """The settings of a run. Only `env.id` has no default."""

    env: EnvConfig
    agents: AgentsConfig = AgentsConfig()
    population: PopulationConfig = PopulationConfig()
    network: NetworkConfig = NetworkConfig()
    ppo: PPOConfig = PPOConfig()
    evolution: EvolutionConfig = EvolutionConfig()
    fitness: FitnessConfig = FitnessConfig()
    curriculum: CurriculumConfig = CurriculumConfig()
    imitation: ImitationConfig = ImitationConfig()
    train: TrainConfig = TrainConfig()
    log: LogConfig = LogConfig()

    @property
    def horizons(self) -> list[int]:
        """Every horizon that a member may have, in ascending order."""
        evolution, gene = self.evolution, self.evolution.genes.horizon
        searched = (gene.choices or []) if evolution.searches and not gene.frozen else []
        scheduled = [change.genes["horizon"] for change in evolution.schedule if "horizon" in change.genes]
        return sorted({self.ppo.horizon, *searched, *scheduled})

    @property
    def rollout_steps(self) -> int:
        """The env steps in one member's rollout, at the longest horizon. A shorter horizon splits it into parts."""
        return self.env.num_envs * self.horizons[-1]

    @property
    def pools(self) -> bool:
        """Whether the members learn from one batch, and average their actors."""
        return self.evolution.pooling is True and self.evolution.strategy == "tournament" and self.population.size > 1

    @property
    def batch_envs(self) -> int:
        """The number of envs whose new steps make up an update's batch. One agent would need as many."""
        return self.env.num_envs * len(self.population.islands()[0])

    @property
    def member_steps(self) -> float:
        """The steps that a member learns from, if no target ends the run before."""
        return self.train.total_steps / len(self.population.islands())

    @property
    def target(self) -> float | None:
        """`train.target_fitness` as a fitness to reach or exceed, even if it is a cost."""
        return None if self.train.target_fitness is None else self.fitness.sign * self.train.target_fitness

    @property
    def starts_trained(self) -> bool:
        return bool(self.train.warm_start or self.imitation.source)

    @property
    def _explicit_genes(self) -> set[str]:
        genes = self.evolution.genes
        return genes.model_fields_set & genes.searched().keys() & set(HYPERPARAMETERS)

    def _conditional_defaults(self, section: str) -> Collection[str]:
        keys = {"ppo": [*self._explicit_genes, *BUDGET_DEPENDENT], **POOLING_DEPENDENT}
        keys["env"] = [*keys["env"], "backend"]
        competitive = {"ppo": PLAIN_DEFAULTS, "network": PLAIN_NETWORK, "fitness": _COMPETITIVE_FITNESS}
        return [*keys.get(section, ()), *(competitive.get(section, ()) if self.agents.competes else ())]

    def _replace_defaults(self, name: str, values: Mapping[str, Any]) -> None:
        """Replace a section's defaults. The keys stay unset, so that they are derived again after an override."""
        object.__setattr__(self, name, _with_defaults(getattr(self, name), values))

    @field_validator("log", mode="before")
    @classmethod
    def _trackers_take_json(cls, data: Any) -> Any:
        return _with_lists(data)

    @model_validator(mode="after")
    def _resolve_pooling(self) -> Self:
        pools, evolution = wants_pooling(self), self.evolution
        if evolution.pooling == "auto" or "pooling" not in evolution.model_fields_set:
            # The key is left unset, so that it is resolved again after an override.
            given, fields = evolution.model_fields_set - {"pooling"}, dict(evolution) | {"pooling": pools}
            object.__setattr__(self, "evolution", evolution.model_construct(given, **fields))
        for (name, *inner), values in pooling_defaults(self, pools).items():
            object.__setattr__(self, name, _with_defaults(getattr(self, name), values, *inner))
        return self

    @model_validator(mode="after")
    def _fill_a_device_env(self) -> Self:
        if self.env.is_on_device:
            self._replace_defaults("env", {"num_envs": large_batches.device_env_count(self)})
            object.__setattr__(self, "env", _with_defaults(self.env, {"num_envs": None}, "evaluation"))
        return self

    @model_validator(mode="after")
    def _fit_defaults_to_the_budget_and_batch(self) -> Self:
        # A section that comes from another config may hold the defaults of that one's budget.
        self._replace_defaults("ppo", {name: PPOConfig.model_fields[name].default for name in BUDGET_DEPENDENT})
        # A schedule's horizons have to fit the default.
        keeps_horizon = any("horizon" in change.genes for change in self.evolution.schedule)
        if not large_batches.has_large_batch(self):
            # With an LSTM, a smaller minibatch would hold only a few sequences.
            keeps_batch = keeps_horizon or self.network.recurrent != "none"
            self._replace_defaults("ppo", defaults_for_budget(self.member_steps, keeps_batch))
            return self
        self._replace_defaults("ppo", large_batches.large_batch_defaults(self, keeps_horizon))
        # The learning rate follows the number of gradient steps, and larger minibatches make fewer.
        steps = self.member_steps * PPOConfig.model_fields["minibatch_size"].default / self.ppo.minibatch_size
        self._replace_defaults("ppo", defaults_for_budget(steps, keeps_batch=True))
        gene = {"minibatch_size": large_batches.minibatch_gene(self)}
        object.__setattr__(self, "evolution", _with_defaults(self.evolution, gene, "genes"))
        return self

    @model_validator(mode="after")
    def _competition_uses_plain_ppo(self) -> Self:
        """An earlier rollout was played against other opponents, which no importance ratio corrects for."""
        if self.agents.competes:
            self._replace_defaults("ppo", PLAIN_DEFAULTS)
            self._replace_defaults("network", PLAIN_NETWORK)
        return self

    @model_validator(mode="after")
    def _widen_default_ranges(self) -> Self:
        """A value that the user chose above a gene's default range says that the full range is worth searching."""
        evolution, given = self.evolution, self.ppo.model_fields_set
        above = [
            name
            for name, row in HYPERPARAMETERS.items()
            if row.default_range and name in given and (self.ppo.initial_gene(name) or 0) > row.default_range[1]
        ]
        # In a pooled run, `varied_genes` gives most members the default in place of a rate outside the range.
        above = [name for name in above if not (self.pools and name == "learning_rate")]
        # Plain PPO needs more epochs and a higher rate.
        above += ["learning_rate", "epochs"] if self.agents.competes else []
        ranges = GenesConfig.model_validate({name: {} for name in above})
        widened = {name: getattr(ranges, name) for name in above}
        object.__setattr__(self, "evolution", _with_defaults(evolution, widened, "genes"))
        return self

    @model_validator(mode="after")
    def _clamp_defaults_to_gene_ranges(self) -> Self:
        """Member 0 starts with the `ppo` values, so a default must not lie outside a range that the user gave."""
        clamped = {}
        genes = self.evolution.genes
        for name in self._explicit_genes - self.ppo.model_fields_set:
            # `auto` depends on the network, so `configured_genes` clamps it.
            if getattr(self.ppo, name) != "auto" and (default := self.ppo.initial_gene(name)) is not None:
                clamped[name] = getattr(genes, name).nearest(default)
        self._replace_defaults("ppo", dict(self.ppo.with_genes(clamped)))
        return self

    @model_validator(mode="after")
    def _competition_has_a_fitness(self) -> Self:
        if self.agents.competes:
            if self.fitness.source == "training" and "source" in self.fitness.model_fields_set:
                raise ValueError(
                    "in competition, training games say little of skill; fitness.source should be evaluation"
                )
            self._replace_defaults("fitness", _COMPETITIVE_FITNESS)
        stages = self.curriculum.resolved_stages()
        needs_absolute_score = {
            "train.target_fitness": self.train.target_fitness is not None,
            "fitness.info_key": self.fitness.info_key,
            "a curriculum's gate": any((stage.threshold, stage.demote_below) != (None, None) for stage in stages),
        }
        for setting in filter(needs_absolute_score.get, needs_absolute_score) if self.agents.is_rated else ():
            raise ValueError(f"a rating only compares members, so {setting} needs agents.yardstick, such as random")
        return self

    @model_validator(mode="after")
    def _gate_is_not_a_cost(self) -> Self:
        stages = self.curriculum.resolved_stages() if self.fitness.minimize and not self.curriculum.info_key else []
        if any((stage.threshold, stage.demote_below) != (None, None) for stage in stages):
            raise ValueError("a curriculum's threshold is a lower limit, so fitness.minimize needs curriculum.info_key")
        return self

    @model_validator(mode="after")
    def _can_clone(self) -> Self:
        conflicts = {"train.warm_start": self.train.warm_start, "network.recurrent": self.network.recurrent != "none"}
        for setting in filter(conflicts.get, conflicts) if self.imitation.source else ():
            raise ValueError(f"imitation does not work with {setting}; remove one of them")
        return self

    @model_validator(mode="after")
    def _suits_a_device_env(self) -> Self:
        if self.env.is_on_device:
            large_batches.check_device_env(self)
        return self

    @model_validator(mode="after")
    def _genes_can_take_effect(self) -> Self:
        for shorter, longer in pairwise(self.horizons):
            if longer % shorter:
                raise ValueError(
                    "ppo.horizon and the values of evolution.genes.horizon should each divide the next, "
                    f"and {shorter} does not divide {longer}"
                )
        if len(self.horizons) > 1 and self.env.surplus_envs:
            raise ValueError("evolution.genes.horizon needs envs that step together, so env.surplus_envs should be 0")
        genes = self.evolution.genes
        if not genes.sequence_length.frozen and self.network.recurrent == "none":
            raise ValueError("evolution.genes.sequence_length does nothing unless network.recurrent is lstm")
        if not self.network.hidden and genes.width.frozen != genes.depth.frozen:
            raise ValueError("network.hidden is empty, so evolution.genes.width and depth are searched both or neither")
        return self


def _with_defaults(section: Section, values: Mapping[str, Any], subsection: str | None = None) -> Any:
    unset = {key: value for key, value in values.items() if key not in section.model_fields_set}
    if subsection:
        unset = {subsection: _with_defaults(getattr(section, subsection), values)}
    return section.model_construct(set(section.model_fields_set), **dict(section) | unset)


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value
