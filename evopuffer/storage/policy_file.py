"""Stores a policy as one safetensors file, with its description as JSON in the header. See docs/formats.md."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import safetensors.numpy

from evopuffer import checksums
from evopuffer.config.curriculum import Stage
from evopuffer.config.schema import Config
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP, AgentSpec, Codecs
from evopuffer.errors import ConfigError, EvopufferError
from evopuffer.networks.member import Genes, Member, Model, with_fresh_optimizer
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import NetworkTemplate, Templates
from evopuffer.storage import migrations
from evopuffer.storage.encoding import (
    Arrays,
    checked_tensor,
    decode_codecs,
    decode_shape,
    encode_codecs,
    encode_shape,
    strip_prefix,
    tensor_bytes,
)
from evopuffer.storage.files import DAMAGE, check_version, write_atomically, writing
from evopuffer.storage.state import PickResult, RunState

if TYPE_CHECKING:
    from evopuffer.networks.encoder import Encoder

_HEADER_KEY = "evopuffer.policy"
# `Policy.make_env` needs these keys of the `env` section. The others only concern training.
_ENV_KEYS = {
    "id",
    "kwargs",
    "backend",
    "wrappers",
    "action_bounds",
    "action_scale",
    "action_mask",
    "image_layout",
    "evaluation",
}


class Winner(NamedTuple):
    """The member that won when a run last ended, and the generation that it is from."""

    member: Member
    generation: int
    is_greedy: bool = True
    pick: PickResult | None = None
    """How it won, if its file records that."""
    has_file: bool = True
    """False if best/policy.safetensors is damaged or missing."""


class StoredPolicy(NamedTuple):
    models: Mapping[str, Model]
    agent_spec: AgentSpec
    env: EnvConfig
    encoder_kwargs: Mapping[str, Any]
    genes: Genes
    stage_number: int | None
    stage: Stage | None
    """The curriculum stage that the run was on when the policy was saved."""
    origin: tuple[int, int] | None
    """A winner's member number and generation. It is None for other policies."""
    is_greedy: bool
    """Whether it takes the most likely actions by default. Only a winner may sample."""
    pick: PickResult | None

    def templates(self, encoder: Callable[..., Any] | None) -> Templates:
        return {
            group: NetworkTemplate(model.network.spec, self._encoder(group, encoder))
            for group, model in self.models.items()
        }

    def _encoder(self, group: str, build: Callable[..., Any] | None) -> "Encoder | None":
        trunk = self.models[group].network.spec.trunk
        if not (trunk and trunk.encoder):
            return None
        if build is None:
            raise ConfigError(
                f"this policy has the encoder '{trunk.encoder.name}', and loading a policy imports nothing; "
                "pass the class, as in load_policy(run_dir, encoder=MyEncoder) "
                "or export --encoder file.py:MyEncoder"
            )
        # The import is late because it loads torch.
        from evopuffer.networks.encoder import Encoder

        encoder = Encoder(
            build, trunk.encoder.name, self.encoder_kwargs, self.agent_spec.codecs[group].actor_observations
        )
        if encoder.spec != trunk.encoder:
            raise ConfigError(f"the encoder given has other parameters or outputs than '{trunk.encoder.name}' had")
        return encoder


def write_policy(
    path: Path,
    member: Member,
    agent_spec: AgentSpec,
    config: Config,
    state: RunState,
    winner: Winner | None = None,
    sync: bool = True,
) -> None:
    """Write a member's policy file. `winner` is given if the member has won."""
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    write_atomically(path, policy_bytes(member, agent_spec, config, state, winner), sync=sync)


