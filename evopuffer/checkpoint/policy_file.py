"""A policy as one safetensors file, with its description as JSON in the header. docs/runs.md has the format."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import safe_open

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.formats import DAMAGE, check_version
from evopuffer.checkpoint.members import Arrays, decode_shape, encode_shape, shaped, tensor_bytes, under
from evopuffer.checkpoint.stored_spaces import decode_codecs, encode_codecs
from evopuffer.config.curriculum import Stage
from evopuffer.config.env import EnvConfig
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError, EvopufferError, warn
from evopuffer.policy.blueprint import Blueprint, Blueprints
from evopuffer.policy.member import Genes, Learner, Member
from evopuffer.policy.network import at_rest
from evopuffer.policy.normalizer import Moments
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.roster import SOLE_GROUP, Roster

if TYPE_CHECKING:
    from evopuffer.policy.encoder import Encoder

FORMAT_VERSION = 3
_HEADER_KEY = "evopuffer.policy"
# What `make_env` needs. The rest of the section is about training.
_ENV_KEYS = {"id", "kwargs", "backend", "wrappers", "action_bounds", "action_mask", "image_layout", "evaluation"}


class StoredPolicy(NamedTuple):
    learners: Mapping[str, Learner]
    roster: Roster
    env: EnvConfig
    encoder_kwargs: Mapping[str, Any]
    genes: Genes
    stage_number: int | None
    stage: Stage | None
    """The curriculum's, when it was saved."""

    def blueprints(self, encoder: Callable[..., Any] | None) -> Blueprints:
        return {
            group: Blueprint(learner.network.spec, self._encoder(group, encoder))
            for group, learner in self.learners.items()
        }

    def _encoder(self, group: str, build: Callable[..., Any] | None) -> "Encoder | None":
        trunk = self.learners[group].network.spec.trunk
        if not (trunk and trunk.encoder):
            return None
        if build is None:
            raise ConfigError(
                f"this policy has the encoder '{trunk.encoder.name}', and loading a policy imports nothing; "
                "pass the class, as in load_policy(run_dir, encoder=MyEncoder)"
            )
        # Imported only now: it brings in torch.
        from evopuffer.policy.encoder import Encoder

        encoder = Encoder(build, trunk.encoder.name, self.encoder_kwargs, self.roster.codecs[group].observations)
        if encoder.spec != trunk.encoder:
            raise ConfigError(f"the encoder given has other parameters or outputs than '{trunk.encoder.name}' had")
        return encoder


def policy_bytes(member: Member, roster: Roster, config: Config, stage: int) -> bytes:
    tensors: Arrays = {}
    groups = {}
    for group, learner in member.learners.items():
        description, own = encode_codecs(roster.codecs[group])
        own |= learner.network.weights
        if (moments := learner.observation_moments) is not None:
            own |= {"observations.mean": moments.mean, "observations.variance": moments.variance}
        description |= {**encode_shape(learner.network.spec), "encoder_kwargs": config.network.encoder_kwargs}
        groups[group] = {"observation_count": moments and moments.count, **description}
        tensors |= {f"{group}/{name}": tensor for name, tensor in own.items()}
    env = config.env.model_dump(mode="json", include=_ENV_KEYS)
    header = {"format_version": FORMAT_VERSION, "env": env, "agents": dict(roster.agents), "groups": groups}
    header["genes"] = dict(member.genes)
    if course := config.curriculum.course():
        header |= {"stage_number": stage, "stage": course[stage].model_dump(mode="json")}
    return tensor_bytes(tensors, {_HEADER_KEY: json.dumps(header)})


def stored_policy(folder: Path, member: int | None) -> StoredPolicy:
    """A run's winner, or one of its members."""
    path = folder / (run_folder.WINNER if member is None else run_folder.member_file(member))
    if path.is_file():
        if member is None and run_folder.has_gone_on(folder):
            warn(f"the run '{folder}' has trained on since this winner was picked; its members are newer")
        return read_policy(path)
    run_folder.check_is_run(folder)
    saved = sorted(
        int(file.stem) for file in (folder / run_folder.MEMBERS).glob("*.safetensors") if file.stem.isdigit()
    )
    missing = "no winner, because it has not finished" if member is None else f"no member {member}"
    raise EvopufferError(
        f"the run '{folder}' has {missing}; its saved members are: {', '.join(map(str, saved)) or 'none'}"
    )


def read_policy(path: Path) -> StoredPolicy:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            check_version(path, "policy", header["format_version"], FORMAT_VERSION)
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        groups = {name: (group, under(tensors, f"{name}/")) for name, group in header["groups"].items()}
        roster = Roster({name: decode_codecs(*group) for name, group in groups.items()}, header.get("agents", {}))
        if set(roster.agents.values() or [SOLE_GROUP]) != set(groups):
            raise ValueError("its agents are not those of its groups")
        learners = {name: _learner(*group, roster.codecs[name]) for name, group in groups.items()}
        encoder_kwargs = next(iter(header["groups"].values())).get("encoder_kwargs", {})
        env = EnvConfig.model_validate({"image_layout": roster.sole.observations.layout} | header["env"])
        stage = (
            (int(header["stage_number"]), Stage.model_validate(header["stage"])) if "stage" in header else (None, None)
        )
        return StoredPolicy(learners, roster, env, encoder_kwargs, header.get("genes", {}), *stage)
    except DAMAGE as error:
        raise EvopufferError(f"{path} is damaged or is not a policy ({type(error).__name__}: {error})") from error


def _learner(group: Mapping[str, Any], tensors: Arrays, codecs: Codecs) -> Learner:
    spec = decode_shape(group, codecs.observations.size, codecs.head, codecs.state_size)
    weights = {name: shaped(tensors, name, shape) for name, shape in spec.shapes().items()}
    moments = None
    if group["observation_count"] is not None:
        shape = (codecs.state_size + codecs.observations.box_size,)
        mean, variance = (shaped(tensors, f"observations.{name}", shape) for name in ("mean", "variance"))
        moments = Moments(mean, variance, group["observation_count"])
    return Learner(at_rest(spec, weights), moments, None)
