"""The arrays that the trainer shares with its envs, and the protocols and helpers of the adapters that fill them.

A stage and the env genes reach an env through these arrays too, at a reset. So a worker that is replaced finds them,
and no episode spans two stages.
"""

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from mmap import mmap
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from evopuffer.config.curriculum import Stage
from evopuffer.config.genes import EnvGeneValues
from evopuffer.envs.failures import cause_of, explain
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.errors import EnvError, warn

Rows = NDArray[np.int64]
Flags = NDArray[np.bool_]

_Env = TypeVar("_Env")

# These are the kinds of step. The actor learns from CHOSEN steps, and the critic from FORCED ones too. The other two
# are neither learned from nor counted: an IDLE row takes no step, and a DROPPED row lost its episode with a worker.
CHOSEN, FORCED, IDLE, DROPPED = range(4)

_CACHE_LINE = 64


@dataclass(frozen=True)
class BufferShape:
    rows: int
    observation_size: int
    action_size: int
    mask_size: int
    pixel_bytes: int
    info_keys: tuple[str, ...] = ()
    """Envs copy these entries of `info` into `Buffers.info_values`."""
    is_precise: bool = False
    """Whether observations are kept as float64, so that the env checker sees what float32 would lose."""
    env_genes: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    """The name of each column of `Buffers.env_genes`, with its choices if it has any."""
    variants: int = 0
    """The length of `Buffers.variant_odds`."""
    ranges: tuple[str, ...] = ()
    """The parameter of each row of `Buffers.ranges`."""

    @classmethod
    def of(cls, agent_spec: AgentSpec, rows: int, info_keys: tuple[str, ...] = ()) -> Self:
        """Return a shape that fits the widest agent group. A narrower group uses the first columns."""
        widths = [
            (codecs.row_size, codecs.head.action_size, codecs.mask_size, codecs.observations.pixel_bytes)
            for codecs in agent_spec.codecs.values()
        ]
        observation, action, mask, pixels = map(max, zip(*widths, strict=True))
        return cls(rows, observation, action, mask, pixels, info_keys)


class EpisodeMix(NamedTuple):
    """What a curriculum's episodes are drawn from. The arrays are the buffers' own, so each episode reads them anew."""

    odds: NDArray[np.float64]
    range_names: tuple[str, ...]
    ranges: NDArray[np.float64]


class Buffers:
    """The arrays that the trainer and its envs share and write in place, with one row per agent per env copy.

    To share them between processes, give `memory`: a zeroed block of as many bytes as `nbytes` counts without it.
    """

    def __init__(self, shape: BufferShape, memory: mmap | None = None) -> None:
        self.shape = shape
        floats = np.dtype(np.float64 if shape.is_precise else np.float32)
        self.nbytes = 0

        def take(dtype: DTypeLike, *columns: int, rows: int = shape.rows) -> NDArray[Any]:
            sizes = (rows, *columns)
            array = np.zeros(sizes, dtype) if memory is None else np.ndarray(sizes, dtype, memory, self.nbytes)
            self.nbytes += round_up_to_multiple(array.nbytes, _CACHE_LINE)
            return array

        # The trainer writes these. Envs skip inactive rows. An env index is unique across all processes.
        self.indices = take(np.int64)
        self.active = take(np.bool_)
        self.seeds = take(np.int64)
        # A reset reads the curriculum's stage, and whether the row's coming episodes may be variants of it.
        self.stages = take(np.int32)
        self.has_variants = take(np.bool_)
        # Variant n + 1 is a review of stage n, or with ranges, an episode at their end n. It has probability n of
        # these. Variant 0 is the stage itself. The odds and the ranges' ends are the same for all rows.
        self.variant_odds = take(np.float64, rows=shape.variants)
        self.ranges = take(np.float64, 2, rows=len(shape.ranges))
        # A reset builds the env anew if these have changed. Each is a value, a choice's index, or NaN if unset.
        self.env_genes = take(np.float64, len(shape.env_genes))
        # This marks the agents that a rule plays: the fixed opponent, an expert or a baseline.
        self.scripted = take(np.bool_)
        self.actions = take(np.float32, shape.action_size)
        # The envs write these for the coming step. When an episode ends, they already belong to the next one.
        self.observations = take(floats, shape.observation_size)
        self.pixels = take(np.uint8, shape.pixel_bytes)
        self.masks = take(np.bool_, shape.mask_size)
        self.kinds = take(np.uint8)
        # The envs write the last step's outcome here, after the wrappers. The policy learns from these.
        self.final_observations = take(floats, shape.observation_size)
        self.final_pixels = take(np.uint8, shape.pixel_bytes)
        self.rewards = take(np.float64)
        self.terminated = take(np.bool_)
        self.truncated = take(np.bool_)
        # These hold the outcome before the wrappers, which may clip a reward or end an episode at each lost life.
        self.raw_rewards = take(np.float64)
        self.raw_ended = take(np.bool_)
        # This holds the last step's `info` values, with NaN for a missing key.
        self.info_values = take(np.float64, len(shape.info_keys))
        # This is the variant of the episode that the last step was in.
        self.variants = take(np.int16)
        # This is set while a row's env runs, so that an env that hangs or crashes its process can be named.
        self.busy = take(np.bool_)
        # This is set while an expert or a baseline runs beside the env, for the same reason.
        self.in_rule = take(np.bool_)

    def reset_arguments(self, row: int) -> tuple[int, int, EpisodeMix, EnvGeneValues]:
        """Return the seed, curriculum stage, mix of episodes and env genes for this row's next reset."""
        genes = {
            name: choices[int(number)] if choices else number
            for (name, choices), number in zip(self.shape.env_genes, self.env_genes[row].tolist(), strict=True)
            if not math.isnan(number)
        }
        odds = self.variant_odds if self.has_variants[row] else self.variant_odds[:0]
        return int(self.seeds[row]), int(self.stages[row]), EpisodeMix(odds, self.shape.ranges, self.ranges), genes

    def write_env_genes(self, rows: Rows, genes: EnvGeneValues) -> None:
        for column, (name, choices) in enumerate(self.shape.env_genes):
            number = math.nan if name not in genes else choices.index(genes[name]) if choices else genes[name]
            self.env_genes[rows, column] = number

    def running_env(self, rows: Rows) -> str | None:
        """Name the env in `rows` that is running, if any, for an error message."""
        if self.in_rule[rows].any():
            return "the expert or baseline"
        indices = self.indices[rows[self.busy[rows]]]
        if not len(indices):
            return None
        return f"env {indices[0]}" if len(indices) == 1 else f"one of envs {indices[0]} to {indices[-1]}"


