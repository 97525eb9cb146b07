"""Writes and reads a run's checkpoints, and decides which of them to keep.

A checkpoint is a folder with state.json and members.safetensors. docs/formats.md has the format.
"""

import contextlib
import json
import math
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.numpy

from evopuffer import checksums
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.errors import EvopufferError, warn
from evopuffer.networks.member import Member
from evopuffer.storage import migrations
from evopuffer.storage.encoding import (
    Arrays,
    decode_agent_spec,
    decode_member,
    encode_agent_spec,
    encode_member,
    tensor_bytes,
)
from evopuffer.storage.files import DAMAGE, PARTIAL, check_version, sync_folder, write_atomically, writing
from evopuffer.storage.logs import LogMark
from evopuffer.storage.replay_files import SavedReplay, delete_other_parts
from evopuffer.storage.run_folder import LOGS
from evopuffer.storage.state import RunState

STATE = "state.json"
TENSORS = "members.safetensors"
BEST = "best.txt"
_NAME = re.compile(r"(\d+)-generation-\d+")

_Quality = tuple[int, float]


class DamagedCheckpointError(EvopufferError):
    """A checkpoint cannot be read. Unlike one of a newer format, it may be skipped for an older checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any]
    run_state: RunState
    members: Sequence[Member]
    agent_spec: AgentSpec
    logs: Mapping[str, LogMark]
    """The size and checksum of each log at the time of the checkpoint."""
    pool: Sequence[Member] = ()
    """In competition, the past winners that `run_state.pool` lists."""
    kept: Mapping[str, Member] = field(default_factory=dict)
    """Earlier policies for the final pick, by their Origin, and once the run has ended, its `winner`."""
    replay: SavedReplay = field(default_factory=SavedReplay)

    @property
    def winner(self) -> Member | None:
        return self.kept.get("winner")

    def best_first(self) -> list[Member]:
        """Return the winner, if there is one, and then the other members that have not diverged, by their fitness."""
        state, members = self.run_state, {member.number: member for member in self.members if not member.diverged}
        order = dict.fromkeys([*state.fitness, state.leader, *members])
        if self.winner and state.winner_generation is None:
            order.pop(self.winner.number, None)
        return [*filter(None, [self.winner]), *(members[number] for number in order if number in members)]


def checkpoint_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    tensors = Arrays()
    state = {
        "checksum": checksums.PLACEHOLDER,
        "format_version": migrations.CHECKPOINT_FORMAT,
        "progress": checkpoint.run_state.to_json(),
        "config": checkpoint.config,
        "spaces": encode_agent_spec(checkpoint.agent_spec, tensors),
        "members": [encode_member(member, tensors) for member in checkpoint.members],
        "pool": [encode_member(replace(past, number=i), tensors, "pool/") for i, past in enumerate(checkpoint.pool)],
        "kept": {role: encode_member(member, tensors, f"kept/{role}/") for role, member in checkpoint.kept.items()},
        "replay": checkpoint.replay.model_dump(),
        "logs": {name: mark.to_json() for name, mark in checkpoint.logs.items()},
    }
    content = tensor_bytes(tensors)
    state["tensors_crc32"] = zlib.crc32(content)
    return {TENSORS: content, STATE: checksums.with_checksum(json.dumps(state).encode())}


def is_checkpoint(folder: Path) -> bool:
    return (folder / STATE).exists()


def read_state(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's state.json. If it is damaged, one of the errors in DAMAGE is raised."""
    return migrations.upgraded_checkpoint(_verified_state(folder), {})[0]


