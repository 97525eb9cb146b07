"""The forward and backward passes of one LSTM whose weights lie in a flat array.

A minibatch has only a few sequences, so SIMD vectors run along the units here, and each sample is a row. The weights
are one matrix, with a row for each hidden unit, each input and the bias, and a block of columns for each gate. Hidden
units are padded to whole vectors. A padded unit has zero weights, so it outputs 0 and gets no gradient.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import round_up_to_multiple
from evopuffer.jit import inner_loop, int64, routine
from evopuffer.learners.fused.mlp import tanh
from evopuffer.learners.fused.products import (
    ADD_TO_TARGET,
    CACHE_LINE,
    NO_BIAS,
    Matrix,
    add_dot_products,
    aligned_zeros,
    matmul,
)
from evopuffer.learners.fused.simd import LANES, add, constant, load, multiply, multiply_add, store, subtract
from evopuffer.networks.spec import LSTM_GATES, Floats

# These index an array that describes a member's trunk. The starts are those of the actor's LSTM and of the critic's,
# which are the same if it is shared. UNITS is 0 with no LSTM.
INPUTS, CRITIC_ONLY_INPUTS, UNITS, WIDTH, STRIDE, ACTOR_START, CRITIC_START = range(7)

Trunk = NDArray[np.int64]


def matrix_shape(inputs: int, units: int) -> tuple[int, int, int]:
    """Return the padded number of units, and the rows and the stride of the matrix, which is odd in cache lines."""
    width = round_up_to_multiple(units, LANES)
    return width, width + inputs + 1, LSTM_GATES * width | CACHE_LINE


class Tape(NamedTuple):
    """What a forward pass keeps for the backward pass. Step t of sequence s is row t * sequences + s of each array."""

    inputs: Floats
    """The hidden state before the step, the features, and a 1 for the bias."""
    gates: Floats
    """The gates' activations. The backward pass replaces them by the gradients of their sums."""
    cells_before: Floats
    cells: Floats
    hidden: Floats
    hidden_gradients: Floats
    cell_gradients: Floats


@routine
def new_tape(trunk: Trunk, rows: int) -> Tape:
    size, states = rows * trunk[WIDTH], aligned_zeros(5 * rows * trunk[WIDTH]).reshape(5, -1)
    inputs, gates = aligned_zeros(size + rows * (trunk[INPUTS] + 1)), aligned_zeros(rows * trunk[STRIDE])
    return Tape(inputs, gates, states[0], states[1], states[2], states[3], states[4])


@inner_loop
def set_features(tape: Tape, trunk: Trunk, row: int, features: Floats, sample: int) -> None:
    start = row * _row_size(trunk) + trunk[WIDTH]
    for i in range(trunk[INPUTS]):
        tape.inputs[start + i] = features[sample, trunk[CRITIC_ONLY_INPUTS] + i]
    tape.inputs[start + trunk[INPUTS]] = 1


@inner_loop
def set_state(tape: Tape, trunk: Trunk, row: int, stored: Floats, sample: int, copy: int) -> None:
    """Start a row from `stored[sample, copy]`."""
    hidden, cell = row * _row_size(trunk), row * trunk[WIDTH]
    for i in range(trunk[UNITS]):
        tape.inputs[hidden + i], tape.cells_before[cell + i] = stored[sample, copy, 0, i], stored[sample, copy, 1, i]
    for i in range(trunk[UNITS], trunk[WIDTH]):
        tape.inputs[hidden + i] = tape.cells_before[cell + i] = 0


@inner_loop
def carry_state(tape: Tape, trunk: Trunk, row: int, earlier: int) -> None:
    width = trunk[WIDTH]
    for i in range(0, width, LANES):
        store(tape.inputs, row * _row_size(trunk) + i, load(tape.hidden, earlier * width + i))
        store(tape.cells_before, row * width + i, load(tape.cells, earlier * width + i))


@inner_loop
def step(weights: Floats, start: int, trunk: Trunk, tape: Tape, first: int, count: int) -> None:
    """Run `count` rows, whose features and states have been set."""
    width, stride, size, gates = trunk[WIDTH], trunk[STRIDE], _row_size(trunk), tape.gates
    rows = Matrix(first * size, count, size, size, 1)
    matmul(tape.inputs, rows, int64(NO_BIAS), weights, start, gates, first * stride, stride, LSTM_GATES * width)
    for row in range(first, first + count):
        for i in range(0, width, LANES):
            at, unit = row * stride + i, row * width + i
            input_gate, forget_gate = _sigmoid(load(gates, at)), _sigmoid(load(gates, at + width))
            candidate, output_gate = tanh(load(gates, at + 2 * width)), _sigmoid(load(gates, at + 3 * width))
            _store_gates(gates, at, width, (input_gate, forget_gate, candidate, output_gate))
            cell = multiply_add(forget_gate, load(tape.cells_before, unit), multiply(input_gate, candidate))
            store(tape.cells, unit, cell)
            store(tape.hidden, unit, multiply(output_gate, tanh(cell)))


