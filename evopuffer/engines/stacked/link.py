"""Moving arrays between the host and the engine's device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16


class Link:
    """Every crossing goes through here, and each call is one transfer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pinned = device.type == "cuda"

    def to_device(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """The host does not wait for it. On a CPU, the tensors share the arrays' memory."""
        tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
        return tensors if self.device.type == "cpu" else self._in_one_transfer(tensors)

    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        """The host waits for it."""
        if self.device.type == "cpu":
            return tensor.contiguous().numpy()
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._pinned).copy_(tensor).numpy()

    def _in_one_transfer(self, tensors: list[Tensor]) -> list[Tensor]:
        starts = np.cumsum([0, *(-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors)]).tolist()

        def parts(block: Tensor) -> list[Tensor]:
            return [
                block[start : start + each.nbytes].view(each.dtype).view(each.shape)
                for start, each in zip(starts, tensors, strict=False)
            ]

        # PyTorch keeps pinned blocks for reuse, and hands none out again before its transfer is done.
        staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._pinned)
        for part, tensor in zip(parts(staged), tensors, strict=True):
            part.copy_(tensor)
        return parts(staged.to(self.device, non_blocking=True))
