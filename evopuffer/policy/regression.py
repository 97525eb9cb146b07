"""Fitting a linear map to what a part of a network did, so that the part can go."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def ridge_fit(
    inputs: NDArray[Any], targets: NDArray[Any], prior: NDArray[Any], ridge: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The matrix and offset of `targets = inputs @ matrix + offset`, with the matrix pulled toward `prior`.

    `ridge` is relative to the mean variance of the inputs. Less fits closer, but with large weights that do worse
    elsewhere.
    """
    centre = inputs.mean(axis=0, dtype=np.float64)
    centred = inputs - centre
    gram = centred.T @ centred
    pull = (ridge * np.trace(gram) / len(gram) + 1e-8) * np.eye(len(gram))
    matrix = prior + np.linalg.solve(gram + pull, centred.T @ (targets - inputs @ prior))
    return matrix, targets.mean(axis=0) - centre @ matrix