class BatchEnv(Protocol):
    """A batch of env copies that reads and writes some rows of the buffers."""

    def reset(self) -> None:
        """Start an episode from `seeds` in every active row."""

    def step(self) -> None:
        """Apply `actions` in every active row. A row whose episode ends is reset at once, or in an IDLE step."""

    def close(self) -> None: ...


class EnvAdapter(Protocol):
    """An adapter describes one kind of env and opens batches of it. It is pickled to reach the workers."""

    agent_spec: AgentSpec
    time_limit: int | None
    is_native: bool = False
    compiled: bool = False
    """Whether a batch steps in compiled code, where neither workers nor overlapping with inference help."""
    has_info: bool = True
    takes_index: bool = False
    """Whether the user's factory has the argument `env_index`, as it does if each env has a server."""
    takes_env_genes: bool = False
    """Whether each copy is built by its own call of the user's constructor, and so can have its own arguments."""
    takes_variants: bool = False
    """Whether each episode can be on another stage of a curriculum, as it cannot in a batch that starts its own."""
    rows_per_instance: int
    """One env instance resets and steps this many adjacent rows together. They all belong to one member."""

    def open_batch(self, buffers: Buffers, rows: Rows) -> BatchEnv: ...

    def make_env(self, index: int = 0) -> Any:
        """Build one ordinary Gymnasium or PettingZoo env."""


class StageAdapter(EnvAdapter, Protocol):
    """An env adapter on which a curriculum's stages can be played."""

    def open_batch(self, buffers: Buffers, rows: Rows, stage_envs: Sequence["StageEnv"] = ()) -> BatchEnv:
        """`stage_envs` lists every stage of the curriculum, each with an adapter of this class."""

    def make_env(self, index: int = 0, stage: Stage | None = None) -> Any: ...

    def check_stage(self, stage: Stage) -> int | None:
        """Raise StageError if this kind of env cannot play the stage; otherwise return the stage's time limit."""


class StageEnv(NamedTuple):
    stage: Stage
    adapter: StageAdapter


class Wrapping(NamedTuple):
    scored_wrappers: int = 0
    """This many of the innermost wrappers count as part of the env, so their rewards count as raw rewards."""
    needs_single_envs: bool = False
    """Whether envs must be built as single envs rather than as a batch, even without wrappers."""


class CloseFailures:
    """The errors that envs' close() has raised in this process. Every copy fails alike, so each is shown once."""

    def __init__(self) -> None:
        self.causes: list[str] = []
        self.warns = True
        """A worker turns this off, and sends its causes to the trainer as it ends."""

    def add(self, cause: str) -> None:
        if cause not in self.causes:
            self.causes.append(cause)
            if self.warns:
                warn(f"the env's close() failed, which does not affect the results: {cause}")


close_failures = CloseFailures()


def close_env(env: Any) -> None:
    """Close an env. Its work is done by then, so a close() that raises or exits only gets a warning."""
    try:
        env.close()
    except (Exception, SystemExit) as error:
        close_failures.add(cause_of(error))


@contextmanager
def closing_env(env: _Env) -> Iterator[_Env]:
    try:
        yield env
    finally:
        close_env(env)


def round_up_to_multiple(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def reported_value(info: Mapping[str, Any], key: str) -> float:
    if (value := info.get(key)) is None:
        return math.nan
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(f"info['{key}'] should be a finite number or a flag, not {reprlib.repr(value)}")
    return float(array.item())


def failure(env_name: str | None, call: str, error: BaseException, problem: str | None = None) -> EnvError:
    """Build the error for a failed env call. `problem`, if known, says what was wrong with the call's result."""
    return EnvError(f"{env_name} failed in {call}:{f' {problem}' if problem else explain(error)}")
