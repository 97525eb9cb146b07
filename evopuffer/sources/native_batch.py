"""A native env's copies, stepped together in compiled code."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.native import NativeEnv
from evopuffer.sources.batch import Buffers, Rows
from evopuffer.spaces.codecs import Codecs


class NativeBatch:
    """A copy's agents have neighbouring rows, so a pointer to the first agent's reaches them all."""

    def __init__(self, env: NativeEnv, codecs: Codecs, buffers: Buffers, rows: Rows) -> None:
        self._env = env
        self._codecs = codecs
        self._buffers = buffers
        self._rows = rows
        self._firsts = np.ascontiguousarray(rows[:: env.agents])
        self.state = np.zeros((len(self._firsts), env.state_size))
        self._random = np.zeros((len(self._firsts), 1), np.uint64)
        self._elapsed = np.zeros(len(self._firsts), np.int64)

    def reset(self) -> None:
        buffers = self._buffers
        live = buffers.active[self._firsts]
        self._random[live, 0] = buffers.seeds[self._firsts[live]]
        self._elapsed[live] = 0
        _reset(self._env.reset.address, self._firsts, live, self.state, self._random, buffers.observations)
        self._write_masks()

    def step(self) -> None:
        self.apply(self._codecs.actions.decode(self._buffers.actions.take(self._rows, axis=0)))

    def apply(self, actions: NDArray[Any]) -> None:
        """Step with actions of the env's own space, one for each row."""
        buffers, env = self._buffers, self._env
        _step(
            (env.step.address, env.reset.address, env.max_episode_steps, env.agents),
            self._firsts,
            buffers.active,
            (self.state, self._random, self._elapsed),
            actions.astype(np.float32).reshape(len(self._firsts), -1),
            (buffers.observations, buffers.final_observations),
            (buffers.rewards, buffers.terminated, buffers.truncated, buffers.raw_rewards, buffers.raw_ended),
        )
        self._write_masks()

    def close(self) -> None:
        """Nothing is held but arrays."""

    def _write_masks(self) -> None:
        if self._codecs.mask_size:
            _mask(self._env.mask.address, self._firsts, self._buffers.active, self.state, self._buffers.masks)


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


@kernel
def _reset(
    address: int,
    firsts: Rows,
    live: NDArray[np.bool_],
    state: NDArray[np.float64],
    random: NDArray[np.uint64],
    observations: NDArray[np.float32],
) -> None:
    for copy in range(len(firsts)):
        if live[copy]:
            _call(address, (state, random, observations), (copy, copy, firsts[copy]))


@kernel
def _mask(
    address: int, firsts: Rows, active: NDArray[np.bool_], state: NDArray[np.float64], masks: NDArray[np.bool_]
) -> None:
    for copy in range(len(firsts)):
        if active[firsts[copy]]:
            _call(address, (state, masks), (copy, firsts[copy]))


_Outcomes = tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], NDArray[np.float64], NDArray[np.bool_]]


@kernel
def _step(
    env: tuple[int, int, int, int],
    firsts: Rows,
    active: NDArray[np.bool_],
    copies: tuple[NDArray[np.float64], NDArray[np.uint64], NDArray[np.int64]],
    actions: NDArray[np.float32],
    seen: tuple[NDArray[np.float32], NDArray[np.float32]],
    outcomes: _Outcomes,
) -> None:
    step_address, reset_address, time_limit, agents = env
    state, random, elapsed = copies
    observations, final_observations = seen
    rewards, terminated, truncated, raw_rewards, raw_ended = outcomes
    step_arrays, reset_arrays = (state, random, actions, observations, rewards), (state, random, observations)
    for copy in range(len(firsts)):
        first = firsts[copy]
        if not active[first]:
            continue
        for row in range(first, first + agents):
            rewards[row] = 0.0
        is_over = _call_step(step_address, step_arrays, (copy, copy, copy, first, first)) != 0
        elapsed[copy] += 1
        is_late = elapsed[copy] >= time_limit
        for row in range(first, first + agents):
            terminated[row], truncated[row] = is_over, is_late
            raw_rewards[row], raw_ended[row] = rewards[row], is_over or is_late
        if is_over or is_late:
            for row in range(first, first + agents):
                for feature in range(observations.shape[1]):
                    final_observations[row, feature] = observations[row, feature]
            _call(reset_address, reset_arrays, (copy, copy, first))
            elapsed[copy] = 0
