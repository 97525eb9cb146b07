"""The env checker, which tests an env under random actions: briefly before `train`, at length in `evopuffer check`.

It also detects zero-sum multi-agent envs, and tries out every curriculum stage and env gene before training.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.envs.adapters.stages import CurriculumAdapter, in_stage
from evopuffer.envs.buffers import IDLE, EnvAdapter, StageEnv
from evopuffer.envs.episodes import Scoring, scorings_of
from evopuffer.envs.findings import Finding, episode_finding, reward_finding, seeding_findings, value_findings
from evopuffer.envs.kept import kept_envs
from evopuffer.envs.lookup import Adapters, find_adapter
from evopuffer.envs.outputs import check_outputs
from evopuffer.envs.random_play import Probe, RandomPlay, open_probes, random_play
from evopuffer.errors import ConfigError, EnvError, warn

_MAX_ZERO_SUM_STEPS = 1000
_MAX_ZERO_SUM_GAMES = 20

ZERO_SUM = (
    "in every random game the agents' returns summed to 0, so the team's return says nothing of skill; "
    "set agents.mode to competitive"
)

# If a stage's episode is longer than this, a missing `info` key is only found during training.
_MAX_STAGE_STEPS = 1000


class _Limits(NamedTuple):
    steps: int
    seconds: float
    """`steps` and `seconds` limit the first probe."""
    repeated_steps: int
    repeated_seconds: float
    """The `repeated_` limits apply to the part of the first probe that the seeding checks replay three times."""
    give_up_seconds: float
    """An env whose steps have taken this many seconds is too slow for further probes."""


_BRIEF = _Limits(200, 0.15, 100, 0.15, 2.0)
_LONG = _Limits(20_000, 3.0, 2_000, 0.5, np.inf)


def warn_of_faults(config: Config, adapter: EnvAdapter, members: int) -> None:
    """Check the env briefly before a new run. The main process has `members` members, with env indices from 0."""
    env = config.env
    instances = members * (env.num_envs + env.surplus_envs) * adapter.agent_spec.size // adapter.rows_per_instance
    if not instances:
        return
    try:
        # Copies of a compiled env cannot share state or random generators, so one copy is enough.
        # An env kept open from start-up is stepped in the trainer's process all run long, so only one is opened.
        copies = 1 if adapter.compiled or kept_envs.indices else min(instances, 2)
        _, findings = _check(config, adapter, _BRIEF, copies, checks_seeding=not adapter.compiled)
    except EnvError as error:
        if not env.restarts:
            raise
        warn("the start-up check was cut short, and the run goes on since env.restarts is set", str(error))
        return
    for finding in findings:
        if finding.level == "warning":
            warn(finding.text)


def check_at_length(config: Config, adapter: EnvAdapter) -> tuple[Probe, list[Finding]]:
    # A device env has one seed for all of its copies.
    probe, findings = _check(config, adapter, _LONG, 1 if config.env.is_on_device else 2, checks_seeding=True)
    return probe, [*findings, episode_finding(probe, adapter.time_limit), reward_finding(probe)]


def refuse_zero_sum_cooperation(typed: Config, config: Config, adapter: EnvAdapter) -> None:
    """Every member's fitness would be 0. A config that itself asks for cooperation, or for another score, gets it."""
    is_scored_by_sum = config.agents.reduce in ("sum", "mean") and not config.fitness.info_key
    is_default = adapter.agent_spec.is_multi_agent and not typed.has_typed("agents.mode")
    if is_default and is_scored_by_sum and is_zero_sum(adapter, config):
        raise ConfigError(ZERO_SUM)


def is_zero_sum(adapter: EnvAdapter, config: Config) -> bool:
    """Return whether the agents' returns sum to 0 in each of a few random games, without all being 0."""
    rows = np.arange(adapter.rows_per_instance)
    returns, games, has_reward = np.zeros(len(rows)), 0, False
    with random_play(adapter, 1, config.env.timeout) as play:
        while play.steps < _MAX_ZERO_SUM_STEPS and games < _MAX_ZERO_SUM_GAMES:
            check_outputs(rows, play.buffers, adapter.agent_spec)
            play.run(1)
            returns += play.buffers.raw_rewards
            if play.buffers.raw_ended[0]:
                if abs(returns.sum()) > 1e-6 * np.abs(returns).sum():
                    return False
                has_reward |= bool(returns.any())
                returns, games = np.zeros(len(rows)), games + 1
    return has_reward


