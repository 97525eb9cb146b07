"""The shape of what comes before an actor's and a critic's MLPs, where there is anything.

    images -> convolutions -> latent layer --+
    the rest of the observation -------------+-> LSTM -> MLP

A user's encoder takes the place of all before the LSTM. A trunk that is shared, but has none of these, is a latent
layer alone. Convolutions and the latent layer use ReLU.
"""

from dataclasses import dataclass
from typing import NamedTuple

from evopuffer.spaces.images import Image

Shape = tuple[int, ...]

LSTM_GATES = 4
"""Input, forget, cell and output, as in PyTorch."""


class Conv(NamedTuple):
    channels: int
    kernel: int
    stride: int = 1
    padding: int = 0

    def side_after(self, side: int) -> int:
        return (side + 2 * self.padding - self.kernel) // self.stride + 1


@dataclass(frozen=True)
class EncoderSpec:
    name: str
    outputs: int
    shapes: tuple[tuple[str, Shape], ...]
    """Of its trainable parameters."""


@dataclass(frozen=True)
class TrunkSpec:
    shared: bool
    images: tuple[Image, ...] = ()
    convs: tuple[tuple[Conv, ...], ...] = ()
    """For each image, unless there is an encoder."""
    latent: int = 0
    lstm: int = 0
    encoder: EncoderSpec | None = None

    @property
    def owners(self) -> tuple[str, ...]:
        """The prefix of each copy's tensors. The first feeds the actor and the last the critic."""
        return ("trunk",) if self.shared else ("actor_trunk", "critic_trunk")

    @property
    def memory_shape(self) -> Shape:
        """Each copy's hidden and cell state."""
        return len(self.owners), 2, self.lstm

    def maps(self, image: int) -> list[tuple[int, int, int]]:
        """The shape of an image, and of what each convolution makes of it."""
        maps = [self.images[image].shape]
        for conv in self.convs[image]:
            maps.append((conv.channels, conv.side_after(maps[-1][1]), conv.side_after(maps[-1][2])))
        return maps

    def encoded(self, inputs: int) -> int:
        """The width before the LSTM. Beside images, the vector comes first, so that latent units go at the end."""
        if self.encoder:
            return self.encoder.outputs
        return inputs + self.latent if self.convs else self.latent or inputs

    def outputs(self, inputs: int) -> int:
        return self.lstm or self.encoded(inputs)

    def shapes(self, inputs: int) -> dict[str, Shape]:
        own: dict[str, Shape] = {
            f"encoder.{name}": shape for name, shape in (self.encoder.shapes if self.encoder else ())
        }
        for image, convs in enumerate(self.convs):
            maps = self.maps(image)
            for layer, conv in enumerate(convs):
                own[f"conv.{image}.{layer}.weight"] = (conv.channels, maps[layer][0], conv.kernel, conv.kernel)
                own[f"conv.{image}.{layer}.bias"] = (conv.channels,)
            own[f"latent.{image}.weight"] = (self.latent, *maps[-1])
        if self.latent:
            own |= {} if self.convs else {"latent.weight": (self.latent, inputs)}
            own["latent.bias"] = (self.latent,)
        if self.lstm:
            own["lstm.input.weight"] = (LSTM_GATES, self.lstm, self.encoded(inputs))
            own["lstm.hidden.weight"] = (LSTM_GATES, self.lstm, self.lstm)
            own["lstm.bias"] = (LSTM_GATES, self.lstm)
        return {f"{owner}.{name}": shape for owner in self.owners for name, shape in own.items()}

    def describe(self) -> dict[str, object]:
        """Under the config's names. Of several images, the first one's convolutions."""
        parts: dict[str, object] = {"shared": self.shared}
        parts |= {"encoder": self.encoder.name} if self.encoder else {}
        parts |= {"convolutions": [list(conv) for conv in self.convs[0]]} if self.convs else {}
        parts |= {"latent": self.latent} if self.latent else {}
        return parts | ({"recurrent": "lstm", "lstm_size": self.lstm} if self.lstm else {})
