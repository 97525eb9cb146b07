"""Steps envs with random legal actions, to measure their speed and to record probes for the env checker."""

import random
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from evopuffer import seeding
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import IDLE, Buffers, BufferShape, EnvAdapter, Rows, round_up_to_multiple
from evopuffer.envs.kept import kept_envs
from evopuffer.envs.outputs import check_outputs
from evopuffer.envs.spaces.observations import Field, ImageField
from evopuffer.envs.stepping import BufferGroupPlan, Command, SerialStepper, Stepper
from evopuffer.envs.workers import WorkerPool

# Noise is drawn ahead for this many steps and then reused, so that drawing it does not slow a measurement.
_NOISE_STEPS = 211

_MIN_PROBE_STEPS = 2


class RandomPlay:
    def __init__(self, adapter: EnvAdapter, stepper: Stepper, buffer_groups: list[Rows], seed: int) -> None:
        self.buffers = stepper.buffers
        self.steps = self._started_at = 0
        self._stepper, self._buffer_groups = stepper, buffer_groups
        self._agent_spec = adapter.agent_spec
        rng = np.random.default_rng(seed)
        rows = self.buffers.shape.rows
        self.buffers.active[:] = True
        self.buffers.seeds[:] = seeding.env_seeds(rng, rows)
        # Each part of an action gets one uniform number. One per choice would be too many: there may be millions.
        self._noise = rng.random((_NOISE_STEPS, *self.buffers.actions.shape), np.float32)
        self._unmasked = 2 * self._noise - 1
        for group, codecs in adapter.agent_spec.codecs.items():
            group_rows = adapter.agent_spec.rows_of(group, np.arange(rows))
            sizes = codecs.head.choices
            self._unmasked[:, group_rows, : len(sizes)] = np.floor(
                self._noise[:, group_rows, : len(sizes)] * np.array(sizes)
            )

    def rotate(self, rows: int) -> None:
        """Move every row's seed and actions forward by `rows` rows, wrapping around at the end."""
        self.buffers.seeds[:] = np.roll(self.buffers.seeds, rows)
        self._noise, self._unmasked = np.roll(self._noise, rows, axis=1), np.roll(self._unmasked, rows, axis=1)

    def set_action_range(self, rows: Rows, columns: slice, centre: NDArray[Any], spread: NDArray[Any]) -> None:
        """Draw some continuous raw actions from within `spread` of `centre`, in place of from -1 to 1."""
        self._unmasked[:, rows, columns] = centre + spread * (2 * self._noise[:, rows, columns] - 1)

    def start(self, stage: int = 0) -> None:
        """Reset the active rows. The same sequence of actions follows every start."""
        self.buffers.stages[:] = stage
        self._started_at = self.steps
        for buffer_group in range(len(self._buffer_groups)):
            self._stepper.send(Command.RESET, buffer_group)
        for buffer_group in range(len(self._buffer_groups)):
            self._stepper.wait(buffer_group)

    def run(self, steps: int) -> None:
        """Step every env `steps` times, overlapping the buffer groups as training does."""
        for step in range(steps + 1):
            for buffer_group, rows in enumerate(self._buffer_groups):
                if step > 0:
                    self._stepper.wait(buffer_group)
                if step < steps:
                    self._act(slice(rows[0], rows[-1] + 1), (self.steps - self._started_at + step) % _NOISE_STEPS)
                    self._stepper.send(Command.STEP, buffer_group)
        self.steps += steps

    def steps_per_second(self, seconds: float) -> float:
        """Measure env steps per second, with resets. The first step is left out, as it loads imports and caches."""
        self.run(1)
        before, start = self.steps, time.perf_counter()
        self.run(2)
        while (spent := time.perf_counter() - start) < seconds:
            done = self.steps - before
            self.run(int(min(done, (seconds - spent) / max(spent, 1e-9) * done)) + 1)
        return (self.steps - before) * self.buffers.shape.rows / self._agent_spec.size / spent

    def _act(self, rows: slice, noise_step: int) -> None:
        buffers = self.buffers
        buffers.actions[rows] = self._unmasked[noise_step, rows]
        for group, codecs in self._agent_spec.codecs.items():
            if codecs.mask_size:
                group_rows = self._agent_spec.rows_of(group, np.arange(rows.start, rows.stop))
                for part, (first, last) in enumerate(pairwise(codecs.head.starts.tolist())):
                    legal_so_far = buffers.masks[group_rows, first:last].cumsum(axis=1)
                    threshold = self._noise[noise_step, group_rows, part, None] * legal_so_far[:, -1:]
                    buffers.actions[group_rows, part] = (legal_so_far > threshold).argmax(axis=1)