def policy_bytes(
    member: Member, agent_spec: AgentSpec, config: Config, state: RunState, winner: Winner | None = None
) -> bytes:
    tensors: Arrays = {}
    groups = {}
    encoder_kwargs = config.network.model_dump(mode="json", include={"encoder_kwargs"})
    for group, model in member.models.items():
        description, group_tensors = encode_codecs(agent_spec.codecs[group])
        group_tensors |= model.network.weights
        moments = model.observation_moments
        if moments:
            group_tensors |= {"observations.mean": moments.mean, "observations.variance": moments.variance}
            description["compresses"] = moments.compresses
        description["reward_scale"] = model.return_moments and model.return_moments.reward_scale
        description["value_offset"] = model.return_moments.value_offset if model.return_moments else 0.0
        description |= {**encode_shape(model.network.spec), **encoder_kwargs}
        groups[group] = {"observation_count": moments and moments.count, **description}
        tensors |= {f"{group}/{name}": tensor for name, tensor in group_tensors.items()}
    stage = state.played_stage(config.curriculum)
    header = {
        "checksum": checksums.PLACEHOLDER,
        "format_version": migrations.POLICY_FORMAT,
        "env": config.env.model_dump(mode="json", include=_ENV_KEYS),
        "agents": dict(agent_spec.agents),
        "groups": groups,
        "genes": dict(member.genes),
        "member": member.number if winner else None,
        "generation": winner.generation if winner else None,
        "deterministic": winner.is_greedy if winner else not config.agents.mixed_play,
        "pick": winner.pick.model_dump() if winner and winner.pick else None,
        "stage_number": state.stage if stage else None,
        "stage": stage.model_dump(mode="json") if stage else None,
    }
    return checksums.with_checksum(tensor_bytes(tensors, {_HEADER_KEY: json.dumps(header)}))


def read_policy(path: Path, content: bytes | None = None) -> StoredPolicy:
    """With `content`, that is read in place of the file, and `path` only names it in errors."""
    try:
        content = content or path.read_bytes()
        tensors = safetensors.numpy.load(content)
        # safetensors starts with the length of its JSON header, and gives the metadata only for a path.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        header = json.loads(metadata[_HEADER_KEY])
        check_version(path, "policy", header["format_version"], migrations.POLICY_FORMAT)
        if "checksum" in header or migrations.needs_checksum("policy", header["format_version"]):
            checksums.verify(content, "it")
        return _decode_policy(*migrations.upgraded_policy(header, tensors))
    except FileNotFoundError:
        raise EvopufferError(f"{path} is missing") from None
    except DAMAGE as error:
        raise EvopufferError(f"{path} is damaged or is not a policy ({type(error).__name__}: {error})") from error


def _decode_policy(header: Mapping[str, Any], tensors: Arrays) -> StoredPolicy:
    codecs, models = {}, {}
    for name, group in header["groups"].items():
        group_tensors = strip_prefix(tensors, f"{name}/")
        codecs[name] = decode_codecs(group, group_tensors)
        models[name] = _decode_model(group, group_tensors, codecs[name])
    if set(header["agents"].values() or [SINGLE_AGENT_GROUP]) != set(models):
        raise ValueError("its agents are not those of its groups")
    return StoredPolicy(
        models=models,
        agent_spec=AgentSpec(codecs, header["agents"]),
        env=EnvConfig.model_validate(header["env"]),
        encoder_kwargs=next(iter(header["groups"].values()))["encoder_kwargs"],
        genes=header["genes"],
        stage_number=int(header["stage_number"]) if header["stage"] else None,
        stage=Stage.model_validate(header["stage"]) if header["stage"] else None,
        origin=None if header["member"] is None else (header["member"], header["generation"]),
        is_greedy=bool(header["deterministic"]),
        pick=PickResult.model_validate(header["pick"]) if header["pick"] else None,
    )


def _decode_model(group: Mapping[str, Any], tensors: Arrays, codecs: Codecs) -> Model:
    spec = decode_shape(group, codecs.actor_observations.size, codecs.head, codecs.critic_size)
    weights = {name: checked_tensor(tensors, name, shape) for name, shape in spec.shapes().items()}
    moments = None
    if group["observation_count"] is not None:
        shape = (codecs.normalized_size + spec.inputs - spec.observation_size,)
        mean, variance = (checked_tensor(tensors, f"observations.{name}", shape) for name in ("mean", "variance"))
        moments = Moments(mean, variance, group["observation_count"], compresses=group["compresses"])
    scale, offset = group["reward_scale"], float(group["value_offset"])
    returns = None if scale is None else replace(Moments.empty(1), reward_scale=float(scale), value_offset=offset)
    return Model(with_fresh_optimizer(spec, weights), moments, returns)
