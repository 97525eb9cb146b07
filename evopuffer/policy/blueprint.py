"""The network that a config gives an env's spaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evopuffer.config.network import NetworkConfig
from evopuffer.errors import ConfigError
from evopuffer.policy.network import NetworkSpec
from evopuffer.policy.trunk import Conv, TrunkSpec
from evopuffer.sources.importing import Reference
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.images import ImageField
from evopuffer.spaces.roster import Roster

if TYPE_CHECKING:
    from evopuffer.policy.encoder import Encoder

# By the shortest side that they are for. The first is that of Mnih et al. (2015).
_CONVOLUTIONS = {
    48: (Conv(32, 8, 4), Conv(64, 4, 2), Conv(64, 3, 1)),
    20: (Conv(16, 4, 2), Conv(32, 3, 2), Conv(32, 3, 1)),
    8: (Conv(16, 3, 1), Conv(32, 3, 2)),
    1: (Conv(16, 3, 1, 1), Conv(32, 3, 1, 1)),
}


@dataclass(frozen=True)
class Blueprint:
    spec: NetworkSpec
    encoder: "Encoder | None" = None
    """The code behind `spec.trunk.encoder`, which is never stored."""


Blueprints = Mapping[str, Blueprint]
"""By agent group."""


def blueprints_for(config: NetworkConfig, roster: Roster) -> Blueprints:
    return {group: _blueprint(config, codecs) for group, codecs in roster.codecs.items()}


def _blueprint(config: NetworkConfig, codecs: Codecs) -> Blueprint:
    observations, encoder = codecs.observations, None
    if config.encoder:
        # Imported only now: it brings in torch.
        from evopuffer.policy.encoder import Encoder

        encoder = Encoder(Reference(config.encoder).load(), config.encoder, config.encoder_kwargs, observations)
    if config.convolutions and (encoder or not observations.images):
        reason = (
            "network.encoder takes their place" if encoder else "the observation has no image; see env.image_layout"
        )
        raise ConfigError(f"network.convolutions is set, but {reason}")

    convs = () if encoder else tuple(_convolutions(config.convolutions, field) for field in observations.image_fields)
    lstm = config.lstm_size if config.recurrent == "lstm" else 0
    shared = bool(observations.images) if config.shared == "auto" else config.shared
    latent = config.latent if convs or (shared and not lstm and not encoder) else 0
    trunk = TrunkSpec(shared, observations.images, convs, latent, lstm, encoder.spec if encoder else None)
    has_trunk = bool(latent or lstm or encoder)
    actor, critic = tuple(config.hidden), tuple(config.hidden if config.critic_hidden is None else config.critic_hidden)
    if not has_trunk and not (actor and critic):
        raise ConfigError("network.hidden needs a layer, unless a CNN, an LSTM or an encoder comes before it")
    spec = NetworkSpec(
        observations.size,
        codecs.head,
        actor,
        critic,
        config.activation,
        trunk if has_trunk else None,
        codecs.state_size,
    )
    return Blueprint(spec, encoder)


def _convolutions(given: Sequence[Sequence[int]] | None, field: ImageField) -> tuple[Conv, ...]:
    side = min(field.image.height, field.image.width)
    if given is None:
        return next(convs for least, convs in _CONVOLUTIONS.items() if side >= least)
    convs = tuple(Conv(*each) for each in given)
    for number, conv in enumerate(convs, 1):
        if conv.side_after(side) < 1:
            raise ConfigError(
                f"{field.name}, {field.image.height} by {field.image.width}, is too small for network.convolutions: "
                f"layer {number} has a kernel of {conv.kernel} for a side of {side}"
            )
        side = conv.side_after(side)
    return convs