@contextmanager
def random_play(
    adapter: EnvAdapter,
    envs: int,
    timeout: float,
    workers: int = 0,
    cores: int = 1,
    seed: int = 0,
    first_index: int = 0,
    info_keys: tuple[str, ...] = (),
    starts: bool = True,
    is_precise: bool = False,
) -> Iterator[RandomPlay]:
    """Open at least `envs` env copies, rounded up to whole instances, and close them afterwards."""
    instances = np.arange(round_up_to_multiple(envs * adapter.agent_spec.size, adapter.rows_per_instance)).reshape(
        -1, adapter.rows_per_instance
    )
    buffer_groups = [part.ravel() for part in np.array_split(instances, min(2, len(instances)) if workers else 1)]
    shape = replace(BufferShape.of(adapter.agent_spec, instances.size, info_keys), is_precise=is_precise)
    plans = [BufferGroupPlan(adapter, rows) for rows in buffer_groups]
    stepper: Stepper = (
        WorkerPool(shape, plans, workers, timeout, cores) if workers else SerialStepper(Buffers(shape), plans, timeout)
    )
    with closing(stepper):
        stepper.buffers.indices[:] = first_index + instances.ravel() // adapter.agent_spec.size
        play = RandomPlay(adapter, stepper, buffer_groups, seed)
        if starts:
            play.start()
        yield play


class Extremes:
    """The least and the greatest value that each entry of a Box has held, in the order of its flattened bounds."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.least, self.greatest = values.min(axis=0), values.max(axis=0)
        self.rounding = np.zeros(values.shape[1:])
        """This is the largest error that conversion to float32 has caused in each entry."""

    def add(self, values: NDArray[Any], is_converted: bool) -> None:
        np.minimum(self.least, values.min(axis=0), out=self.least)
        np.maximum(self.greatest, values.max(axis=0), out=self.greatest)
        if is_converted:
            np.maximum(self.rounding, np.abs(values - values.astype(np.float32)).max(axis=0), out=self.rounding)


@dataclass
class Probe:
    """A record of what one env copy returned. For a batched instance, rewards and episodes are its first env's."""

    checksums: list[int] = field(default_factory=list)
    """These are checksums of what the reset and then each step returned."""
    rewards: list[float] = field(default_factory=list)
    """The raw reward of each step, summed over the agents."""
    learned_rewards: list[float] = field(default_factory=list)
    """Every agent's reward in every step, after the wrappers."""
    has_reward: bool = False
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    start_seconds: float = 0.0
    """How long the reset took, including building the env if it was new."""
    step_seconds: list[float] = field(default_factory=list)
    extremes: dict[tuple[str, Field | ImageField], Extremes] = field(default_factory=dict)
    """The keys are an agent group and a Box leaf of its observation."""

    def first_difference(self, other: "Probe") -> int | None:
        """Return the first step at which two probes differ, where 0 is the reset."""
        pairs = zip(self.checksums, other.checksums, strict=False)
        return next((step for step, (ours, theirs) in enumerate(pairs) if ours != theirs), None)


