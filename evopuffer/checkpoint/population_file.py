"""One checkpoint: a folder with state.json and members.safetensors. docs/resuming.md has the format."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from evopuffer.checkpoint.formats import DAMAGE, check_version
from evopuffer.checkpoint.members import decode_members, encode_members, tensor_bytes
from evopuffer.checkpoint.progress import Progress
from evopuffer.checkpoint.stored_spaces import decode_codecs, encode_codecs
from evopuffer.errors import EvopufferError
from evopuffer.policy.member import Member
from evopuffer.spaces.codecs import Codecs

FORMAT_VERSION = 4
STATE = "state.json"
TENSORS = "members.safetensors"


class DamagedCheckpointError(EvopufferError):
    """Unlike one of a newer format, this one may be passed over for an older checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any]
    progress: Progress
    members: Sequence[Member]
    codecs: Codecs
    logs: Mapping[str, str]
    """The text of each log file: the fitness history and the lineage up to this point."""


def checkpoint_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    members, member_tensors = encode_members(checkpoint.members)
    spaces, space_tensors = encode_codecs(checkpoint.codecs)
    tensors = tensor_bytes(member_tensors | space_tensors)
    state = {
        "format_version": FORMAT_VERSION,
        "progress": checkpoint.progress.model_dump(),
        "config": checkpoint.config,
        "spaces": spaces,
        "members": members,
        "tensors_crc32": zlib.crc32(tensors),
        "logs": checkpoint.logs,
    }
    return {TENSORS: tensors, STATE: json.dumps(state).encode()}


def read_checkpoint(folder: Path) -> Checkpoint:
    try:
        state = json.loads((folder / STATE).read_bytes())
        check_version(folder, "checkpoint", state["format_version"], FORMAT_VERSION)
        content = (folder / TENSORS).read_bytes()
        if zlib.crc32(content) != state["tensors_crc32"]:
            raise ValueError(f"{TENSORS} does not match its checksum")
        tensors = safetensors.numpy.load(content)
        progress, members = Progress.model_validate(state["progress"]), decode_members(state["members"], tensors)
        if progress.numbers != [member.number for member in members]:
            raise ValueError("its members are not the ones that it lists")
        codecs = decode_codecs(state["spaces"], tensors)
        specs = [learner.network.spec for member in members for learner in member.learners.values()]
        if any((spec.inputs, spec.head) != (codecs.observations.size, codecs.head) for spec in specs):
            raise ValueError("its networks do not fit its spaces")
        return Checkpoint(state["config"], progress, members, codecs, state["logs"])
    except DAMAGE as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise DamagedCheckpointError(f"the checkpoint {folder} is damaged ({cause})") from error
