"""Envs under random legal actions, for measuring and checking them."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from evopuffer import seeding
from evopuffer.sources.batch import Buffers, BufferShape, EnvSource, Rows, in_whole_blocks
from evopuffer.vector.pool import WorkerPool
from evopuffer.vector.stepper import Command, LanePlan, SerialStepper, Stepper

# Noise is drawn ahead for this many steps and then reused, so that it costs a measurement nothing.
_NOISE_STEPS = 211


class RandomPlay:
    def __init__(self, source: EnvSource, stepper: Stepper, lanes: list[Rows], seed: int) -> None:
        self.buffers, self.steps = stepper.buffers, 0
        self._stepper, self._lanes, self._roster = stepper, lanes, source.roster
        rng, rows = np.random.default_rng(seed), self.buffers.shape.rows
        self.buffers.active[:], self.buffers.seeds[:] = True, seeding.env_seeds(rng, rows)
        heads = [codecs.head for codecs in source.roster.codecs.values()]
        self._noise = rng.uniform(-1, 1, (_NOISE_STEPS, rows, max(head.size for head in heads))).astype(np.float32)
        self._unmasked = np.zeros((_NOISE_STEPS, *self.buffers.actions.shape), np.float32)
        for group, head in zip(source.roster.codecs, heads, strict=True):
            own = source.roster.rows_of(group, np.arange(rows))
            for actions, noise in zip(self._unmasked, self._noise, strict=True):
                actions[own, : head.action_size] = head.most_likely(noise[own, : head.size], None)

    def start(self, stage: int = 0) -> None:
        self.buffers.stages[:] = stage
        for lane in range(len(self._lanes)):
            self._stepper.send(Command.RESET, lane)
        for lane in range(len(self._lanes)):
            self._stepper.wait(lane)

    def run(self, steps: int) -> None:
        """Step every env so many times, with the lanes overlapped as in training."""
        for step in range(steps + 1):
            for lane, rows in enumerate(self._lanes):
                if step > 0:
                    self._stepper.wait(lane)
                if step < steps:
                    self._act(slice(rows[0], rows[-1] + 1), (self.steps + step) % _NOISE_STEPS)
                    self._stepper.send(Command.STEP, lane)
        self.steps += steps

    def steps_per_second(self, seconds: float) -> float:
        """Resets are included. The first step is not, since it pays for imports and caches."""
        self.run(1)
        before, start = self.steps, time.perf_counter()
        self.run(2)
        while (spent := time.perf_counter() - start) < seconds:
            done = self.steps - before
            self.run(int(min(done, (seconds - spent) / max(spent, 1e-9) * done)) + 1)
        return (self.steps - before) * self.buffers.shape.rows / self._roster.size / spent

    def _act(self, rows: slice, moment: int) -> None:
        buffers = self.buffers
        buffers.actions[rows] = self._unmasked[moment, rows]
        for group, codecs in self._roster.codecs.items():
            if codecs.mask_size:
                own, head = self._roster.rows_of(group, np.arange(rows.start, rows.stop)), codecs.head
                noise, masks = self._noise[moment, own, : head.size], buffers.masks[own, : codecs.mask_size]
                buffers.actions[own, : head.action_size] = head.most_likely(noise, masks)


@contextmanager
def random_play(
    source: EnvSource,
    envs: int,
    timeout: float,
    workers: int = 0,
    cores: int = 1,
    seed: int = 0,
    first_index: int = 0,
    info_keys: tuple[str, ...] = (),
    starts: bool = True,
) -> Iterator[RandomPlay]:
    """At least `envs` of them, in whole blocks."""
    blocks = np.arange(in_whole_blocks(envs * source.roster.size, source.block)).reshape(-1, source.block)
    lanes = [part.ravel() for part in np.array_split(blocks, min(2, len(blocks)) if workers else 1)]
    shape, plans = BufferShape.of(source.roster, blocks.size, info_keys), [LanePlan(source, rows) for rows in lanes]
    stepper: Stepper = (
        WorkerPool(shape, plans, workers, timeout, cores) if workers else SerialStepper(Buffers(shape), plans, timeout)
    )
    with closing(stepper):
        stepper.buffers.indices[:] = first_index + blocks.ravel() // source.roster.size
        play = RandomPlay(source, stepper, lanes, seed)
        if starts:
            play.start()
        yield play
