"""Loads a saved policy and scores it on fresh episodes, just as a run scores its winner."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from evopuffer.clock import Clock
from evopuffer.config.changes import Changes, with_changes
from evopuffer.config.loading import load_settings
from evopuffer.config.schema import Config
from evopuffer.config.sections import MOST_STEPS, EvaluationConfig
from evopuffer.envs.buffers import EnvAdapter
from evopuffer.envs.episodes import evaluation_scorings
from evopuffer.envs.importing import Reference
from evopuffer.envs.kept import keeping_envs_open
from evopuffer.envs.lookup import Adapters, find_adapter, shared_instance
from evopuffer.envs.rules import Rule
from evopuffer.envs.single_env import Recording, open_single_env
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.errors import ConfigError, warn
from evopuffer.learners.engine import Engine
from evopuffer.networks.member import Member
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.run.budget import EpisodeQuota, episode_cap
from evopuffer.run.cluster import Cluster
from evopuffer.run.devices import choose_device
from evopuffer.run.evaluation import play
from evopuffer.run.setup import first_state
from evopuffer.run.training import Training
from evopuffer.seeding import Stream
from evopuffer.storage.state import RunState
from evopuffer.storage.stored_run import newest_state, stored_config, stored_policy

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
        self.config = config if opponent is None else load_settings(config, {("agents", "yardstick"): opponent})
        stages = config.curriculum.resolved_stages()
        number = self._stored.stage_number if stage is None else stage
        if number is not None and number not in range(len(stages)):
            has = f"stages 0 to {len(stages) - 1}" if stages else "no curriculum"
            raise ConfigError(f"there is no stage {number}: the run '{folder}' has {has}")
        self.stage_number, self.is_greedy = number, self._stored.is_greedy
        # What training met says nothing of another env.
        state = newest_state(folder) if number == self._stored.stage_number and not changes else None
        self.least_variance = RunState.model_validate(state["progress"]).least_variance() if state else 0.0
        self._stage = None if number is None else stages[number]
        if stage is None and config.curriculum.ranges:
            # Only the policy's own stage knows how far the ranges had grown.
            self._stage = self._stored.stage
        stack.enter_context(keeping_envs_open(load_settings(config, {("env", "workers"): "auto"})))
        self._instance = stack.enter_context(shared_instance(config.env))
        self.agent_spec = self._adapter.agent_spec
        if config.log.info_keys and not self._adapter.has_info:
            raise ConfigError(f"log.info_keys has '{config.log.info_keys[0]}', but a native env gives no info")
        self._stored.agent_spec.check_fits(self.agent_spec, "the policy", config.env.id)
        encoder = Reference(config.network.encoder).load() if config.network.encoder else None
        self._templates = self._stored._replace(encoder_kwargs=config.network.encoder_kwargs).templates(encoder)

    def score(self, episodes: int, seed: int, greedy: bool, clock: Clock) -> EvaluationResult:
        adapter, cluster = self._adapter, Cluster()
        cap = episode_cap(self.config, adapter.time_limit)
        config = self._playing_config(episodes * cap, seed)
        adapters, scorings = Adapters(adapter, adapter), evaluation_scorings(self.config)
        with (
            self._open_engine(config) as engine,
            closing(
                VecEnv(config, adapters, RankSlice(range(1), 1), cluster.cores, clock, scorings=scorings)
            ) as vec_env,
        ):
            training = Training(config, first_state(config), engine, vec_env, cluster)
            clock.begin("playing the episodes", 0)
            quota, rng = EpisodeQuota(episodes, cap), training.rng(Stream.EVALUATE)
            return play(config, training, [self._member], quota, rng, vec_env.evaluation, greedy)[0]

    def play_in_turn(
        self,
        episodes: int,
        seed: int,
        greedy: bool,
        clock: Clock,
        baseline: Rule | None = None,
        recording: Recording | None = None,
        render_mode: str | None = None,
    ) -> EvaluationResult:
        """Play episodes one after another on one env. Episode i has the same seed whoever plays or records it."""
        adapter = self._rendering_adapter(render_mode) if render_mode else self._adapter
        cap, rule = episode_cap(self.config, adapter.time_limit), baseline
        config = self._playing_config(episodes * cap, seed)
        if self.agent_spec.is_multi_agent:
            # The import is late because it loads PettingZoo.
            from evopuffer.envs.adapters.pettingzoo import fixed_opponent

            rule = fixed_opponent(config.agents)
        with (
            self._open_engine(config) as engine,
            open_single_env(self.config, adapter, clock, evaluation_scorings(self.config), rule, recording) as vec_env,
        ):
            vec_env.buffers.scripted[:] = baseline is not None
            training = Training(config, first_state(config), engine, vec_env, Cluster())
            quota, rng = EpisodeQuota(episodes, cap), training.rng(Stream.RECORD)
            return play(config, training, [self._member], quota, rng, vec_env.evaluation, greedy)[0]

    @property
    def _member(self) -> Member:
        return Member(0, {}, self._stored.models)

    def _playing_config(self, steps: int, seed: int) -> Config:
        # `workers: auto` plans anew for these steps. The run's own worker count suited its population and its machine.
        train = {"total_steps": min(steps, MOST_STEPS), "precision": "float32", "seed": seed}
        saved_env = self.config.env
        env_counts = {"num_envs": saved_env.evaluation.num_envs or saved_env.num_envs, "evaluation": {"num_envs": 0}}
        env = saved_env.model_dump(exclude={"validation"}) | {"workers": "auto", "surplus_envs": 0} | env_counts
        return load_settings(
            {"env": env, "agents": self.config.agents.model_dump(), "population": {"size": 1}, "train": train}
        )

    @contextmanager
    def _open_engine(self, config: Config) -> Iterator[Engine]:
        cluster = Cluster()
        device = choose_device(config, cluster, self._templates).name
        with (
            threadpool_limits(1, "blas"),
            closing(Engine(config, self._templates, cluster.cores, device)) as engine,
        ):
            yield engine

    @cached_property
    def _adapter(self) -> EnvAdapter:
        return self._adapter_with({})

    def _rendering_adapter(self, mode: str) -> EnvAdapter:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*not in the possible render_modes")
                return self._adapter_with({"render_mode": mode})
        except ConfigError as error:
            raise ConfigError(f"the env cannot be rendered: {error}") from error

    def _adapter_with(self, kwargs: dict[str, Any]) -> EnvAdapter:
        """Return the evaluation env's adapter. `kwargs` override the arguments of the run and of the stage."""
        agents, env, stage = self.config.agents, self.config.env.for_evaluation(), self._stage
        return find_adapter(
            env.model_copy(update={"kwargs": env.kwargs | kwargs}),
            stages=[stage.model_copy(update={"kwargs": stage.kwargs | kwargs})] if stage else [],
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
