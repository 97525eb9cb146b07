"""Steps the copies of a native env in compiled kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from evopuffer import seeding
from evopuffer.config.curriculum import is_log, range_of
from evopuffer.envs.adapters.stages import unknown_parameter
from evopuffer.envs.buffers import Buffers, BufferShape, Rows
from evopuffer.envs.spaces.actions import CENTRE, HIGH, IS_ROUNDED, IS_SQUASHED, LOW, MASK_KEY, SCALE
from evopuffer.envs.spaces.agents import AgentSpec, Codecs
from evopuffer.errors import StageError
from evopuffer.jit import kernel, routine
from evopuffer.native import NativeEnv, uniform

# These index a stage's row of the function table, and a parameter's row of the range table.
STEP, RESET, MASK, TIME_LIMIT, PARAMETERS = range(5)
RANGE_LOW, RANGE_HIGH, IS_WHOLE, IS_LOG = range(4)
# These index a copy's counters: its episode's steps, the stage that it was reset on, its episode's stage and variant,
# and whether it may draw variants.
_ELAPSED, _STAGE, _PLAYING, _VARIANT, _HAS_VARIANTS = range(5)

_CopyArrays = tuple[NDArray[Any], ...]
_BYTE_POINTER = ir.IntType(8).as_pointer()


class _Arrays(NamedTuple):
    """Holds everything that the kernels read and write."""

    agents: int
    autoresets: bool
    first_rows: Rows
    active: NDArray[np.bool_]
    copies: _CopyArrays
    actions: tuple[NDArray[np.float32], NDArray[np.float32]]
    """These are the policy's raw actions by row, and the same actions as the env takes them, by copy."""
    mapping: NDArray[np.float64]
    observations: tuple[NDArray[np.float32], ...]
    rewards: tuple[NDArray[np.float64], ...]
    flags: tuple[NDArray[Any], ...]
    masks: NDArray[np.bool_]


class NativeBatch:
    """Steps copies of a native env. A copy's agents have adjacent rows, so a pointer to the first reaches them all."""

    def __init__(
        self,
        stages: Sequence[tuple[NativeEnv, Mapping[str, Any]]],
        codecs: Codecs,
        buffers: Buffers,
        rows: Rows,
        autoresets: bool = True,
    ) -> None:
        """`stages` pairs each stage's env with its parameter values. Without a curriculum there is one stage."""
        # The envs are held so that the compiled code behind their function addresses is not freed.
        self._envs = envs = [env for env, _ in stages]
        self._buffers = buffers
        self._first_rows = np.ascontiguousarray(rows[:: envs[0].agents])
        self._functions = np.array([functions_of(env) for env in envs], np.int64)
        self.ranges = np.zeros((len(envs), self._functions[:, PARAMETERS].max(), 4))
        for stage_ranges, (env, values) in zip(self.ranges, stages, strict=True):
            stage_ranges[: len(env.parameters)] = ranges_of(env, values)
        self.state = np.zeros((len(self._first_rows), max(env.state_size for env in envs)))
        self._random = np.zeros((len(self._first_rows), 1), np.uint64)
        self._counters = np.zeros((len(self._first_rows), 5), np.int64)
        names = buffers.shape.ranges
        # This is each parameter's row in `buffers.ranges`, or -1.
        range_rows = np.array(
            [names.index(one.name) if one.name in names else -1 for one in envs[0].parameters], np.int64
        )
        self._credits = np.zeros(len(self._first_rows))
        mix = self._credits, buffers.variant_odds, buffers.ranges, range_rows
        self._actions = np.zeros((len(self._first_rows), envs[0].agents * codecs.head.action_size), np.float32)
        self.arrays = _Arrays(
            envs[0].agents,
            autoresets,
            self._first_rows,
            buffers.active,
            (self._functions, self.ranges, self.state, self._random, self._counters, *mix),
            (buffers.actions, self._actions),
            codecs.actions.parts[()].mapping(),
            (buffers.observations, buffers.final_observations),
            (buffers.rewards, buffers.raw_rewards),
            (buffers.terminated, buffers.truncated, buffers.raw_ended, buffers.variants),
            buffers.masks if codecs.mask_size else np.zeros((0, 0), np.bool_),
        )

    def reset(self) -> None:
        buffers = self._buffers
        is_active = buffers.active[self._first_rows]
        rows = self._first_rows[is_active]
        self._random[is_active, 0] = buffers.seeds[rows]
        self._credits[is_active] = np.nan
        self._counters[is_active, _HAS_VARIANTS] = buffers.has_variants[rows]
        self._counters[is_active, _STAGE] = buffers.stages[rows]
        _reset(self.arrays)

    def step(self) -> None:
        step_copies(self.arrays, 0, len(self._first_rows))

    def apply(self, actions: NDArray[Any]) -> None:
        """Step with one action for each row, given in the env's action space."""
        self._actions[:] = actions.reshape(self._actions.shape)
        _step(self.arrays, 0, len(self._first_rows))

    def close(self) -> None:
        """There is nothing to close, since the batch holds only arrays."""


