"""Trains an actor by the gradient of a Q-critic on replay, on any device.

The Q-critic predicts a histogram of the return, and is fitted by cross-entropy to a narrow Gaussian around a target
(HL-Gauss; Imani et al.). The target is a few rewards, and then a slow copy's value of the actor's action.
The actor's mean climbs the Q-critic's value of its noisy, clipped action, and the noise follows a schedule, as in
DrQ-v2 (Yarats et al., 2021). The network's own critic only imitates the values, so that a saved policy can give them.

Actions are in units in which their bounds are -1 and 1.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from evopuffer.activations import ACTIVATIONS
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.learners.torch.ppo import StackedAdam
from evopuffer.networks.member import Model, Network
from evopuffer.networks.q_critic import BINS, QCritic, new_q_critic
from evopuffer.networks.spec import LOG_STD, Floats, Part
from evopuffer.ppo.normalizers import normalize_rows
from evopuffer.ppo.replay import QOptions, Replay, Transitions

_MINIBATCH_SIZE = 256
# The targets of this many minibatches are computed together, and the slow copy moves once after them.
_ROUND = 16
_TARGET_RATE = 1 - 0.98**_ROUND
_REWARDS_IN_TARGET = 3
_UPDATES_PER_ACTOR_STEP = 2
# A trained actor would be undone by a Q-critic that has not been fitted yet.
_WARM_UP_UPDATES = 256
_Q_RATE, _ACTOR_RATE, _VALUE_RATE = 5e-3, 2e-3, 3e-3
_WEIGHT_DECAY = 0.1
# The rates fall from the middle of the schedule on, to this fraction.
_LAST_RATE = 0.1
_FIRST_NOISE, _LAST_NOISE = 1.0, 0.3
# Actions are valued with this fraction of the noise that explores, so that the actor learns to play without it.
_SMOOTHING = 0.35
# The Gaussian around a target has this deviation, in bins. The bins reach far enough to hold one at the largest return.
_TARGET_DEVIATION, _LARGEST_BIN = 0.75, 1.1
_PULL_TO_CENTRE = 0.01
# A dead unit's Adam moments decay into denormal numbers, which many processors handle a hundred times slower.
_NEGLIGIBLE = 1e-30


def q_logits(tensors: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """`tensors` are each layer's weight and bias."""
    for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
        inputs = functional.layer_norm(functional.linear(inputs, weight, bias), bias.shape).relu_()
    return functional.linear(inputs, *tensors[-2:])


def target_histograms(targets: Tensor, bins: Tensor) -> Tensor:
    distances = (bins - targets.clamp(bins[0], bins[-1])[:, None]) / (_TARGET_DEVIATION * (bins[1] - bins[0]))
    # The floor keeps the far bins from being denormal.
    return (-0.5 * distances.square()).clamp_(min=-30).softmax(1)


def actor_gradients(means: Tensor, value_gradients: Tensor) -> Tensor:
    """Return the gradient of the actor's loss for each mean, given that of the value for its clipped action.

    The value's gradient is standardized, since its size follows the rewards. Beyond a bound it may only bring a mean
    back, and so does a penalty on the square of the distance.
    """
    climb = value_gradients / (value_gradients.square().mean().sqrt() + 1e-12)
    beyond = means - means.clamp(-1, 1)
    return (2 * beyond + 2 * _PULL_TO_CENTRE * means - climb * (beyond * climb <= 0)) / len(means)


def trained(
    model: Model, replay: Replay, options: QOptions, link: DeviceLink, is_out_of_time: Callable[[], bool]
) -> tuple[Model, list[float]]:
    """Return the model after the updates that are due, and the Q-critic's loss in each."""
    update = _Update(model, options, replay.largest_return(options.gamma, options.rules) or 1.0, link)
    losses: list[Tensor] = []
    while update.count + _ROUND <= options.updates and not is_out_of_time():
        numbers = options.rng.integers(replay.start, replay.end, _ROUND * _MINIBATCH_SIZE)
        losses += update.round(replay.transitions(numbers, _REWARDS_IN_TARGET, options.gamma, options.rules))
    return update.model(), link.to_host(torch.stack(losses)).tolist() if losses else []


