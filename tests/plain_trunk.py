"""An agent with a CNN and an LSTM in ordinary PyTorch modules, run one step at a time."""

import numpy as np
import torch
from torch import nn

from plain_ppo import PlainAgent


class PlainTrunk(nn.Module):
    def __init__(self, network, prefix):
        super().__init__()
        self.spec = network.spec.trunk
        self.named = {}

        def with_weights(module, **names):
            for kind, name in names.items():
                stored = network.weights[f"{prefix}.{name}"]
                setattr(module, kind, nn.Parameter(torch.tensor(stored).reshape(getattr(module, kind).shape)))
                self.named[f"{prefix}.{name}"] = getattr(module, kind), stored.shape
            return module

        self.towers = nn.ModuleList()
        for number, (image, convs) in enumerate(zip(self.spec.images, self.spec.convs, strict=True)):
            layers, channels = [], image.channels
            for layer, conv in enumerate(convs):
                name = f"conv.{number}.{layer}"
                layers += [
                    with_weights(nn.Conv2d(channels, *conv), weight=f"{name}.weight", bias=f"{name}.bias"),
                    nn.ReLU(),
                ]
                channels = conv.channels
            linear = nn.Linear(
                nn.Sequential(*layers)(torch.zeros(1, *image.shape)).numel(), self.spec.latent, bias=number == 0
            )
            names = {"weight": f"latent.{number}.weight"} | ({"bias": "latent.bias"} if number == 0 else {})
            self.towers.append(nn.Sequential(*layers, nn.Flatten(), with_weights(linear, **names)))
        width = network.spec.inputs + self.spec.latent
        if self.spec.latent and not self.towers:
            self.dense = with_weights(
                nn.Linear(network.spec.inputs, self.spec.latent), weight="latent.weight", bias="latent.bias"
            )
            width = self.spec.latent
        if self.spec.lstm:
            names = {"weight_ih": "lstm.input.weight", "weight_hh": "lstm.hidden.weight", "bias_ih": "lstm.bias"}
            self.cell = with_weights(nn.LSTMCell(width, self.spec.lstm), **names)
            self.cell.bias_hh.requires_grad_(False).zero_()

    def encode(self, features, images):
        if self.towers:
            return torch.cat(
                [features, sum(tower(image) for tower, image in zip(self.towers, images, strict=True)).relu()], 1
            )
        return self.dense(features).relu() if self.spec.latent else features


class DeepAgent(PlainAgent):
    def __init__(self, network):
        super().__init__(network)
        self.spec = network.spec.trunk
        self.trunks = nn.ModuleList(PlainTrunk(network, prefix) for prefix in self.spec.prefixes)
        self.new_optimizer()

    def critic_parameters(self):
        of_trunk = [] if self.spec.shared else [own for own in self.trunks[1].parameters() if own.requires_grad]
        return [*self.critic.parameters(), *of_trunk]

    def images(self, pixels):
        found, start = [], 0
        for image in self.spec.images:
            values = np.frombuffer(pixels[:, start : start + image.nbytes].tobytes(), image.dtype)
            found.append(torch.tensor(values.reshape(-1, *image.shape) * image.scale, dtype=torch.float32))
            start += image.nbytes
        return found

    def run(self, features, pixels, recurrent_state, uses_stored):
        """Return each trunk's outputs and recurrent states. A sample goes on from the last, or a stored state."""
        outputs, states = [], []
        for copy, trunk in enumerate(self.trunks):
            encoded, steps = trunk.encode(torch.tensor(features), self.images(pixels)), []
            for time in range(len(encoded) if self.spec.lstm else 0):
                stored = tuple(torch.tensor(recurrent_state[time, copy, :, : self.spec.lstm]))
                steps.append(trunk.cell(encoded[time], stored if uses_stored[time] else steps[-1]))
            outputs.append(torch.stack([hidden for hidden, _ in steps]) if steps else encoded)
            states.append([torch.stack(state) for state in steps])
        return (outputs[0], outputs[-1]), states

    def read(self, batch, indices):
        count = len(indices)
        states, uses_stored = np.zeros((count, 2, 2, 0), np.float32), np.ones(count, bool)
        if batch.sequences:
            states = batch.sequences.states[indices]
            uses_stored = batch.sequences.uses_stored[indices] | (np.arange(count) % batch.sequences.length == 0)
        return self.run(batch.samples.features[indices], batch.pixels(indices), states, uses_stored)[0]

    def tensors(self, pick=lambda parameter: parameter):
        named = {name: entry for trunk in self.trunks for name, entry in trunk.named.items()}
        of_trunks = {
            name: pick(parameter).detach().numpy().reshape(shape).copy() for name, (parameter, shape) in named.items()
        }
        return super().tensors(pick) | of_trunks
