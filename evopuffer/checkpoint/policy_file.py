"""A policy as one safetensors file, with its description as JSON in the header. docs/runs.md has the format."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import safe_open

from evopuffer.checkpoint.formats import DAMAGE, check_version
from evopuffer.checkpoint.members import Arrays, decode_shape, encode_shape, shaped, tensor_bytes
from evopuffer.checkpoint.stored_spaces import decode_codecs, encode_codecs
from evopuffer.config.curriculum import Stage
from evopuffer.config.schema import Config, EnvConfig
from evopuffer.errors import ConfigError, EvopufferError
from evopuffer.policy.member import SOLE_GROUP, Learner, Member
from evopuffer.policy.network import at_rest
from evopuffer.policy.normalizer import Moments
from evopuffer.spaces.codecs import Codecs

if TYPE_CHECKING:
    from evopuffer.policy.encoder import Encoder

FORMAT_VERSION = 3
_HEADER_KEY = "evopuffer.policy"
# What `make_env` needs. The rest of the section is about training.
_ENV_KEYS = {"id", "kwargs", "backend", "wrappers", "action_bounds", "action_mask", "image_layout", "evaluation"}


class StoredPolicy(NamedTuple):
    learner: Learner
    codecs: Codecs
    env: EnvConfig
    encoder_kwargs: Mapping[str, Any]
    stage_number: int | None
    stage: Stage | None
    """The curriculum's, when it was saved."""

    def encoder_from(self, build: Callable[..., Any] | None) -> "Encoder | None":
        trunk = self.learner.network.spec.trunk
        if not (trunk and trunk.encoder):
            return None
        if build is None:
            raise ConfigError(
                f"this policy has the encoder '{trunk.encoder.name}', and loading a policy imports nothing; "
                "pass the class, as in load_policy(run_dir, encoder=MyEncoder)"
            )
        # Imported only now: it brings in torch.
        from evopuffer.policy.encoder import Encoder

        encoder = Encoder(build, trunk.encoder.name, self.encoder_kwargs, self.codecs.observations)
        if encoder.spec != trunk.encoder:
            raise ConfigError(f"the encoder given has other parameters or outputs than '{trunk.encoder.name}' had")
        return encoder


def policy_bytes(member: Member, codecs: Codecs, config: Config, stage: int) -> bytes:
    tensors: Arrays = {}
    groups = {}
    for group, learner in member.learners.items():
        description, own = encode_codecs(codecs)
        own |= learner.network.weights
        if (moments := learner.observation_moments) is not None:
            own |= {"observations.mean": moments.mean, "observations.variance": moments.variance}
        description |= {**encode_shape(learner.network.spec), "encoder_kwargs": config.network.encoder_kwargs}
        groups[group] = {"observation_count": moments and moments.count, **description}
        tensors |= {f"{group}/{name}": tensor for name, tensor in own.items()}
    env = config.env.model_dump(mode="json", include=_ENV_KEYS)
    header = {"format_version": FORMAT_VERSION, "env": env, "groups": groups}
    if course := config.curriculum.course():
        header |= {"stage_number": stage, "stage": course[stage].model_dump(mode="json")}
    return tensor_bytes(tensors, {_HEADER_KEY: json.dumps(header)})


def read_policy(path: Path) -> StoredPolicy:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            check_version(path, "policy", header["format_version"], FORMAT_VERSION)
            prefix, names = f"{SOLE_GROUP}/", file.keys()
            tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
        group = header["groups"][SOLE_GROUP]
        codecs = decode_codecs(group, tensors)
        env = EnvConfig.model_validate({"image_layout": codecs.observations.layout} | header["env"])
        stage = (
            (int(header["stage_number"]), Stage.model_validate(header["stage"])) if "stage" in header else (None, None)
        )
        return StoredPolicy(_learner(group, tensors, codecs), codecs, env, group.get("encoder_kwargs", {}), *stage)
    except DAMAGE as error:
        raise EvopufferError(f"{path} is damaged or is not a policy ({type(error).__name__}: {error})") from error


def _learner(group: Mapping[str, Any], tensors: Arrays, codecs: Codecs) -> Learner:
    spec = decode_shape(group, codecs.observations.size, codecs.head)
    weights = {name: shaped(tensors, name, shape) for name, shape in spec.shapes().items()}
    moments = None
    if group["observation_count"] is not None:
        shape = (codecs.observations.box_size,)
        mean, variance = (shaped(tensors, f"observations.{name}", shape) for name in ("mean", "variance"))
        moments = Moments(mean, variance, group["observation_count"])
    return Learner(at_rest(spec, weights), moments, None)
