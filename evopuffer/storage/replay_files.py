"""Saves the replay in parts, which all of a run's checkpoints share. A part is written once, and never changed.

A part's name has the numbers of its first step and of the step after its last, and the checksum of its content.
"""

import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field

from evopuffer.errors import warn
from evopuffer.ppo.replay import ReplayView, Steps
from evopuffer.storage.encoding import tensor_bytes
from evopuffer.storage.files import DAMAGE, write_atomically, writing


class SavedReplay(BaseModel):
    """What a checkpoint records of the replay."""

    start: int = Field(default=0, ge=0)
    end: int = Field(default=0, ge=0)
    parts: list[Annotated[str, Field(pattern=r"^\d+-\d+-[0-9a-f]{8}\.safetensors$")]] = Field(default_factory=list)


def save_replay(folder: Path, view: ReplayView, before: SavedReplay) -> SavedReplay:
    """Write the steps that are newer than those of the checkpoint before."""
    parts = [name for name in before.parts if _span(name)[1] > view.start]
    steps = view.replay.between(max(before.end, view.start), view.end)
    if count := len(steps.rewards):
        content = tensor_bytes(steps._asdict())
        parts.append(_name(view.end - count, view.end, content))
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / parts[-1], content)
    return SavedReplay(start=view.start, end=view.end, parts=parts)


def read_replay(folder: Path, saved: SavedReplay) -> Steps | None:
    """Return the steps up to `saved.end`. If a part is damaged, only those after it are returned."""
    parts, end = list[Steps](), saved.end
    for name in reversed(saved.parts):
        try:
            content = (folder / name).read_bytes()
            if name != _name(_span(name)[0], end, content):
                raise ValueError("it does not match its checksum")
            parts.insert(0, Steps(**safetensors.numpy.load(content)))
        except DAMAGE as error:
            warn(f"the replay's part {folder / name} cannot be read ({error}), so only later steps are kept")
            break
        end = _span(name)[0]
    dropped = max(saved.start - end, 0)
    return Steps._make(np.concatenate(fields)[dropped:] for fields in zip(*parts, strict=True)) if parts else None


def delete_other_parts(folder: Path, kept: Collection[str]) -> None:
    for path in folder.glob("*-*-*.safetensors*"):
        if path.name not in kept:
            path.unlink()


def _name(start: int, end: int, content: bytes) -> str:
    return f"{start}-{end}-{zlib.crc32(content):08x}.safetensors"


def _span(name: str) -> tuple[int, int]:
    start, end, _ = name.split("-")
    return int(start), int(end)
