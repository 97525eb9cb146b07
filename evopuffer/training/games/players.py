"""Members acting for whichever agents they have been given."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from evopuffer.policy.forward import Inputs
from evopuffer.policy.network import Floats
from evopuffer.rollout import acting
from evopuffer.rollout.storage import fitted_memory
from evopuffer.sources.batch import IDLE, Buffers, Rows
from evopuffer.spaces.roster import Roster
from evopuffer.training.cohort import Cohort

NOBODY = -1


class Players:
    """All its arrays go by row of the buffers."""

    def __init__(self, roster: Roster, buffers: Buffers) -> None:
        self._roster, self._buffers, rows = roster, buffers, buffers.shape.rows
        self._in_group = {group: np.tile(roster.is_in(group), rows // roster.size) for group in roster.codecs}
        self.positions = np.full(rows, NOBODY)
        """Of the member that plays a row."""
        self.memory = {group: np.zeros((rows, 0, 2, 0), np.float32) for group in roster.codecs}
        self.log_probs, self.values = np.zeros((2, rows), np.float32)
        """Of the latest move."""

    def load(self, cohorts: Mapping[str, Cohort]) -> None:
        self._cohorts = cohorts
        self.memory = {group: fitted_memory(self.memory[group], each.memory_shape) for group, each in cohorts.items()}

    def due(self, rows: Rows) -> Iterator[tuple[str, Rows]]:
        """Group by group, those of the rows that these members act for in the coming step."""
        rows = rows[(self._buffers.kinds[rows] < IDLE) & (self.positions[rows] != NOBODY)]
        for group, is_in in self._in_group.items():
            if len(own := rows[is_in[rows]]):
                yield group, own

    def act(self, group: str, rows: Rows, noise: Floats, greedy: bool = False) -> None:
        buffers, cohort, codecs = self._buffers, self._cohorts[group], self._roster.codecs[group]
        row_map, places = _row_map(rows, self.positions[rows], len(cohort))
        if cohort.trunk:
            raw = Inputs(buffers.observations, buffers.pixels[:, : codecs.observations.pixel_bytes], self.memory[group])
            outputs, self.values[rows], self.memory[group][rows] = (each[places] for each in cohort.infer(row_map, raw))
        else:
            outputs = cohort.engine.infer(cohort.features(row_map, buffers.observations))[places]
        masks = buffers.masks if codecs.mask_size else _NO_MASKS
        layout = cohort.head.starts, cohort.head.is_squashed
        acting.choose(rows[None], outputs[None], *layout, masks, noise, greedy, buffers.actions, self.log_probs)

    def forget(self, rows: Rows) -> None:
        for memory in self.memory.values():
            if memory.size:
                memory[rows] = 0

    def forget_the_ended(self, rows: Rows) -> None:
        """An agent that returns starts a new life."""
        if any(memory.size for memory in self.memory.values()):
            buffers = self._buffers
            self.forget(rows[buffers.terminated[rows] | buffers.truncated[rows] | buffers.raw_ended[rows]])


_NO_MASKS = np.zeros((1, 0), np.bool_)


def draw_noise(roster: Roster, rng: np.random.Generator, steps: int, envs: int) -> Floats:
    """[steps, the rows of so many env copies, the widest action]"""
    heads = {group: codecs.head for group, codecs in roster.codecs.items()}
    noise = np.zeros((steps, envs, roster.size, max(head.action_size for head in heads.values())), np.float32)
    for group, head in heads.items():
        is_in = roster.is_in(group)
        noise[:, :, is_in, : head.action_size] = head.draw_noise(rng, (steps, envs, int(is_in.sum())))
    return noise.reshape(steps, envs * roster.size, -1)


def _row_map(rows: Rows, positions: NDArray[np.int64], members: int) -> tuple[Rows, tuple[Rows, Rows]]:
    """Each member's rows on a line of its own, padded with any row; and where in that each row has come to lie."""
    ranks = np.cumsum(positions[:, None] == np.arange(members), axis=0)
    places = positions, ranks[np.arange(len(rows)), positions] - 1
    row_map = np.full((members, ranks[-1].max()), rows[0])
    row_map[places] = rows
    return row_map, places
