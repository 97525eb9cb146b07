"""The fused learner's kernels for acting and for values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import inner_loop, int64, kernel, routine
from evopuffer.learners.fused import lstm, mlp
from evopuffer.learners.fused.mlp import CHUNK, Table
from evopuffer.networks.spec import Floats


@kernel
def infer(mlps: Any, features: Floats, outputs: Floats) -> None:
    """Run member p's MLP on `features[p]`, and fill the first columns of `outputs[p]`.

    The MLP's outputs are followed by the weights at `log_std_columns`, of which a critic has none.
    """
    weights, layers, log_std_columns = mlps
    count = features.shape[1]
    workspace, stride = mlp.new_workspace(mlp.unit_count(layers), min(count, CHUNK))
    for p in range(len(weights)):
        for first in range(0, count, CHUNK):
            size = min(CHUNK, count - first)
            _write_rows(features[p], first, size, int64(0), features.shape[2], workspace, int64(0), stride)
            mlp.forward(weights[p], layers, workspace, stride, mlp.padded(size))
            _read_outputs(layers, workspace, stride, outputs[p], first, size, int64(0))
        _write_log_stds(weights[p], log_std_columns, outputs[p], layers[-1, mlp.OUTPUTS])


@kernel
def unroll(networks: Any, features: Floats, states: Floats, resets: NDArray[np.bool_], outputs: Floats) -> None:
    """Run networks with a trunk through time, and fill `outputs` as `Learner.infer` does.

    The arrays are [P, T * N, ...], but `resets` is [P, T - 1, N]. Only the first N recurrent `states` are read. Each
    later one is overwritten by the result of the step before it, or by 0 where `resets` is true for that step.
    """
    weights, actor, critic, trunk, log_std_columns = networks
    count, state_size = features.shape[1], states.shape[2] * 2 * states.shape[4]
    value_column = outputs.shape[2] - state_size - 1
    for p in range(len(weights)):
        for copy in range(states.shape[2] if trunk[lstm.UNITS] else 0):
            _unroll_lstm(weights[p], trunk, copy, features[p], states[p], resets[p], outputs[p], value_column + 1)
        workspace, stride = mlp.new_workspace(max(mlp.unit_count(actor), mlp.unit_count(critic)), min(count, CHUNK))
        zero, row_size, critic_only = int64(0), features.shape[2], trunk[lstm.CRITIC_ONLY_INPUTS]
        lstm_row = row_size + critic_only
        for first in range(0, count, CHUNK):
            size = min(CHUNK, count - first)
            _write_rows(features[p], first, size, zero, row_size, workspace, zero, stride)
            _write_rows(features[p], first, size, zero, critic_only, workspace, row_size, stride)
            for part in range(2):
                layers = critic if part else actor
                hidden = value_column + 1 + part * (state_size - 2 * states.shape[4])
                _write_rows(outputs[p], first, size, hidden, trunk[lstm.UNITS], workspace, lstm_row, stride)
                mlp.forward(weights[p], layers, workspace, stride, mlp.padded(size))
                _read_outputs(layers, workspace, stride, outputs[p], first, size, part * value_column)
        _write_log_stds(weights[p], log_std_columns, outputs[p], actor[-1, mlp.OUTPUTS])


@routine
def _unroll_lstm(
    weights: Floats,
    trunk: lstm.Trunk,
    copy: int,
    features: Floats,
    states: Floats,
    resets: NDArray[np.bool_],
    outputs: Floats,
    first_column: int,
) -> None:
    """Write one LSTM's next states into `outputs`. Their padding, up to the units of `states`, stays as it is."""
    envs, units, width = resets.shape[1], states.shape[3], trunk[lstm.WIDTH]
    tape, column = lstm.new_tape(trunk, envs), first_column + 2 * copy * units
    for time in range(len(resets) + 1):
        for n in range(envs):
            lstm.set_features(tape, trunk, n, features, time * envs + n)
            lstm.set_state(tape, trunk, n, states, time * envs + n, copy)
        lstm.step(weights, trunk[lstm.ACTOR_START + copy], trunk, tape, int64(0), envs)
        for n in range(envs):
            row = outputs[time * envs + n, column:]
            for i in range(trunk[lstm.UNITS]):
                row[i], row[np.uint64(units + i)] = (
                    tape.hidden[np.uint64(n * width + i)],
                    tape.cells[np.uint64(n * width + i)],
                )
            if time < len(resets):
                following, is_reset = states[(time + 1) * envs + n, copy].ravel(), resets[time, n]
                for i in range(2 * units):
                    following[i] = 0 if is_reset else row[i]


@inner_loop
def _write_rows(
    source: Floats, first: int, size: int, column: int, columns: int, workspace: Floats, row: int, stride: int
) -> None:
    """Copy some columns of `size` samples into the rows of a workspace."""
    for j in range(size):
        sample = source[first + j, column:]
        for i in range(columns):
            workspace[np.uint64((row + i) * stride + j)] = sample[i]


@inner_loop
def _read_outputs(
    layers: Table, workspace: Floats, stride: int, outputs: Floats, first: int, size: int, column: int
) -> None:
    for i in range(layers[-1, mlp.OUTPUTS]):
        start = (layers[-1, mlp.OUTPUT_ROW] + i) * stride
        for j in range(size):
            outputs[first + j, column + i] = workspace[start + j]


@inner_loop
def _write_log_stds(weights: Floats, places: NDArray[np.int64], outputs: Floats, column: int) -> None:
    for i in range(len(places)):
        for sample in range(len(outputs)):
            outputs[sample, column + i] = weights[places[i]]