def _c_call(result: Any) -> Any:
    """Return an intrinsic that calls the C function at an address with a pointer to row `rows[i]` of each `arrays[i]`.

    A view of each row would do the same, but its reference counts cost more than a cheap env's step.
    """

    @intrinsic
    def call(typing_context: Any, address: Any, arrays: Any, rows: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointers = []
            for index, array_type in enumerate(arrays):
                array = context.make_array(array_type)(context, builder, builder.extract_value(arguments[1], index))
                offset = builder.mul(
                    builder.extract_value(arguments[2], index), builder.extract_value(array.strides, 0)
                )
                pointers.append(builder.gep(builder.bitcast(array.data, _BYTE_POINTER), [offset]))
            returned = ir.VoidType() if result is types.void else context.get_value_type(result)
            function_type = ir.FunctionType(returned, [_BYTE_POINTER] * len(pointers))
            value = builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), pointers)
            return context.get_dummy_value() if result is types.void else value

        return result(types.intp, arrays, rows), generate

    return call


_call = _c_call(types.void)
_call_step = _c_call(types.uint8)


@routine
def _draw_variant(
    copy: int, credits: NDArray[np.float64], random: NDArray[np.uint64], odds: NDArray[np.float64]
) -> int:
    """Space variants evenly, as `StagedCopy` does. A copy's credit is NaN from its reset until it is needed."""
    if not odds.sum():
        return 0
    if np.isnan(credits[copy]):
        credits[copy] = uniform(random[copy], 0.0, 1.0)
    credits[copy] += odds.sum()
    if credits[copy] < 1:
        return 0
    credits[copy] -= 1
    left = uniform(random[copy], 0.0, odds.sum())
    for i in range(len(odds)):
        left -= odds[i]
        if left < 0:
            return i + 1
    return 0


@routine
def _begin_episode(copy: int, first: int, copies: _CopyArrays, observations: NDArray[np.float32]) -> None:
    """Fixed values are not drawn, so an env without variants or ranges has its random generator to itself."""
    functions, ranges, state, random, counters, credits, odds, live_ranges, range_rows = copies
    variant = _draw_variant(copy, credits, random, odds) if counters[copy, _HAS_VARIANTS] else 0
    stage = variant - 1 if variant and not len(live_ranges) else counters[copy, _STAGE]
    counters[copy, _ELAPSED], counters[copy, _PLAYING], counters[copy, _VARIANT] = 0, stage, variant
    for i in range(functions[stage, PARAMETERS]):
        value, high = ranges[stage, i, RANGE_LOW], ranges[stage, i, RANGE_HIGH]
        if len(live_ranges) and range_rows[i] >= 0:
            row = range_rows[i]
            value, high = live_ranges[row, 0], live_ranges[row, 1]
            if variant and (variant - 1) // 2 == row:
                value = high = live_ranges[row, (variant - 1) % 2]
            if ranges[stage, i, IS_WHOLE]:
                value, high = np.rint(value), np.rint(high)
        if value < high and ranges[stage, i, IS_LOG]:
            value = min(value * (high / value) ** uniform(random[copy], 0.0, 1.0), high)
            value = np.rint(value) if ranges[stage, i, IS_WHOLE] else value
        elif value < high and ranges[stage, i, IS_WHOLE]:
            value = min(np.floor(uniform(random[copy], value, high + 1)), high)
        elif value < high:
            value = uniform(random[copy], value, high)
        state[copy, i] = value
    _call(functions[stage, RESET], (state, random, observations), (copy, copy, first))


@kernel
def _reset(arrays: _Arrays) -> None:
    first_rows = arrays.first_rows
    functions, _, state, _, counters = arrays.copies[:5]
    for copy in range(len(first_rows)):
        if arrays.active[first_rows[copy]]:
            _begin_episode(copy, first_rows[copy], arrays.copies, arrays.observations[0])
            if arrays.masks.size:
                _call(functions[counters[copy, _PLAYING], MASK], (state, arrays.masks), (copy, first_rows[copy]))


@kernel
def step_copies(arrays: _Arrays, start: int, stop: int) -> None:
    """Step the copies from `start` to `stop` on the raw actions in the buffers."""
    (raw, actions), mapping, first_rows = arrays.actions, arrays.mapping, arrays.first_rows
    for copy in range(start, stop):
        for agent in range(arrays.agents):
            for i in range(len(mapping)):
                value = raw[first_rows[copy] + agent, i]
                mapped = mapping[i, CENTRE] + mapping[i, SCALE] * (np.tanh(value) if mapping[i, IS_SQUASHED] else value)
                mapped = min(max(mapped, mapping[i, LOW]), mapping[i, HIGH])
                actions[copy, agent * len(mapping) + i] = np.rint(mapped) if mapping[i, IS_ROUNDED] else mapped
    _step(arrays, start, stop)