def try_stages(config: Config, adapters: Adapters, index: int = 0) -> None:
    """Reset and step every stage, at both ends of its parameter ranges. `index` is an env index that is not in use."""
    scorings = [scoring for scoring in scorings_of(config) if scoring.info_key]
    if scorings and not adapters.training.has_info:
        raise ConfigError(f"{scorings[0].description}, but a native env gives no info")
    keys = tuple(str(scoring.info_key) for scoring in scorings)
    scorings = [scoring for scoring in scorings if scoring.is_required]
    for adapter in dict.fromkeys([adapters.training, adapters.evaluation, adapters.validation]):
        if not isinstance(adapter, CurriculumAdapter):
            continue
        numbers, stage_envs = zip(*_stage_extremes(adapter), strict=True)
        seen = set()
        with random_play(
            CurriculumAdapter(stage_envs, None), 1, config.env.timeout, first_index=index, info_keys=keys, starts=False
        ) as play:
            for position, (number, stage_env) in enumerate(zip(numbers, stage_envs, strict=True)):
                with in_stage(number):
                    play.start(position)
                    _play_stage(play, stage_env, [] if stage_env.adapter in seen else scorings)
                seen.add(stage_env.adapter)


def try_env_genes(config: Config, training: EnvAdapter, index: int = 0) -> None:
    """Build the env on each choice of each gene, and at both ends of each range."""
    env, stages = config.env, config.curriculum.resolved_stages()
    if config.evolution.env_genes and not training.takes_env_genes:
        raise ConfigError(
            f"evolution.env_genes needs a Gymnasium or PettingZoo env that is built one copy at a time, "
            f"and '{env.id}' is a native env or a batch"
        )
    for name, gene in config.evolution.env_genes.items():
        for value in gene.choices or (gene.min, gene.max):
            changed, setting = env.with_values({"kwargs": env.kwargs | {name: value}}), f"evolution.env_genes.{name}"
            try:
                adapter = find_adapter(changed, index, stages, config.agents, critic_only=config.network.critic_only)
            except (ConfigError, EnvError) as error:
                raise ConfigError(f"with {setting} at {value!r}, {error}") from error
            if difference := training.agent_spec.difference(adapter.agent_spec):
                raise ConfigError("{} at {!r} changes the {} from {} to {}".format(setting, value, *difference))


def _check(
    config: Config, adapter: EnvAdapter, limits: _Limits, copies: int, checks_seeding: bool
) -> tuple[Probe, list[Finding]]:
    with open_probes(adapter, config.env, copies) as probes:
        probe = probes.first(limits.steps, limits.seconds)
        findings = value_findings(probe, adapter.agent_spec, config.ppo)
        elapsed = np.cumsum(probe.step_seconds[1:])
        if checks_seeding and 2 * elapsed[-1] < limits.give_up_seconds:
            steps = min(
                2 + int(np.searchsorted(elapsed, limits.repeated_seconds)), limits.repeated_steps, len(elapsed) + 1
            )
            findings += seeding_findings(
                probes, probe, steps, time.monotonic() + limits.give_up_seconds - 2 * elapsed[-1]
            )
    return probe, findings


def _stage_extremes(adapter: CurriculumAdapter) -> Iterator[tuple[int, StageEnv]]:
    for number, stage_env in enumerate(adapter.stage_envs):
        for end in (0, 1) if stage_env.stage.has_ranges else (0,):
            yield number, stage_env._replace(stage=stage_env.stage.at_bound(end))


def _play_stage(play: RandomPlay, stage_env: StageEnv, scorings: list[Scoring]) -> None:
    """Take one step, or as many steps of an episode as it takes to see the `info` key of every scoring."""
    buffers = play.buffers
    rows = np.arange(play.buffers.shape.rows)
    for _ in range(_MAX_STAGE_STEPS):
        check_outputs(rows, buffers, stage_env.adapter.agent_spec)
        acts = (buffers.kinds < IDLE).any()
        first_env = slice(stage_env.adapter.agent_spec.size)
        play.run(1)
        scorings = [
            scoring
            for scoring in scorings
            if not acts or np.isnan(buffers.info_values[first_env, scoring.column]).all()
        ]
        if not scorings:
            return
        if buffers.raw_ended[0]:
            raise scorings[0].missing("ended")
