"""A few games at random before training: how long one lasts, and whether one agent's gain is another's loss."""

from dataclasses import dataclass, field

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.rollout.checking import check_outputs
from evopuffer.sources.batch import EnvSource
from evopuffer.vector.random_play import random_play

_MOST_STEPS = 1000
_MOST_GAMES = 20
# Skilled players may make a game last longer than any of the random ones.
_LENGTH_MARGIN = 2

ZERO_SUM = (
    "in every random game the agents' returns summed to 0, so the team's return says nothing of skill; "
    "set agents.mode to competitive"
)


@dataclass
class GameTrial:
    returns: list[np.ndarray] = field(default_factory=list)
    """Each agent's, in each game that ended."""
    lengths: list[int] = field(default_factory=list)

    @property
    def may_be_zero_sum(self) -> bool:
        return all(abs(each.sum()) <= 1e-6 * np.abs(each).sum() for each in self.returns)

    @property
    def is_zero_sum(self) -> bool:
        return self.may_be_zero_sum and any(each.any() for each in self.returns)


def game_cap(source: EnvSource, config: Config, index: int) -> int | None:
    """A first guess at the length of the longest game, from the first and the final stage."""
    stages = {0, max(len(config.curriculum.course()) - 1, 0)}
    lengths = [length for stage in stages for length in try_games(source, config, index, stage, True).lengths]
    return _LENGTH_MARGIN * max(lengths) if lengths else None


def try_games(source: EnvSource, config: Config, index: int = 0, stage: int = 0, thorough: bool = False) -> GameTrial:
    """Unless it is to be `thorough`, it ends at the first game that is not zero-sum."""
    trial, rows, totals, length = GameTrial(), np.arange(source.block), np.zeros(source.block), 0
    with random_play(source, 1, config.env.timeout, first_index=index, starts=False) as play:
        play.start(stage)
        while play.steps < _MOST_STEPS and len(trial.lengths) < _MOST_GAMES and (thorough or trial.may_be_zero_sum):
            check_outputs(rows, play.buffers, source.roster)
            play.run(1)
            totals, length = totals + play.buffers.raw_rewards, length + 1
            if play.buffers.raw_ended[0]:
                trial.returns.append(totals)
                trial.lengths.append(length)
                totals, length = np.zeros(source.block), 0
    return trial
