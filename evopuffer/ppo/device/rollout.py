"""The rollout buffer on the device. It holds the newest rollout, and the earlier ones that updates reuse."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.envs.buffers import BufferShape
from evopuffer.envs.device.env import DeviceBuffers
from evopuffer.learners.torch.batching import DeviceLink
from evopuffer.networks.spec import NO_RECURRENT_STATE, Shape
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.rollout import STEP_FIELDS, Rollout, Truncations


class DeviceRollout:
    """Each tensor is [T + 1, slots * members * width, ...]. Slot 0 is the newest rollout, and slot i is i older.

    Entry t has what was known before step t, and that step's outcome. Entry T has only the former.
    """

    def __init__(
        self, shape: BufferShape, horizon: int, members: int, own_positions: range, width: int, link: DeviceLink
    ) -> None:
        """`own_positions` are those of this process's members. The other columns come from other processes."""
        self.horizon, self.members, self.width = horizon, members, width
        self.own_positions = own_positions
        self.link = link
        self.return_rules = DeviceReturnRules(link)
        leading = horizon + 1, members * width
        self.tensors = DeviceBuffers.zeros(shape, leading, link.device)._asdict()
        self.tensors["log_probs"] = torch.zeros_like(self.tensors["rewards"])
        self.tensors["recurrent_state"] = self.tensors["rewards"].new_zeros((*leading, *NO_RECURRENT_STATE))

    @property
    def columns(self) -> int:
        return self.tensors["kinds"].shape[1]

    @property
    def slots(self) -> int:
        return self.columns // (self.members * self.width)

    def reserve(self, slots: int, recurrent_shape: Shape) -> bool:
        """Make room for that many rollouts and that recurrent state. Return whether any tensor was replaced."""
        missing = (slots - self.slots) * self.members * self.width
        if missing <= 0 and self.tensors["recurrent_state"].shape[2:] == recurrent_shape:
            return False
        self.tensors["recurrent_state"] = resized_state(self.tensors["recurrent_state"], recurrent_shape)
        for name, tensor in self.tensors.items() if missing > 0 else ():
            self.tensors[name] = torch.cat([tensor, tensor.new_zeros((len(tensor), missing, *tensor.shape[2:]))], 1)
        return True

    def shift(self) -> None:
        """Move every rollout to the next slot, to make room for a new one."""
        size = self.members * self.width
        for tensor in self.tensors.values() if self.slots > 1 else ():
            tensor[:, size:] = tensor[:, :-size].clone()

    def newest(self, name: str, positions: range | None = None) -> Tensor:
        """Return a view of the newest steps of some members, by default this process's."""
        positions = positions or self.own_positions
        return self.tensors[name][:, positions.start * self.width : positions.stop * self.width]

    def take(self, name: str, places: Tensor) -> Tensor:
        """Return the entries at `places`, each of which is time * `columns` + column."""
        return take(self.tensors[name].flatten(0, 1), places)

    def read(self) -> dict[str, NDArray[Any]]:
        """Return this process's newest steps, for `write` in another process."""
        return {name: self.link.to_host(self.newest(name)) for name in self.tensors}

    def write(self, arrays: Mapping[str, NDArray[Any]], positions: range | None = None) -> None:
        for name, tensor in zip(arrays, self.link.to_device(*arrays.values()), strict=True):
            target = self.newest(name, positions)
            target[: len(tensor)] = resized_state(tensor, target.shape[2:]) if name == "recurrent_state" else tensor

    def upload(self, rollout: Rollout) -> None:
        """Take a rollout that was collected on the host."""
        arrays = {name: getattr(rollout, name) for name in (*STEP_FIELDS, "recurrent_state")}
        if rollout.planes.size:
            pixels = rollout.frames.read(rollout.planes.reshape(rollout.kinds.size, -1))
            arrays["pixels"] = pixels.reshape(*rollout.kinds.shape, -1)
        self.write(arrays)
        finals = Truncations._make(map(np.concatenate, zip(*rollout.truncations, strict=True)))
        if len(finals.times):
            times, columns, observations, final_pixels = self.link.to_device(
                finals.times, finals.columns, finals.observations, rollout.frames.read(finals.planes)
            )
            self.newest("final_observations")[times, columns] = observations
            self.newest("final_pixels")[times, columns] = final_pixels


class DeviceReturnRules:
    """ReturnRules in a tensor, so that a captured step follows their changes."""

    def __init__(self, link: DeviceLink) -> None:
        self._link, self._rules = link, ReturnRules()
        (self._packed,) = link.to_device(_packed(self._rules))
        *self._transform, self.largest_reward, self.bootstraps = self._packed

    def load(self, rules: ReturnRules) -> None:
        if rules != self._rules:
            self._rules = rules
            self._packed.copy_(self._link.to_device(_packed(rules))[0])

    def transformed(self, rewards: Tensor, ended: Tensor) -> Tensor:
        step_offset, end_offset, glitch, penalty, lowered_penalty = self._transform
        clipped = (rewards.double() - torch.where(ended, end_offset, step_offset)).clamp_(-glitch, glitch)
        return clipped.maximum(-lowered_penalty) + (clipped + penalty).clamp_(max=0)


def _packed(rules: ReturnRules) -> NDArray[np.float64]:
    return np.array([*rules.rewards.offsets, *rules.rewards.limits, rules.bootstraps_truncation], np.float64)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices]`, by a call that is several times faster on a CPU."""
    return rows.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def resized_state(state: Tensor, shape: Shape) -> Tensor:
    """Pad or crop a recurrent state, since selection may have changed which LSTM is the widest."""
    if not state.numel():
        return state.new_zeros((*state.shape[: -len(shape)], *shape))
    return torch.nn.functional.pad(state, (0, shape[-1] - state.shape[-1]))


def linear_recurrence(terms: Tensor, decays: Tensor, start: Tensor, backward: bool = False) -> Tensor:
    """Return x, as [P, T, N], where x[t] = terms[t] + decays[t] * x[t - 1], or x[t + 1] if `backward`."""
    step = -1 if backward else 1
    results = [start]
    for term, decay in zip(terms.unbind(1)[::step], decays.unbind(1)[::step], strict=True):
        results.append(torch.addcmul(term, decay, results[-1]))
    return torch.stack(results[1:][::step], 1)
