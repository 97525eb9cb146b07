"""The forward and backward passes of one MLP whose weights lie in a flat array.

The MLP's shape is data, a table with a row for each layer, so no mutation ever needs a new compilation.

The passes use a workspace: a flat array with a row of `stride` floats for each unit and a column for each sample. It
holds the inputs and every layer's activations, and then their gradients in the same order. SIMD vectors run along the
samples, so a layer may have any width.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import inner_loop, int64, routine
from evopuffer.learners.fused import simd
from evopuffer.learners.fused.products import (
    CACHE_LINE,
    COLUMN_TILE,
    NO_BIAS,
    Matrix,
    add_dot_products,
    add_row_sums,
    aligned_zeros,
    matmul,
)
from evopuffer.learners.fused.simd import LANES, constant, load, multiply, multiply_add, store
from evopuffer.networks.spec import Floats

Table = NDArray[np.int64]

# These index a table's columns. A layer's bias follows its weight.
INPUTS, OUTPUTS, WEIGHT_START, INPUT_ROW, OUTPUT_ROW, ACTIVATION = range(6)

LINEAR, TANH, RELU = range(3)
ACTIVATION_CODES = {"tanh": TANH, "relu": RELU}

CHUNK = 256
"""The workspace holds this many samples: enough to amortize a tile, and few enough to stay in the L2 cache."""

# tanh(x) = x * P(x^2) / Q(x^2) on [-7.9, 7.9]: a minimax fit, good to float32's rounding.
_TANH_RANGE = 7.9
_P1, _P2, _P3, _P4 = 0.134528588, 0.00358164339, 2.20669448e-05, 1.54896385e-08
_Q1, _Q2, _Q3, _Q4 = 0.467861885, 0.026202339, 0.000342798445, 8.62372046e-07


@inner_loop
def forward(weights: Floats, layers: Table, workspace: Floats, stride: int, columns: int) -> None:
    for index in range(len(layers)):
        layer = layers[index]
        matrix = Matrix(layer[WEIGHT_START], layer[OUTPUTS], layer[INPUTS], layer[INPUTS], 1)
        source, target = layer[INPUT_ROW] * stride, layer[OUTPUT_ROW] * stride
        matmul(weights, matrix, _bias_start(layer), workspace, source, workspace, target, stride, columns)
        for start in range(target, target + layer[OUTPUTS] * stride, stride):
            if layer[ACTIVATION] == TANH:
                for at in range(start, start + columns, LANES):
                    store(workspace, at, tanh(load(workspace, at)))
            elif layer[ACTIVATION] == RELU:
                for at in range(start, start + columns, LANES):
                    store(workspace, at, simd.at_least(load(workspace, at), constant(0.0)))


@inner_loop
def backward(
    weights: Floats, gradient: Floats, layers: Table, workspace: Floats, stride: int, columns: int, reaches_inputs: bool
) -> None:
    """Add the weights' gradient to `gradient`. A unit's gradient lies `unit_count` rows after it, the outputs' too."""
    offset = unit_count(layers) * stride
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        start, inputs, outputs = layer[WEIGHT_START], layer[INPUTS], layer[OUTPUTS]
        below, above = layer[INPUT_ROW] * stride, offset + layer[OUTPUT_ROW] * stride
        matrix = Matrix(start, outputs, inputs, inputs, 1)
        add_dot_products(gradient, matrix, workspace, above, workspace, below, stride, columns)
        add_row_sums(gradient, _bias_start(layer), outputs, workspace, above, stride, columns)
        if index == 0 and not reaches_inputs:
            break
        transposed = Matrix(start, inputs, outputs, 1, inputs)
        matmul(weights, transposed, int64(NO_BIAS), workspace, above, workspace, offset + below, stride, columns)
        activation = layers[index - 1, ACTIVATION] if index else LINEAR
        for first in range(below, below + inputs * stride, stride):
            for at in range(first, first + columns, LANES):
                output, upstream = load(workspace, at), load(workspace, at + offset)
                if activation == TANH:
                    upstream = multiply(upstream, simd.subtract(constant(1.0), multiply(output, output)))
                elif activation == RELU:
                    upstream = simd.where_positive(output, upstream)
                store(workspace, at + offset, upstream)


@routine
def new_workspace(rows: int, samples: int) -> tuple[Floats, int]:
    """Return a workspace and its stride, which is an odd number of cache lines so that rows spread over the cache."""
    stride = padded(samples) | CACHE_LINE
    return aligned_zeros(rows * stride), stride


@inner_loop
def padded(samples: int) -> int:
    return (samples + COLUMN_TILE - 1) // COLUMN_TILE * COLUMN_TILE


@inner_loop
def unit_count(layers: Table) -> int:
    return layers[-1, OUTPUT_ROW] + layers[-1, OUTPUTS]


@inner_loop
def _bias_start(layer: Table) -> int:
    return layer[WEIGHT_START] + layer[INPUTS] * layer[OUTPUTS]


@inner_loop
def tanh(x: Any) -> Any:
    x = simd.at_most(simd.at_least(x, constant(-_TANH_RANGE)), constant(_TANH_RANGE))
    square = multiply(x, x)
    return simd.divide(multiply(x, _quartic(square, _P1, _P2, _P3, _P4)), _quartic(square, _Q1, _Q2, _Q3, _Q4))


@inner_loop
def _quartic(x: Any, c1: float, c2: float, c3: float, c4: float) -> Any:
    value = multiply_add(x, constant(c4), constant(c3))
    value = multiply_add(x, value, constant(c2))
    value = multiply_add(x, value, constant(c1))
    return multiply_add(x, value, constant(1.0))
