"""A native env's copies, stepped together in compiled code."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.sources.batch import Buffers, Rows
from evopuffer.sources.native import NativeEnv
from evopuffer.spaces.actions import ActionCodec


class NativeBatch:
    def __init__(self, env: NativeEnv, action_codec: ActionCodec, buffers: Buffers, rows: Rows) -> None:
        self._env = env
        self._action_codec = action_codec
        self._buffers = buffers
        self._rows = rows
        self.state = np.zeros((len(rows), env.state_size))
        self._random = np.zeros((len(rows), 1), np.uint64)
        self._elapsed = np.zeros(len(rows), np.int64)

    def reset(self) -> None:
        buffers = self._buffers
        live = buffers.active[self._rows]
        self._random[live, 0] = buffers.seeds[self._rows[live]]
        self._elapsed[live] = 0
        _reset(self._env.reset.address, self._rows, live, self.state, self._random, buffers.observations)

    def step(self) -> None:
        self.apply(self._action_codec.decode(self._buffers.actions.take(self._rows, axis=0)))

    def apply(self, actions: NDArray[Any]) -> None:
        """Step with actions of the env's own space, one for each copy."""
        buffers, env = self._buffers, self._env
        _step(
            (env.step.address, env.reset.address, env.max_episode_steps),
            self._rows,
            buffers.active,
            (self.state, self._random, self._elapsed),
            actions.astype(np.float32).reshape(len(self._rows), -1),
            (buffers.observations, buffers.final_observations),
            (buffers.rewards, buffers.terminated, buffers.truncated),
        )

    def close(self) -> None:
        """Nothing is held but arrays."""


def _c_call(result: Any) -> Any:
    """An intrinsic that calls the C function at an address with pointers to a tuple of arrays."""

    @intrinsic
    def call(typing_context: Any, address: Any, arrays: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointers = [
                context.make_array(array)(context, builder, builder.extract_value(arguments[1], index)).data
                for index, array in enumerate(arrays)
            ]
            returned = ir.VoidType() if result is types.void else context.get_value_type(result)
            function_type = ir.FunctionType(returned, [pointer.type for pointer in pointers])
            value = builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), pointers)
            return context.get_dummy_value() if result is types.void else value

        return result(types.intp, arrays), generate

    return call


_call_reset = _c_call(types.void)
_call_step = _c_call(types.uint8)


@kernel
def _reset(
    address: int,
    rows: Rows,
    live: NDArray[np.bool_],
    state: NDArray[np.float64],
    random: NDArray[np.uint64],
    observations: NDArray[np.float32],
) -> None:
    for copy in range(len(rows)):
        if live[copy]:
            _call_reset(address, (state[copy], random[copy], observations[rows[copy]]))


@kernel
def _step(
    env: tuple[int, int, int],
    rows: Rows,
    active: NDArray[np.bool_],
    copies: tuple[NDArray[np.float64], NDArray[np.uint64], NDArray[np.int64]],
    actions: NDArray[np.float32],
    seen: tuple[NDArray[np.float32], NDArray[np.float32]],
    outcomes: tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]],
) -> None:
    step_address, reset_address, time_limit = env
    state, random, elapsed = copies
    observations, final_observations = seen
    rewards, terminated, truncated = outcomes
    for copy in range(len(rows)):
        row = rows[copy]
        if not active[row]:
            continue
        arguments = (state[copy], random[copy], actions[copy], observations[row], rewards[row:])
        terminated[row] = _call_step(step_address, arguments) != 0
        elapsed[copy] += 1
        truncated[row] = elapsed[copy] >= time_limit
        if terminated[row] or truncated[row]:
            for feature in range(observations.shape[1]):
                final_observations[row, feature] = observations[row, feature]
            _call_reset(reset_address, (state[copy], random[copy], observations[row]))
            elapsed[copy] = 0
