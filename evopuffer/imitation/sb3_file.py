"""Reads the zip file of a Stable-Baselines3 model, and runs no code that it holds or names.

The file's `data` is JSON, in which each object is a pickle. Those that are needed are read as plain records. The
weights go through PyTorch's `weights_only` loader, which builds tensors and refuses everything else.
"""

import base64
import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space, spaces

from evopuffer.errors import ConfigError
from evopuffer.imitation.pickles import DAMAGE, as_array, as_dict, read_pickle
from evopuffer.networks.spec import Floats

_MOST_BYTES = 500_000_000


@dataclass(frozen=True)
class SB3File:
    tensors: dict[str, Floats]
    policy_kwargs: Mapping[str, Any]
    """The values are in their printed form."""
    observation_space: Space[Any]
    action_space: Space[Any]
    had_vec_normalize: bool
    """The file does not say whether that normalized the observations, or the rewards alone."""
    training_returns: list[float]
    """The returns of the last episodes that the model trained on, if a Monitor recorded them."""


def read_sb3_file(path: Path) -> SB3File:
    try:
        with zipfile.ZipFile(path) as archive:
            if max(archive.getinfo(name).file_size for name in ("data", "policy.pth")) > _MOST_BYTES:
                raise ConfigError(f"{path} holds more than the limit of {_MOST_BYTES // 10**6} MB for a model")
            tensors, data = _tensors(archive.read("policy.pth"), path), dict(json.loads(archive.read("data")))
        episodes = _value(data, "ep_info_buffer")
        return SB3File(
            tensors,
            dict(data.get("policy_kwargs") or {}),
            _space(_value(data, "observation_space")),
            _space(_value(data, "action_space")),
            data.get("_last_original_obs") is not None,
            [float(as_array(episode["r"]).item()) for episode in episodes.elements] if episodes else [],
        )
    except (*DAMAGE, zipfile.BadZipFile, AssertionError, RuntimeError) as error:
        raise ConfigError(f"{path} is not a Stable-Baselines3 model ({type(error).__name__}: {error})") from None


def _tensors(content: bytes, path: Path) -> dict[str, Floats]:
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ConfigError(f"the weights in {path} hold more than tensors, so they are not read") from None
    return {name: tensor.float().numpy() for name, tensor in state.items()}


def _value(data: Mapping[str, Any], key: str) -> Any:
    entry = data.get(key)
    return read_pickle(base64.b64decode(entry[":serialized:"])) if isinstance(entry, dict) else entry


def _space(record: Any) -> Space[Any]:
    """Rebuild a space from its attributes, which every version of Gym and Gymnasium names alike."""
    state = record.state
    if "spaces" in state:
        return spaces.Dict([(key, _space(part)) for key, part in (as_dict(state["spaces"]) or {}).items()])
    if "low" in state:
        low, high = as_array(state["low"]), as_array(state["high"])
        return spaces.Box(low, high, dtype=low.dtype.type)
    if "nvec" in state:
        return spaces.MultiDiscrete(as_array(state["nvec"]))
    if type(record).__name__ == "MultiBinary":
        return spaces.MultiBinary(as_array(state["n"]).tolist())
    return spaces.Discrete(int(as_array(state["n"])))