@kernel
def _step(arrays: _Arrays, start: int, stop: int) -> None:
    agents, autoresets, first_rows, active, copies, (_, actions), _, obs_pair, reward_pair, flags, masks = arrays
    functions, _, state, random, counters = copies[:5]
    observations, final_observations = obs_pair
    rewards, raw_rewards = reward_pair
    terminated, truncated, raw_ended, variants = flags
    step_arrays = (state, random, actions, observations, rewards)
    for copy in range(start, stop):
        first, stage = first_rows[copy], counters[copy, _PLAYING]
        if not active[first]:
            continue
        for row in range(first, first + agents):
            rewards[row] = 0.0
        is_terminated = _call_step(functions[stage, STEP], step_arrays, (copy, copy, copy, first, first)) != 0
        counters[copy, _ELAPSED] += 1
        is_truncated = counters[copy, _ELAPSED] >= functions[stage, TIME_LIMIT]
        for row in range(first, first + agents):
            terminated[row], truncated[row] = is_terminated, is_truncated
            variants[row] = counters[copy, _VARIANT]
            raw_rewards[row], raw_ended[row] = rewards[row], is_terminated or is_truncated
        if autoresets and (is_terminated or is_truncated):
            for row in range(first, first + agents):
                for feature in range(observations.shape[1]):
                    final_observations[row, feature] = observations[row, feature]
            _begin_episode(copy, first, copies, observations)
        if masks.size and (autoresets or not (is_terminated or is_truncated)):
            _call(functions[counters[copy, _PLAYING], MASK], (state, masks), (copy, first))


class NativeCopy:
    """Runs one copy of a native env. Its methods take and return lists with an entry for each agent."""

    def __init__(self, env: NativeEnv, codecs: Codecs) -> None:
        self.env = env
        self._buffers = Buffers(BufferShape.of(AgentSpec.single_agent(codecs), env.agents))
        self._buffers.active[:] = self._buffers.raw_ended[:] = True
        self._batch = NativeBatch([(env, {})], codecs, self._buffers, np.arange(env.agents), autoresets=False)

    def set_default_parameters(self, holder: object) -> None:
        for parameter in self.env.parameters:
            setattr(holder, parameter.name, type(parameter.low + parameter.high)(parameter.default))

    def reset(self, rng: np.random.Generator, holder: object) -> list[Any]:
        """Start an episode, reading the parameters' values from `holder`'s attributes."""
        values = {parameter.name: getattr(holder, parameter.name) for parameter in self.env.parameters}
        self._batch.ranges[0] = ranges_of(self.env, values)
        self._buffers.seeds[:] = seeding.env_seeds(rng, 1)
        self._batch.reset()
        self._buffers.raw_ended[:] = False
        return self._observations()

    def step(self, actions: list[Any]) -> tuple[list[Any], list[float], list[bool], list[bool]]:
        buffers = self._buffers
        if buffers.raw_ended[0]:
            # The env's compiled code checks nothing, and need not handle a step after the episode's end.
            raise gymnasium.error.ResetNeeded("a native env needs a reset before its first step, and after its last")
        self._batch.apply(np.asarray(actions).reshape(self.env.agents, buffers.shape.action_size))
        return self._observations(), buffers.rewards.tolist(), buffers.terminated.tolist(), buffers.truncated.tolist()

    def infos(self) -> list[dict[str, Any]]:
        return [{MASK_KEY: mask.astype(np.int8)} if len(mask) else {} for mask in self._buffers.masks]

    def state(self) -> Any:
        return self._batch.state[0].copy()

    def _observations(self) -> list[Any]:
        space = self.env.observation_space
        return [row.reshape(space.shape).astype(space.dtype) for row in self._buffers.observations]


def functions_of(env: NativeEnv) -> list[int]:
    mask = env.mask.address if env.mask else 0
    return [env.step.address, env.reset.address, mask, env.max_episode_steps, len(env.parameters)]


def ranges_of(env: NativeEnv, values: Mapping[str, Any]) -> NDArray[np.float64]:
    """Return a row of the range table for each parameter. Limits are checked here, as compiled code checks nothing."""
    known = [parameter.name for parameter in env.parameters]
    for name in values.keys() - known:
        raise unknown_parameter(name, known)
    table = []
    for name, default, low, high in env.parameters:
        value = values.get(name, default)
        ends = range_of(value) or (value, value)
        is_whole = type(low) is type(high) is int
        if not all(
            isinstance(end, int | float | np.number) and low <= end <= high and not (is_whole and float(end) % 1)
            for end in ends
        ):
            kind = "a whole number" if is_whole else "a number"
            raise StageError(f"'{name}' should be {kind} from {low:g} to {high:g}, not {value!r}")
        table.append([*ends, is_whole, is_log(value)])
    return np.array(table, np.float64).reshape(-1, 4)