class _Trainable:
    """Named tensors in one flat array on the device, with Adam's state."""

    def __init__(self, sets: Mapping[str, Mapping[str, Any]], steps: NDArray[np.int64], link: DeviceLink) -> None:
        self._link, self._shapes = link, {name: array.shape for name, array in sets["weights"].items()}
        arrays = {key: _flat(own) for key, own in sets.items()}
        arrays |= StackedAdam.corrections(np.broadcast_to(steps, arrays["weights"].shape))
        self.flat = dict(zip(arrays, link.to_device(*arrays.values()), strict=True))
        self.leaves = [view.detach().requires_grad_() for view in self.views("weights")]
        self._optimizer, self._stepping = StackedAdam(self.flat), self.flat["weights"].new_ones(())
        self.steps = 0

    def views(self, key: str) -> list[Tensor]:
        parts = self.flat[key].split([int(np.prod(shape)) for shape in self._shapes.values()])
        return [part.view(shape) for part, shape in zip(parts, self._shapes.values(), strict=True)]

    def step(self, outputs: Tensor, gradients: Tensor | None, rate: float) -> None:
        gradient = torch.cat([part.ravel() for part in torch.autograd.grad(outputs, self.leaves, gradients)])
        self._optimizer.step(gradient, rate * self._stepping, self._stepping)
        self.steps += 1
        if self.steps % _ROUND == 0:
            for key in ("first_moments", "second_moments"):
                self.flat[key].copy_(functional.hardshrink(self.flat[key], _NEGLIGIBLE))

    def arrays(self, key: str) -> dict[str, Floats]:
        return dict(zip(self._shapes, map(self._link.to_host, self.views(key)), strict=True))


