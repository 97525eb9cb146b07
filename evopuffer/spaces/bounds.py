"""Which of a Box's bounds are real."""

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

# Envs write "unbounded" as the largest float about as often as they write inf.
_UNBOUNDED = 1e30


def has_both_bounds(box: spaces.Box) -> NDArray[np.bool_]:
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    return box.bounded_below & box.bounded_above & (low > -_UNBOUNDED) & (high < _UNBOUNDED)