@inner_loop
def forward(
    weights: Floats,
    start: int,
    trunk: Trunk,
    tape: Tape,
    features: Floats,
    stored: Floats,
    copy: int,
    uses_stored: NDArray[np.bool_],
    chunk: NDArray[np.int64],
    length: int,
) -> None:
    """Run the samples of `chunk`, which come in sequences of `length`, and clear the gradients."""
    sequences = len(chunk) // length
    for time in range(length):
        for sequence in range(sequences):
            row, sample = time * sequences + sequence, chunk[sequence * length + time]
            set_features(tape, trunk, row, features, sample)
            if time == 0 or uses_stored[sample]:
                set_state(tape, trunk, row, stored, sample, copy)
            else:
                carry_state(tape, trunk, row, row - sequences)
        step(weights, start, trunk, tape, time * sequences, sequences)
    for at in range(0, len(chunk) * trunk[WIDTH], LANES):
        store(tape.hidden_gradients, at, constant(0.0))
        store(tape.cell_gradients, at, constant(0.0))


@inner_loop
def copy_outputs(tape: Tape, trunk: Trunk, count: int, length: int, workspace: Floats, start: int, stride: int) -> None:
    """Write the hidden states into an MLP's workspace, with the samples in the order of their chunk."""
    for j in range(count):
        first = (j % length * (count // length) + j // length) * trunk[WIDTH]
        for i in range(trunk[UNITS]):
            workspace[np.uint64(start + i * stride + j)] = tape.hidden[np.uint64(first + i)]


@inner_loop
def add_output_gradients(
    tape: Tape, trunk: Trunk, count: int, length: int, workspace: Floats, start: int, stride: int
) -> None:
    for j in range(count):
        first = (j % length * (count // length) + j // length) * trunk[WIDTH]
        for i in range(trunk[UNITS]):
            tape.hidden_gradients[np.uint64(first + i)] += workspace[np.uint64(start + i * stride + j)]


@routine
def backward(
    weights: Floats,
    gradient: Floats,
    start: int,
    trunk: Trunk,
    tape: Tape,
    uses_stored: NDArray[np.bool_],
    chunk: NDArray[np.int64],
    length: int,
) -> None:
    """Backpropagate through time, and add the weights' gradient to `gradient`. Nothing flows past a restart."""
    width, stride, size, sequences = trunk[WIDTH], trunk[STRIDE], _row_size(trunk), len(chunk) // length
    carried = aligned_zeros(sequences * width)
    for time in range(length - 1, -1, -1):
        first = time * sequences
        for row in range(first, first + sequences):
            _gate_gradients(tape, row, width, stride)
        if time == 0:
            break
        matrix = Matrix(0, sequences, width, width, 1)
        add_dot_products(carried, matrix, tape.gates, first * stride, weights, start, stride, LSTM_GATES * width)
        for sequence in range(sequences):
            follows = not uses_stored[chunk[sequence * length + time]]
            for i in range(sequence * width, (sequence + 1) * width, LANES):
                unit, earlier = first * width + i, (first - sequences) * width + i
                if follows:
                    store(tape.hidden_gradients, earlier, add(load(tape.hidden_gradients, earlier), load(carried, i)))
                    store(tape.cell_gradients, earlier, load(tape.cell_gradients, unit))
                store(carried, i, constant(0.0))
    inputs = Matrix(0, size, len(chunk), 1, size)
    matmul(
        tape.inputs,
        inputs,
        int64(ADD_TO_TARGET),
        tape.gates,
        int64(0),
        gradient,
        start,
        stride,
        LSTM_GATES * width,
    )


@inner_loop
def _gate_gradients(tape: Tape, row: int, width: int, stride: int) -> None:
    """Turn a row's gradients of the hidden state and the cell into those of the gates' sums and of the cell before."""
    gates, one = tape.gates, constant(1.0)
    for i in range(0, width, LANES):
        at, unit = row * stride + i, row * width + i
        input_gate, forget_gate = load(gates, at), load(gates, at + width)
        candidate, output_gate = load(gates, at + 2 * width), load(gates, at + 3 * width)
        squashed, hidden_gradient = tanh(load(tape.cells, unit)), load(tape.hidden_gradients, unit)
        slope = multiply(output_gate, subtract(one, multiply(squashed, squashed)))
        cell_gradient = multiply_add(hidden_gradient, slope, load(tape.cell_gradients, unit))
        sum_gradients = (
            _through_sigmoid(multiply(cell_gradient, candidate), input_gate),
            _through_sigmoid(multiply(cell_gradient, load(tape.cells_before, unit)), forget_gate),
            multiply(multiply(cell_gradient, input_gate), subtract(one, multiply(candidate, candidate))),
            _through_sigmoid(multiply(hidden_gradient, squashed), output_gate),
        )
        _store_gates(gates, at, width, sum_gradients)
        store(tape.cell_gradients, unit, multiply(cell_gradient, forget_gate))


@inner_loop
def _row_size(trunk: Trunk) -> int:
    return trunk[WIDTH] + trunk[INPUTS] + 1


@inner_loop
def _store_gates(gates: Floats, at: int, width: int, values: Any) -> None:
    store(gates, at, values[0])
    store(gates, at + width, values[1])
    store(gates, at + 2 * width, values[2])
    store(gates, at + 3 * width, values[3])


@inner_loop
def _sigmoid(x: Any) -> Any:
    half = constant(0.5)
    return multiply_add(tanh(multiply(x, half)), half, half)


@inner_loop
def _through_sigmoid(upstream: Any, output: Any) -> Any:
    return multiply(multiply(upstream, output), subtract(constant(1.0), output))