class Probes:
    """Runs probes that all have the same seed and actions. A probe raises the errors that training would."""

    def __init__(self, adapter: EnvAdapter, play: RandomPlay) -> None:
        self._agent_spec = adapter.agent_spec
        self._rows_per_instance = adapter.rows_per_instance
        self._play, self._buffers = play, play.buffers
        self.copies = play.buffers.shape.rows // adapter.rows_per_instance
        rows = np.arange(adapter.rows_per_instance)
        self._rows_by_group = {group: adapter.agent_spec.rows_of(group, rows) for group in adapter.agent_spec.codecs}

    def first(self, steps: int, seconds: float) -> Probe:
        """Play copy 0 alone. The time limit leaves out the reset and the first step, which load imports and caches."""
        probe = Probe()
        deadline = np.inf
        was_acting = False
        for step in self._run(probe, 0, False):
            self._record_extremes(probe)
            # A vector env may spend a step on a reset.
            if was_acting:
                self._record_rewards(probe)
            was_acting = bool((self._buffers.kinds[: self._agent_spec.size] < IDLE).any())
            if step == 1:
                deadline = time.monotonic() + seconds
            if step >= steps or (step >= _MIN_PROBE_STEPS and time.monotonic() > deadline):
                break
        return probe

    def repeat(self, steps: int, copy: int = 0, with_other_copy: bool = False) -> Probe:
        """Replay the probe on one copy. With `with_other_copy`, the other copy runs beside it on another seed."""
        probe = Probe()
        self._play.rotate(copy * self._rows_per_instance)
        for step in self._run(probe, copy, with_other_copy):
            if step >= steps:
                break
        self._play.rotate(-copy * self._rows_per_instance)
        return probe

    def _run(self, probe: Probe, copy: int, with_other_copy: bool) -> Iterator[int]:
        """Yield the number of steps taken, after the reset and after each step."""
        buffers = self._buffers
        rows = copy * self._rows_per_instance + np.arange(self._rows_per_instance)
        buffers.active[:] = with_other_copy
        buffers.active[rows] = True
        active = np.flatnonzero(buffers.active)
        buffers.raw_rewards[:], buffers.raw_ended[:] = 0, False
        before = time.perf_counter()
        self._play.start()
        probe.start_seconds = time.perf_counter() - before
        while True:
            check_outputs(active, buffers, self._agent_spec)
            # A row that waits for its turn still holds an old observation.
            acting = rows[buffers.kinds[rows] < IDLE]
            returned = (buffers.observations[acting], buffers.pixels[acting], buffers.raw_rewards[rows])
            probe.checksums.append(
                zlib.crc32(b"".join(part.tobytes() for part in (*returned, buffers.raw_ended[rows])))
            )
            yield len(probe.step_seconds)
            before = time.perf_counter()
            self._play.run(1)
            probe.step_seconds.append(time.perf_counter() - before)

    def _record_rewards(self, probe: Probe) -> None:
        buffers = self._buffers
        first_env = slice(self._agent_spec.size)
        probe.rewards.append(float(buffers.raw_rewards[first_env].sum()))
        probe.learned_rewards += buffers.rewards[first_env].tolist()
        probe.has_reward |= bool(buffers.raw_rewards[first_env].any())
        if buffers.raw_ended[0]:
            episode = probe.rewards[sum(probe.lengths) :]
            probe.returns.append(sum(episode))
            probe.lengths.append(len(episode))

    def _record_extremes(self, probe: Probe) -> None:
        buffers = self._buffers
        for group, rows in self._rows_by_group.items():
            acting = rows[buffers.kinds[rows] < IDLE]
            codecs = self._agent_spec.codecs[group]
            if not len(acting):
                continue
            floats = buffers.observations[acting, codecs.state_size :]
            boxes = [box for box in codecs.observations.fields if isinstance(box.space, spaces.Box) and box.size]
            found: dict[Field | ImageField, NDArray[Any]] = {box: floats[:, box.columns] for box in boxes}
            for image in codecs.observations.image_fields:
                found[image] = image.read(buffers.pixels[acting]).reshape(len(acting), -1)
            for box, values in found.items():
                if (group, box) not in probe.extremes:
                    probe.extremes[group, box] = Extremes(values)
                probe.extremes[group, box].add(values, is_converted=isinstance(box, Field))


@contextmanager
def open_probes(adapter: EnvAdapter, config: EnvConfig, copies: int) -> Iterator[Probes]:
    """Open envs for probes. If the config isolates envs in workers, probes use a worker too, as the env may crash."""
    in_worker = (config.least_workers or config.workers not in ("auto", 0)) and not kept_envs.indices
    envs = copies * adapter.rows_per_instance // adapter.agent_spec.size
    with (
        _global_generators_restored(),
        random_play(
            adapter, envs, config.timeout, int(in_worker), starts=False, is_precise=not adapter.compiled
        ) as play,
    ):
        yield Probes(adapter, play)


@contextmanager
def _global_generators_restored() -> Iterator[None]:
    """Restore the global generators, which a script may have seeded, since a probe's length depends on the clock."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
