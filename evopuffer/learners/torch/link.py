"""Moves arrays between the host and a device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.envs.buffers import round_up_to_multiple

_ALIGNMENT = 16


class DeviceLink:
    """All arrays move between the host and the device through this class, in one transfer for each call."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.has_room_for_graphs = device, True
        self._pinned = device.type == "cuda"

    def to_device(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """Start the transfer without waiting for it. On a CPU, the tensors share the arrays' memory."""
        tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
        return tensors if self.device.type == "cpu" else self._in_one_transfer(tensors)

    def tensor(self, array: NDArray[Any] | Tensor) -> Tensor:
        return array if isinstance(array, Tensor) else self.to_device(array)[0]

    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        """Return the tensor as an array, waiting for the transfer to finish."""
        if self.device.type == "cpu":
            return tensor.contiguous().numpy()
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._pinned).copy_(tensor).numpy()

    def _in_one_transfer(self, tensors: list[Tensor]) -> list[Tensor]:
        starts = np.cumsum([0, *(round_up_to_multiple(tensor.nbytes, _ALIGNMENT) for tensor in tensors)]).tolist()

        def views(buffer: Tensor) -> list[Tensor]:
            return [
                buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for start, tensor in zip(starts, tensors, strict=False)
            ]

        # PyTorch keeps pinned buffers for reuse, and hands none out again before its transfer is done.
        staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._pinned)
        for view, tensor in zip(views(staged), tensors, strict=True):
            view.copy_(tensor)
        return views(staged.to(self.device, non_blocking=True))