class _Update:
    def __init__(self, model: Model, options: QOptions, unit: float, link: DeviceLink) -> None:
        """`unit` is the return that a value of 1 stands for."""
        self._model, self._options, self._unit, self._link = model, options, unit, link
        network = model.network
        self._critic = model.q_critic or new_q_critic(network.spec, options.rng)
        self._q = _Trainable(self._critic.tensor_sets, np.array([self._critic.updates]), link)
        self._actor, self._value = (_part_of(network, part, link) for part in ("actor", "critic"))
        self._activation = getattr(functional, ACTIVATIONS[network.spec.activation].torch_name)
        low, high = network.spec.head.limits
        self._centres, self._half_ranges = link.to_device((high + low) / 2, (high - low) / 2)
        self._bins = torch.linspace(-_LARGEST_BIN, _LARGEST_BIN, BINS, device=link.device)
        self._noise = _FIRST_NOISE + (_LAST_NOISE - _FIRST_NOISE) * options.progress
        self._rate_factor = min(max(2 * (1 - options.progress), _LAST_RATE), 1)

    @property
    def count(self) -> int:
        return self._critic.updates + self._q.steps

    def round(self, transitions: Transitions) -> list[Tensor]:
        features, next_features = map(self._normalized, (transitions.observations, transitions.next_observations))
        deviation = _SMOOTHING * self._noise
        draws = deviation * self._options.rng.standard_normal((2, *transitions.actions.shape), np.float32)
        outcomes = (transitions.rewards / self._unit).astype(np.float32), transitions.discounts.astype(np.float32)
        arrays = features, next_features, transitions.actions, *draws, *outcomes
        features, next_features, actions, noise, next_noise, rewards, discounts = self._link.to_device(*arrays)

        target, size = self._q.views("target"), _MINIBATCH_SIZE
        next_values = torch.cat(
            [
                self._values(target, rows, (self._means(rows) + own_noise).clamp_(-1, 1))
                for rows, own_noise in zip(next_features.split(2 * size), next_noise.split(2 * size), strict=True)
            ]
        )
        histograms = target_histograms(rewards + discounts * next_values, self._bins)
        inputs = torch.cat([features, ((actions - self._centres) / self._half_ranges).clamp_(-1, 1)], 1)
        losses = []
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            losses.append(self._fit_q(inputs[rows], histograms[rows]))
            if self.count % _UPDATES_PER_ACTOR_STEP == 0 and self.count > _WARM_UP_UPDATES:
                self._improve_actor(features[rows], noise[rows])
        self._fit_value(next_features[:size], next_values[:size])
        self._q.flat["target"].lerp_(self._q.flat["weights"], _TARGET_RATE)
        return losses

    def model(self) -> Model:
        old, parts = self._model, (self._actor, self._value)
        sets = {key: dict(tensors) for key, tensors in old.network.tensor_sets.items()}
        for part in parts:
            for key in sets.keys() - {"steps"}:
                sets[key] |= part.arrays(key)
            sets["steps"] |= {name: sets["steps"][name] + part.steps for name in part.arrays("weights")}
        sets["weights"][LOG_STD] = np.log(self._noise * self._link.to_host(self._half_ranges))
        offset = self._options.rules.rewards.value_offset(self._options.gamma)
        return Model(
            Network.from_tensor_sets(old.network.spec, sets),
            old.observation_moments,
            old.return_moments and replace(old.return_moments, reward_scale=self._unit, value_offset=offset),
            QCritic({key: self._q.arrays(key) for key in self._critic.tensor_sets}, self.count),
        )

    def _fit_q(self, inputs: Tensor, histograms: Tensor) -> Tensor:
        with torch.enable_grad():
            loss = functional.cross_entropy(q_logits(self._q.leaves, inputs), histograms)
        rate = _Q_RATE * self._rate_factor
        self._q.step(loss, None, rate)
        self._q.flat["weights"].mul_(1 - rate * _WEIGHT_DECAY)
        return loss.detach()

    def _improve_actor(self, features: Tensor, noise: Tensor) -> None:
        with torch.enable_grad():
            means = self._means(features)
            actions = (means.detach() + noise).clamp_(-1, 1).requires_grad_()
            total = self._values([leaf.detach() for leaf in self._q.leaves], features, actions).sum()
        gradients = actor_gradients(means, *torch.autograd.grad(total, actions))
        self._actor.step(means, gradients, _ACTOR_RATE * self._rate_factor)

    def _fit_value(self, features: Tensor, values: Tensor) -> None:
        # Without a normalizer of the returns, a policy's values are in the env's own units.
        targets = values if self._model.return_moments else values * self._unit
        with torch.enable_grad():
            loss = functional.mse_loss(self._mlp(self._value.leaves, features)[:, 0], targets)
        self._value.step(loss, None, _VALUE_RATE * self._rate_factor)

    def _values(self, tensors: Sequence[Tensor], features: Tensor, actions: Tensor) -> Tensor:
        return q_logits(tensors, torch.cat([features, actions], 1)).softmax(1) @ self._bins

    def _means(self, features: Tensor) -> Tensor:
        outputs = self._mlp(self._actor.leaves, features[:, self._model.network.spec.critic_only_inputs :])
        return (outputs - self._centres) / self._half_ranges

    def _mlp(self, tensors: Sequence[Tensor], inputs: Tensor) -> Tensor:
        for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
            inputs = self._activation(functional.linear(inputs, weight, bias))
        return functional.linear(inputs, *tensors[-2:])

    def _normalized(self, observations: Floats) -> Any:
        scaling = (array[None] for array in self._model.scaler)
        return normalize_rows(np.arange(len(observations))[None], observations, *scaling)[0]


def _part_of(network: Network, part: Part, link: DeviceLink) -> _Trainable:
    names = [name for name in network.spec.shapes() if name.startswith(f"{part}.")]
    sets = {key: {name: tensors[name] for name in names} for key, tensors in network.tensor_sets.items()}
    steps = _flat(sets.pop("steps"))
    return _Trainable(sets, steps, link)


def _flat(arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([array.ravel() for array in arrays.values()])
