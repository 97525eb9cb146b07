"""Loads a saved policy and scores it on fresh episodes, just as a run scores its winner."""

from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from threadpoolctl import threadpool_limits

from evopuffer.clock import Clock
from evopuffer.config.loading import load_config
from evopuffer.config.resolving import Changes, with_changes
from evopuffer.config.sections import EvaluationConfig
from evopuffer.envs.adapters.instance import keeping_envs_open
from evopuffer.envs.buffers import EnvAdapter
from evopuffer.envs.episodes import evaluation_scorings
from evopuffer.envs.importing import Reference
from evopuffer.envs.lookup import Adapters, find_adapter, shared_instance
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.errors import ConfigError, warn
from evopuffer.networks.member import Member
from evopuffer.networks.policy import Policy
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.run.budget import EpisodeQuota, episode_cap
from evopuffer.run.checkpoint.stored_run import stored_config, stored_policy
from evopuffer.run.devices import choose_device
from evopuffer.run.distributed import Cluster
from evopuffer.run.rank_trainer import RankTrainer
from evopuffer.run.setup import open_engines
from evopuffer.run.state import RunState
from evopuffer.seeding import Stream

_CHANGEABLE = (
    "env.",
    "network.encoder",
    "agents.yardstick",
    "curriculum.stages",
    "fitness.max_episode_steps",
    "log.info_keys",
)
_CHANGEABLE_TEXT = ", ".join(name.rstrip(".") for name in _CHANGEABLE)


class SavedPolicy:
    """One of a run's policies, on a stage and against an opponent. None stands for the run's own choice of each."""

    def __init__(
        self, folder: Path, member: int | None, stage: int | None, opponent: object, changes: Changes, stack: ExitStack
    ) -> None:
        """`stack` closes any env that is still open at the end."""
        for key in changes:
            if not ".".join(key).startswith(_CHANGEABLE):
                raise ConfigError(
                    f"{'.'.join(key)} has no effect on an evaluation; what can change: {_CHANGEABLE_TEXT}"
                )
        self._stored = stored_policy(folder, member)
        config = with_changes(stored_config(folder, changes), changes)
        _warn_of_overridden_changes(config.env.evaluation, changes)
        if opponent is not None and not config.agents.competes:
            raise ConfigError(f"the run '{folder}' is not competitive, so there is no opponent to choose")
        self.config = config if opponent is None else load_config(config, {("agents", "yardstick"): opponent})
        stages = config.curriculum.resolved_stages()
        number = self._stored.stage_number if stage is None else stage
        if number is not None and number not in range(len(stages)):
            has = f"stages 0 to {len(stages) - 1}" if stages else "no curriculum"
            raise ConfigError(f"there is no stage {number}: the run '{folder}' has {has}")
        self.stage_number = number
        self._stage = None if number is None else stages[number]
        stack.enter_context(keeping_envs_open(load_config(config, {("env", "workers"): "auto"})))
        self._instance = stack.enter_context(shared_instance(config.env))
        self.agent_spec = self._adapter.agent_spec
        if config.log.info_keys and not self._adapter.has_info:
            raise ConfigError(f"log.info_keys has '{config.log.info_keys[0]}', but a native env gives no info")
        self._stored.agent_spec.check_fits(self.agent_spec, "the policy", config.env.id)
        encoder = Reference(config.network.encoder).load() if config.network.encoder else None
        self._templates = self._stored._replace(encoder_kwargs=config.network.encoder_kwargs).templates(encoder)

    def policy(self) -> Policy:
        return Policy(self._stored.learners, self.agent_spec, self.config.env, self._templates, self._stage)

    def score(self, episodes: int, seed: int, greedy: bool, clock: Clock) -> EvaluationResult:
        adapter = self._adapter
        cluster = Cluster()
        cap = episode_cap(self.config, adapter.time_limit)
        # `workers: auto` plans anew for these steps. The run's own worker count suited its population and its machine.
        train = {"total_steps": min(episodes * cap, 10**15), "precision": "float32", "seed": seed}
        saved_env = self.config.env
        env_counts = {"num_envs": saved_env.evaluation.num_envs or saved_env.num_envs, "evaluation": {"num_envs": 0}}
        env = saved_env.model_dump() | {"workers": "auto", "surplus_envs": 0} | env_counts
        config = load_config(
            {"env": env, "agents": self.config.agents.model_dump(), "population": {"size": 1}, "train": train}
        )
        adapters, scorings = Adapters(adapter, adapter), evaluation_scorings(self.config)
        device = choose_device(config, cluster, self._templates).name
        with (
            threadpool_limits(1, "blas"),
            open_engines(config.train, cluster.cores, device, self._templates) as engines,
            closing(
                VecEnv(config, adapters, RankSlice(range(1), 1), cluster.cores, clock, scorings=scorings)
            ) as vec_env,
        ):
            trainer = RankTrainer(config, RunState(numbers=[0]), {}, engines, vec_env, cluster)
            members = [Member(0, {}, self._stored.learners)]
            clock.begin("playing the episodes", 0)
            return trainer.evaluate(members, EpisodeQuota(episodes, cap), Stream.EVALUATE, greedy=greedy)[0]

    @cached_property
    def _adapter(self) -> EnvAdapter:
        agents = self.config.agents
        stages = [self._stage] if self._stage else []
        return find_adapter(
            self.config.env.for_evaluation(),
            stages=stages,
            agents=agents,
            needs_single_envs=agents.competes,
            critic_only=self.config.network.critic_only,
            instance=self._instance,
        )


def _warn_of_overridden_changes(evaluation: EvaluationConfig, changes: Changes) -> None:
    overridden = [("kwargs", name) for name in evaluation.kwargs] + [("wrappers",)] * (evaluation.wrappers is not None)
    for key in overridden:
        if ("env", *key) in changes and ("env", "evaluation", *key) not in changes:
            name = ".".join(key)
            warn(f"env.{name} has no effect here, since the run sets env.evaluation.{name}; change that instead")
