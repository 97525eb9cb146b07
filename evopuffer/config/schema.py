"""The whole config, and the rules that span its sections. The settings' docstrings are the source of docs/config.md."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from evopuffer.config.constraints import Constraints
from evopuffer.config.curriculum import CurriculumConfig
from evopuffer.config.evolution import EvolutionConfig, FitnessConfig, PopulationConfig
from evopuffer.config.ppo import PPOConfig
from evopuffer.config.q_critic import QCriticConfig
from evopuffer.config.sections import AgentsConfig, EnvConfig, ImitationConfig, LogConfig, NetworkConfig, TrainConfig
from evopuffer.config.values import Section


class Config(Section):
    """What was typed for a run. Only `env.id` has no default.

    `resolver.resolve` returns one in which the defaults that depend on other settings are filled in. Those are the
    run's settings, which the rest of the package receives, and the properties below are meant for them.
    """

    env: EnvConfig
    agents: AgentsConfig = AgentsConfig()
    population: PopulationConfig = PopulationConfig()
    network: NetworkConfig = NetworkConfig()
    ppo: PPOConfig = PPOConfig()
    q_critic: QCriticConfig = QCriticConfig()
    evolution: EvolutionConfig = EvolutionConfig()
    fitness: FitnessConfig = FitnessConfig()
    constraints: Constraints = Field(default_factory=dict)
    """[Limits](objectives.md#constraints) on the means of entries of `info`, as in `effort: {max: 2, reduce: sum}`."""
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
    def is_searched(self) -> bool:
        """Whether members may differ from the config and from each other."""
        return self.evolution.searches and self.population.size > 1

    @property
    def rollout_steps(self) -> int:
        """The env steps in one member's rollout, at the longest horizon. A shorter horizon splits it into parts."""
        return self.env.num_envs * self.horizons[-1]

    @property
    def batch_envs(self) -> int:
        """The number of envs whose new steps make up an update's batch. One agent would need as many."""
        return self.env.num_envs * len(self.population.islands()[0])

    @property
    def member_steps(self) -> float:
        """The steps of one island, which each of its members learns from, if no target ends the run before."""
        return self.train.total_steps / len(self.population.islands())

    @property
    def target(self) -> float | None:
        """`train.target_fitness` as a fitness to reach or exceed, even if it is a cost."""
        return None if self.train.target_fitness is None else self.fitness.sign * self.train.target_fitness

    @property
    def curve_is_validation(self) -> bool:
        """Whether plateaus are read from the validation score. It leaves out how far a policy is from its limits."""
        return self.env.validation.is_used and not self.constraints

    @property
    def starts_trained(self) -> bool:
        return bool(self.train.warm_start or self.imitation.source)

    @property
    def is_taught(self) -> bool:
        """Whether the members learn something that new weights could not learn again."""
        return self.starts_trained or bool(self.curriculum.resolved_stages())

    @field_validator("log", mode="before")
    @classmethod
    def _trackers_take_json(cls, data: Any) -> Any:
        return _with_lists(data)

    @model_validator(mode="after")
    def _competition_has_a_fitness(self) -> Self:
        if self.agents.competes and self.fitness.source == "training" and self.has_typed("fitness.source"):
            raise ValueError("in competition, training games say little of skill; fitness.source should be evaluation")
        if self.agents.competes and self.curriculum.ranges:
            raise ValueError("curriculum.ranges move by the scores of training games, which say little in competition")
        stages = self.curriculum.resolved_stages()
        needs_absolute_score = {
            "train.target_fitness": self.train.target_fitness is not None,
            "fitness.info_key": self.fitness.info_key,
            "constraints": self.constraints,
            "env.validation": self.env.validation.is_used,
            "a curriculum's gate": self.curriculum.has_automatic_stages
            or any((stage.threshold, stage.demote_below) != (None, None) for stage in stages),
        }
        setting = next(filter(needs_absolute_score.get, needs_absolute_score), None)
        if setting and self.agents.is_rated:
            raise ValueError(f"a rating only compares members, so {setting} needs agents.yardstick, such as random")
        return self

    @model_validator(mode="after")
    def _gate_is_not_a_cost(self) -> Self:
        stages = self.curriculum.resolved_stages() if self.fitness.minimize and not self.curriculum.info_key else []
        if any((stage.threshold, stage.demote_below) != (None, None) for stage in stages):
            raise ValueError("a curriculum's threshold is a lower limit, so fitness.minimize needs curriculum.info_key")
        if stages and self.curriculum.ranges:
            raise ValueError("a cost has no notion of success, so curriculum.ranges need curriculum.info_key")
        return self

    @model_validator(mode="after")
    def _env_genes_can_be_judged(self) -> Self:
        genes, fitness = self.evolution.env_genes, self.fitness
        if genes and not fitness.info_key and fitness.source == "training" and self.has_typed("fitness.source"):
            raise ValueError(
                "evolution.env_genes cannot be judged by the training rewards that they shape; "
                "set fitness.info_key, or fitness.source to evaluation"
            )
        for number, stage in enumerate(self.curriculum.resolved_stages() if genes else []):
            if shared := sorted(genes.keys() & (stage.kwargs | stage.parameters).keys()):
                raise ValueError(f"'{shared[0]}' is set both by evolution.env_genes and by curriculum stage {number}")
        return self

    @model_validator(mode="after")
    def _can_clone(self) -> Self:
        conflicts = {
            "train.warm_start": self.train.warm_start,
            "network.recurrent": self.network.recurrent != "none",
            "network.frame_stack": self.network.frame_stack > 1,
            "network.action_repeat": self.network.action_repeat > 1,
        }
        setting = next(filter(conflicts.get, conflicts), None)
        if setting and self.imitation.source:
            raise ValueError(f"imitation does not work with {setting}; remove one of them")
        return self

    @model_validator(mode="after")
    def _q_critic_alone_is_one_agent(self) -> Self:
        if self.q_critic.alone and self.has_typed("population.size") and self.population.size > 1:
            raise ValueError("q_critic.alone trains one agent, so population.size should be 1 or left out")
        return self

    @model_validator(mode="after")
    def _genes_can_take_effect(self) -> Self:
        genes = self.evolution.genes
        if not genes.sequence_length.frozen and self.network.recurrent == "none":
            raise ValueError("evolution.genes.sequence_length does nothing unless network.recurrent is lstm")
        if not genes.novelty_coef.frozen:
            raise ValueError("an island has one novelty bonus, so it is searched by evolution.genes.exploration")
        if not self.network.hidden and genes.width.frozen != genes.depth.frozen:
            raise ValueError("network.hidden is empty, so evolution.genes.width and depth are searched both or neither")
        return self


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value
