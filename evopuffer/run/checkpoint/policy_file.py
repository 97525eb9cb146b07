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
from evopuffer.networks.member import Genes, Learner, Member, with_fresh_optimizer
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import NetworkTemplate, Templates
from evopuffer.run.checkpoint.encoding import (
    Arrays,
    checked_tensor,
    decode_codecs,
    decode_shape,
    encode_codecs,
    encode_shape,
    strip_prefix,
    tensor_bytes,
)
from evopuffer.run.checkpoint.files import DAMAGE, check_version, write_atomically, writing

if TYPE_CHECKING:
    from evopuffer.networks.encoder import Encoder

FORMAT_VERSION = 4
_HEADER_KEY = "evopuffer.policy"
# `Policy.make_env` needs these keys of the `env` section. The others only concern training.
_ENV_KEYS = {"id", "kwargs", "backend", "wrappers", "action_bounds", "action_mask", "image_layout", "evaluation"}


class Winner(NamedTuple):
    """The member that won when a run last ended, and the generation that it is from."""

    member: Member
    generation: int
    has_file: bool = True
    """False if best/policy.safetensors is damaged or missing."""


class StoredPolicy(NamedTuple):
    learners: Mapping[str, Learner]
    agent_spec: AgentSpec
    env: EnvConfig
    encoder_kwargs: Mapping[str, Any]
    genes: Genes
    stage_number: int | None
    stage: Stage | None
    """The curriculum stage that the run was on when the policy was saved."""
    origin: tuple[int, int] | None
    """A winner's member number and generation. It is None for other policies."""

    def templates(self, encoder: Callable[..., Any] | None) -> Templates:
        return {
            group: NetworkTemplate(learner.network.spec, self._encoder(group, encoder))
            for group, learner in self.learners.items()
        }

    def _encoder(self, group: str, build: Callable[..., Any] | None) -> "Encoder | None":
        trunk = self.learners[group].network.spec.trunk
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
    stage: int,
    won_in: int | None = None,
    sync: bool = True,
) -> None:
    """Write a member's policy file. For a winner, `won_in` is the generation that it is from."""
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    write_atomically(path, policy_bytes(member, agent_spec, config, stage, won_in), sync=sync)


def policy_bytes(member: Member, agent_spec: AgentSpec, config: Config, stage: int, won_in: int | None = None) -> bytes:
    tensors: Arrays = {}
    groups = {}
    encoder_kwargs = config.network.model_dump(mode="json", include={"encoder_kwargs"})
    for group, learner in member.learners.items():
        description, group_tensors = encode_codecs(agent_spec.codecs[group])
        group_tensors |= learner.network.weights
        if (moments := learner.observation_moments) is not None:
            group_tensors |= {"observations.mean": moments.mean, "observations.variance": moments.variance}
            description["has_fixed_epsilon"] = moments.has_fixed_epsilon
        description["reward_scale"] = learner.return_moments and learner.return_moments.reward_scale
        description |= {**encode_shape(learner.network.spec), **encoder_kwargs}
        groups[group] = {"observation_count": moments and moments.count, **description}
        tensors |= {f"{group}/{name}": tensor for name, tensor in group_tensors.items()}
    env = config.env.model_dump(mode="json", include=_ENV_KEYS)
    header: dict[str, Any] = {"checksum": checksums.PLACEHOLDER, "format_version": FORMAT_VERSION, "env": env}
    header |= {"agents": dict(agent_spec.agents), "groups": groups, "genes": dict(member.genes)}
    if won_in is not None:
        header |= {"member": member.number, "generation": won_in}
    if stages := config.curriculum.resolved_stages():
        header |= {"stage_number": stage, "stage": stages[stage].model_dump(mode="json")}
    return checksums.with_checksum(tensor_bytes(tensors, {_HEADER_KEY: json.dumps(header)}))


def read_policy(path: Path) -> StoredPolicy:
    try:
        content = path.read_bytes()
        tensors = safetensors.numpy.load(content)
        # safetensors starts with the length of its JSON header, and gives the metadata only for a path.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        header = json.loads(metadata[_HEADER_KEY])
        check_version(path, "policy", header["format_version"], FORMAT_VERSION)
        if header["format_version"] >= 4 or "checksum" in header:
            checksums.verify(content, "it")
        groups = {name: (group, strip_prefix(tensors, f"{name}/")) for name, group in header["groups"].items()}
        codecs = {name: decode_codecs(*group) for name, group in groups.items()}
        agent_spec = AgentSpec(codecs, header.get("agents", {}))
        if set(agent_spec.agents.values() or [SINGLE_AGENT_GROUP]) != set(groups):
            raise ValueError("its agents are not those of its groups")
        learners = {name: _decode_learner(*group, agent_spec.codecs[name]) for name, group in groups.items()}
        encoder_kwargs = next(iter(header["groups"].values())).get("encoder_kwargs", {})
        env = EnvConfig.model_validate({"image_layout": agent_spec.first_codecs.observations.layout} | header["env"])
        number = int(header["stage_number"]) if "stage" in header else None
        stage = Stage.model_validate(header["stage"]) if "stage" in header else None
        origin = (header["member"], header["generation"]) if "member" in header else None
        return StoredPolicy(learners, agent_spec, env, encoder_kwargs, header.get("genes", {}), number, stage, origin)
    except FileNotFoundError:
        raise EvopufferError(f"{path} is missing") from None
    except DAMAGE as error:
        raise EvopufferError(f"{path} is damaged or is not a policy ({type(error).__name__}: {error})") from error


def _decode_learner(group: Mapping[str, Any], tensors: Arrays, codecs: Codecs) -> Learner:
    spec = decode_shape(group, codecs.actor_observations.size, codecs.head, codecs.critic_size)
    weights = {name: checked_tensor(tensors, name, shape) for name, shape in spec.shapes().items()}
    moments = None
    if group["observation_count"] is not None:
        shape = (codecs.normalized_size,)
        mean, variance = (checked_tensor(tensors, f"observations.{name}", shape) for name in ("mean", "variance"))
        moments = Moments(mean, variance, group["observation_count"], group.get("has_fixed_epsilon", True))
    scale = group.get("reward_scale")
    returns = None if scale is None else replace(Moments.empty(1), reward_scale=float(scale))
    return Learner(with_fresh_optimizer(spec, weights), moments, returns)
