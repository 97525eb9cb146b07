"""Checks before training that ranges without a threshold have a score that tells success from failure."""

import math

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.curriculum.scores import shows_success
from evopuffer.envs.adapters.stages import CurriculumAdapter
from evopuffer.envs.buffers import IDLE, EnvAdapter
from evopuffer.envs.episodes import EpisodeStatistics, gate_position, scorings_of
from evopuffer.envs.random_play import random_play
from evopuffer.errors import ConfigError

_MOST_STEPS, _MOST_EPISODES = 2000, 10


def check_success(config: Config, adapter: EnvAdapter, index: int) -> None:
    """Play a few random episodes at the ranges' starts."""
    curriculum, scorings = config.curriculum, scorings_of(config)
    if not curriculum.ranges or curriculum.threshold is not None:
        return
    assert isinstance(adapter, CurriculumAdapter)
    (stage_env,), gate, scores = adapter.stage_envs, gate_position(scorings), list[float]()
    stage = stage_env.stage.with_ranges({name: (own.start, own.start) for name, own in curriculum.ranges.items()})
    at_start, rows = CurriculumAdapter([stage_env._replace(stage=stage)], None), np.arange(adapter.agent_spec.size)
    keys = tuple(scoring.info_key for scoring in scorings if scoring.info_key)
    with random_play(at_start, 1, config.env.timeout, first_index=index, info_keys=keys) as play:
        statistics = EpisodeStatistics(adapter.agent_spec, scorings, config.agents.reduce, play.buffers)
        while play.steps < _MOST_STEPS and len(scores) < _MOST_EPISODES:
            acted = play.buffers.kinds < IDLE
            play.run(1)
            statistics.add(rows, acted)
            if play.buffers.raw_ended[0] or (play.steps == _MOST_STEPS and not scores):
                scores.append(statistics.results(rows)[gate].item())
                statistics.clear(rows)
    scores = [score for score in scores if not math.isnan(score)]
    if scores and not shows_success(scores):
        name = f"info['{key}']" if (key := scorings[gate].info_key) else "the return"
        raise ConfigError(
            f"curriculum.ranges need to tell success from failure, but in random episodes {name} was from "
            f"{min(scores):.3g} to {max(scores):.3g}, and not 0 or 1; set curriculum.info_key to an entry of info such "
            "as is_success, or curriculum.threshold to a score that is good enough"
        )
