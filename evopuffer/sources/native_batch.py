"""A native env's copies, stepped together in compiled code."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from evopuffer.jit import kernel, routine
from evopuffer.native import NativeEnv, uniform
from evopuffer.sources.batch import Buffers, Rows
from evopuffer.sources.native_stages import (
    HIGH,
    IS_WHOLE,
    LOW,
    MASK,
    PARAMETERS,
    RESET,
    STEP,
    TIME_LIMIT,
    functions_of,
    ranges_of,
)
from evopuffer.spaces.actions import CENTRE, IS_ROUNDED, IS_SQUASHED, LEAST, MOST, REACH
from evopuffer.spaces.codecs import Codecs

# What is counted for each copy: its episode's steps, the stage that it was reset on, and its episode's stage.
_ELAPSED, _STAGE, _PLAYING = range(3)


_Copies = tuple[NDArray[Any], ...]


class _Arrays(NamedTuple):
    """All that the kernels read and write."""

    agents: int
    resets: bool
    firsts: Rows
    """The first row of each copy."""
    active: NDArray[np.bool_]
    copies: _Copies
    actions: tuple[NDArray[np.float32], NDArray[np.float32]]
    """Raw by row, and as the env takes them by copy."""
    mapping: NDArray[np.float64]
    seen: tuple[NDArray[np.float32], ...]
    paid: tuple[NDArray[np.float64], ...]
    flags: tuple[NDArray[np.bool_], ...]
    masks: NDArray[np.bool_]


class NativeBatch:
    """A copy's agents have neighbouring rows, so a pointer to the first agent's reaches them all."""

    def __init__(
        self,
        stages: Sequence[tuple[NativeEnv, Mapping[str, Any]]],
        codecs: Codecs,
        buffers: Buffers,
        rows: Rows,
        resets: bool = True,
    ) -> None:
        """Each stage is an env and values for its parameters. Unless it `resets`, a copy stays where it ended."""
        # Held so that the code behind the addresses lives.
        self._envs = envs = [env for env, _ in stages]
        self._buffers = buffers
        self._firsts = np.ascontiguousarray(rows[:: envs[0].agents])
        self._functions = np.array([functions_of(env) for env in envs], np.int64)
        self.ranges = np.zeros((len(envs), self._functions[:, PARAMETERS].max(), 3))
        for own, (env, values) in zip(self.ranges, stages, strict=True):
            own[: len(env.parameters)] = ranges_of(env, values)
        self.state = np.zeros((len(self._firsts), max(env.state_size for env in envs)))
        self._random = np.zeros((len(self._firsts), 1), np.uint64)
        self._counters = np.zeros((len(self._firsts), 3), np.int64)
        self._shares = np.zeros(len(self._firsts))
        self._actions = np.zeros((len(self._firsts), envs[0].agents * codecs.head.action_size), np.float32)
        self.arrays = _Arrays(
            envs[0].agents,
            resets,
            self._firsts,
            buffers.active,
            (self._functions, self.ranges, self.state, self._random, self._counters, self._shares),
            (buffers.actions, self._actions),
            codecs.actions.parts[()].mapping(),
            (buffers.observations, buffers.final_observations),
            (buffers.rewards, buffers.raw_rewards),
            (buffers.terminated, buffers.truncated, buffers.raw_ended, buffers.reviewed),
            buffers.masks if codecs.mask_size else np.zeros((0, 0), np.bool_),
        )

    def reset(self) -> None:
        buffers = self._buffers
        live = buffers.active[self._firsts]
        rows = self._firsts[live]
        self._random[live, 0], self._shares[live] = buffers.seeds[rows], buffers.review_shares[rows]
        self._counters[live, _STAGE] = buffers.stages[rows]
        _reset(self.arrays)

    def step(self) -> None:
        advance(self.arrays, 0, len(self._firsts))

    def apply(self, actions: NDArray[Any]) -> None:
        """Step with actions of the env's own space, one for each row."""
        self._actions[:] = actions.reshape(self._actions.shape)
        _step(self.arrays, 0, len(self._firsts))

    def close(self) -> None:
        """Nothing is held but arrays."""