def read_checkpoint(folder: Path) -> Checkpoint:
    try:
        state = _verified_state(folder)
        content = (folder / TENSORS).read_bytes()
        if zlib.crc32(content) != state["tensors_crc32"]:
            raise ValueError(f"{TENSORS} does not match its checksum")
        state, tensors = migrations.upgraded_checkpoint(state, safetensors.numpy.load(content))
        run_state = RunState.model_validate(state["progress"])
        members = [decode_member(member, tensors) for member in state["members"]]
        pool = [decode_member(member, tensors, "pool/") for member in state["pool"]]
        kept = {role: decode_member(member, tensors, f"kept/{role}/") for role, member in state["kept"].items()}
        agent_spec = decode_agent_spec(state["spaces"], tensors)
        logs = {name: LogMark(**state["logs"][name]) for name in LOGS}
        replay = SavedReplay.model_validate(state["replay"])
        checkpoint = Checkpoint(state["config"], run_state, members, agent_spec, logs, pool, kept, replay)
        _check_consistent(checkpoint)
        return checkpoint
    except DAMAGE as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise DamagedCheckpointError(f"the checkpoint {folder} is damaged ({cause})") from error


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self._folder, self.replay_folder = folder, folder / "replay"
        self._damaged: set[Path] = set()
        self._has_scanned = False
        self._best_quality: _Quality = (0, -math.inf)
        self._best: Path | None = None
        self._winning: Path | None = None

    def newest(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None if none was ever saved. This changes nothing on disk."""
        for path in reversed(self._paths()):
            try:
                return read_checkpoint(path)
            except DamagedCheckpointError as error:
                warn(f"{error}; falling back to the one before")
                self._damaged.add(path)
        if self._damaged:
            raise EvopufferError(f"every checkpoint in {self._folder} is damaged")
        return None

    @property
    def has_fallen_back(self) -> bool:
        return bool(self._damaged)

    def newest_state(self) -> dict[str, Any] | None:
        """Return the newest intact state.json. It is quick to read, even while the run is still going."""
        for path in reversed(self._paths()):
            with contextlib.suppress(*DAMAGE):
                return read_state(path)
        return None

    def with_winner(self) -> Checkpoint | None:
        """Return the checkpoint that holds the run's latest winner."""
        return next((checkpoint for _, checkpoint in reversed([*self._intact()]) if checkpoint.winner), None)

    def add(self, checkpoint: Checkpoint, keep: int) -> None:
        """Save a checkpoint, and only then delete all but the latest `keep`, the fittest and the winner's."""
        if not self._has_scanned:
            for path, older in self._intact():
                self._track_best(path, older)
            self._has_scanned = True
        serial = 1 + max(map(_serial, self._paths()), default=0)
        path = self._folder / f"{serial:06d}-generation-{checkpoint.run_state.generation}"
        self._write(checkpoint, path)
        self._track_best(path, checkpoint)
        if self._best:
            write_atomically(self._folder / BEST, f"{self._best.name}\n".encode(), sync=False)
        for old in [saved for saved in self._paths() if saved not in self._damaged][:-keep]:
            if old not in (self._best, self._winning):
                # It is renamed first, so that a half-deleted folder is never taken for a checkpoint.
                shutil.rmtree(old.rename(old.with_name(old.name + PARTIAL)))
        if self.replay_folder.exists():
            delete_other_parts(self.replay_folder, self._replay_parts())

    def _replay_parts(self) -> set[str]:
        parts: set[str] = set()
        for path in self._paths():
            with contextlib.suppress(*DAMAGE):
                parts.update(SavedReplay.model_validate(read_state(path)["replay"]).parts)
        return parts

    def _track_best(self, path: Path, checkpoint: Checkpoint) -> None:
        quality = _quality(checkpoint)
        if quality and quality >= self._best_quality:
            self._best_quality, self._best = quality, path
        if checkpoint.winner:
            self._winning = path

    def _write(self, checkpoint: Checkpoint, path: Path) -> None:
        partial = path.with_name(path.name + PARTIAL)
        for leftover in self._folder.glob(f"*-generation-*{PARTIAL}"):
            shutil.rmtree(leftover)
        try:
            with writing(path):
                partial.mkdir(parents=True)
                for name, content in checkpoint_files(checkpoint).items():
                    write_atomically(partial / name, content)
                partial.rename(path)
                sync_folder(self._folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _paths(self) -> list[Path]:
        return sorted((path for path in self._folder.glob("*") if _NAME.fullmatch(path.name)), key=_serial)

    def _intact(self) -> Iterator[tuple[Path, Checkpoint]]:
        for path in self._paths():
            with contextlib.suppress(EvopufferError):
                yield path, read_checkpoint(path)


def _verified_state(folder: Path) -> dict[str, Any]:
    content = (folder / STATE).read_bytes()
    state = json.loads(content)
    # The checksum comes first, so that a damaged version number is not taken for a newer format.
    if "checksum" in state or migrations.needs_checksum("checkpoint", state["format_version"]):
        checksums.verify(content, STATE)
    check_version(folder, "checkpoint", state["format_version"], migrations.CHECKPOINT_FORMAT)
    return state


def _check_consistent(checkpoint: Checkpoint) -> None:
    numbers = [member.number for member in checkpoint.members]
    if checkpoint.run_state.numbers != numbers or len(checkpoint.pool) != len(checkpoint.run_state.pool):
        raise ValueError("its members are not the ones that it lists")
    expected = {
        group: (codecs.critic_size, codecs.actor_observations.size, codecs.head)
        for group, codecs in checkpoint.agent_spec.codecs.items()
    }
    for member in (*checkpoint.members, *checkpoint.pool, *checkpoint.kept.values()):
        found = {
            group: (spec.critic_only_inputs, spec.observation_size, spec.head) for group, spec in member.specs.items()
        }
        if found != expected:
            raise ValueError("its networks do not fit its spaces")


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _quality(checkpoint: Checkpoint) -> _Quality | None:
    """Rank by difficulty, then best fitness. In mid-generation the fitness is out of date, so there is no rank."""
    run_state = checkpoint.run_state
    difficulty = run_state.stage + sum(end.position for end in run_state.range_ends)
    is_measured = run_state.fitness and not run_state.unfinished
    return (difficulty, max(run_state.fitness.values())) if is_measured else None