def _c_call(result: Any) -> Any:
    """An intrinsic that calls the C function at an address with a pointer to row `rows[i]` of each `arrays[i]`.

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
                pointers.append(builder.gep(builder.bitcast(array.data, _BYTES), [offset]))
            returned = ir.VoidType() if result is types.void else context.get_value_type(result)
            function_type = ir.FunctionType(returned, [_BYTES] * len(pointers))
            value = builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), pointers)
            return context.get_dummy_value() if result is types.void else value

        return result(types.intp, arrays, rows), generate

    return call


_BYTES = ir.IntType(8).as_pointer()
_call = _c_call(types.void)
_call_step = _c_call(types.uint8)


@routine
def _begin(copy: int, first: int, copies: _Copies, observations: NDArray[np.float32]) -> None:
    """Nothing is drawn that is fixed, so an env without reviews or ranges has its generator to itself."""
    functions, ranges, state, random, counters, shares = copies
    stage = counters[copy, _STAGE]
    if stage and shares[copy] and uniform(random[copy], 0.0, 1.0) < shares[copy]:
        stage = int(uniform(random[copy], 0.0, stage))
    counters[copy, _ELAPSED], counters[copy, _PLAYING] = 0, stage
    for i in range(functions[stage, PARAMETERS]):
        value, high = ranges[stage, i, LOW], ranges[stage, i, HIGH]
        if value < high and ranges[stage, i, IS_WHOLE]:
            value = min(np.floor(uniform(random[copy], value, high + 1)), high)
        elif value < high:
            value = uniform(random[copy], value, high)
        state[copy, i] = value
    _call(functions[stage, RESET], (state, random, observations), (copy, copy, first))


@kernel
def _reset(arrays: _Arrays) -> None:
    firsts, (functions, _, state, _, counters, _) = arrays.firsts, arrays.copies
    for copy in range(len(firsts)):
        if arrays.active[firsts[copy]]:
            _begin(copy, firsts[copy], arrays.copies, arrays.seen[0])
            if arrays.masks.size:
                _call(functions[counters[copy, _PLAYING], MASK], (state, arrays.masks), (copy, firsts[copy]))


@kernel
def advance(arrays: _Arrays, start: int, stop: int) -> None:
    """Step the copies from `start` to `stop` on the raw actions in the buffers."""
    (raw, actions), mapping, firsts = arrays.actions, arrays.mapping, arrays.firsts
    for copy in range(start, stop):
        for agent in range(arrays.agents):
            for i in range(len(mapping)):
                value = raw[firsts[copy] + agent, i]
                mapped = mapping[i, CENTRE] + mapping[i, REACH] * (np.tanh(value) if mapping[i, IS_SQUASHED] else value)
                mapped = min(max(mapped, mapping[i, LEAST]), mapping[i, MOST])
                actions[copy, agent * len(mapping) + i] = np.rint(mapped) if mapping[i, IS_ROUNDED] else mapped
    _step(arrays, start, stop)


@kernel
def _step(arrays: _Arrays, start: int, stop: int) -> None:
    agents, resets, firsts, active, copies, (_, actions), _, seen, paid, flags, masks = arrays
    functions, _, state, random, counters, _ = copies
    observations, final_observations = seen
    rewards, raw_rewards = paid
    terminated, truncated, raw_ended, reviewed = flags
    step_arrays = (state, random, actions, observations, rewards)
    for copy in range(start, stop):
        first, stage = firsts[copy], counters[copy, _PLAYING]
        if not active[first]:
            continue
        for row in range(first, first + agents):
            rewards[row] = 0.0
        is_over = _call_step(functions[stage, STEP], step_arrays, (copy, copy, copy, first, first)) != 0
        counters[copy, _ELAPSED] += 1
        is_late = counters[copy, _ELAPSED] >= functions[stage, TIME_LIMIT]
        for row in range(first, first + agents):
            terminated[row], truncated[row], reviewed[row] = is_over, is_late, stage != counters[copy, _STAGE]
            raw_rewards[row], raw_ended[row] = rewards[row], is_over or is_late
        if resets and (is_over or is_late):
            for row in range(first, first + agents):
                for feature in range(observations.shape[1]):
                    final_observations[row, feature] = observations[row, feature]
            _begin(copy, first, copies, observations)
        if masks.size and (resets or not (is_over or is_late)):
            _call(functions[counters[copy, _PLAYING], MASK], (state, masks), (copy, first))
