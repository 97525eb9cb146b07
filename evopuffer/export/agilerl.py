"""Export an MLP policy as an AgileRL PPO agent that takes the same actions on raw observations.

The agent's encoder normalizes the observations, and its head is our MLP with action scaling folded into the last layer.
"""

import io
from typing import Any

import numpy as np
import torch
from agilerl.algorithms import PPO
from agilerl.networks import StochasticActor, ValueNetwork
from gymnasium import spaces

from evopuffer.activations import ACTIVATIONS
from evopuffer.config.ppo import PPOConfig
from evopuffer.config.values import schedule_ends
from evopuffer.envs.spaces.actions import BoxDecoder
from evopuffer.envs.spaces.agents import Codecs
from evopuffer.envs.spaces.structure import categories_of, children
from evopuffer.errors import ConfigError
from evopuffer.networks.member import Model
from evopuffer.networks.normalizer import Scaler
from evopuffer.networks.spec import LOG_STD, Layer, Part


def agent_bytes(model: Model, codecs: Codecs, ppo: PPOConfig, num_envs: int) -> bytes:
    if problem := _unsupported_feature(model, codecs):
        raise ConfigError(f"an AgileRL PPO agent cannot stand for {problem}; try --format onnx")
    spec = model.network.spec
    obs_space, action_space = codecs.observations.space, codecs.actions.space
    # Building the networks draws from torch's global generator, which belongs to the user.
    with torch.random.fork_rng(devices=[]):
        actor = StochasticActor(
            obs_space, action_space, squash_output=bool(spec.head.squashed), **_network_config(model, "actor")
        )
        critic = ValueNetwork(obs_space, **_network_config(model, "critic"))
        *hidden, last = model.network.layers("actor")
        last, log_std = _in_env_units(last, model, codecs)
        _copy_weights(actor, [*_normalizer_layers(model.scaler), *hidden, last])
        _copy_weights(critic, [*_normalizer_layers(model.scaler), *model.network.layers("critic")])
        if log_std is not None:
            actor.head_net.log_std.data.copy_(torch.as_tensor(log_std))
        agent = PPO(
            obs_space,
            action_space,
            actor_network=actor,
            critic_network=critic,
            share_encoders=False,
            **_settings(ppo, num_envs),
        )
    file = io.BytesIO()
    agent.save_checkpoint(file)
    return file.getvalue()


def _unsupported_feature(model: Model, codecs: Codecs) -> str | None:
    spec = model.network.spec
    obs_space, action_space = codecs.observations.space, codecs.actions.space
    starts = [categories.firsts for categories in map(categories_of, (obs_space, action_space)) if categories]
    part = next(iter(codecs.actions.parts.values()))
    problems = {
        "a CNN, an LSTM, an encoder or a shared trunk": spec.trunk,
        "a frame stack or held actions": spec.history,
        "a critic with inputs of its own": spec.critic_only_inputs,
        "Dict or Tuple spaces": children(obs_space) is not None or children(action_space) is not None,
        "a space of several axes": len(obs_space.shape or ()) > 1 or len(action_space.shape or ()) > 1,
        "a discrete space that does not start at 0": any(start.any() for start in starts),
        "a Box of whole actions": isinstance(part, BoxDecoder) and part.is_whole,
        "tanh on only some actions": 0 < len(spec.head.squashed) < spec.head.dimensions,
    }
    return next(filter(problems.get, problems), None)


def _network_config(model: Model, part: Part) -> dict[str, Any]:
    spec = model.network.spec

    def mlp(hidden: list[int], activation: str) -> dict[str, Any]:
        limits = {"min_mlp_nodes": 1, "max_mlp_nodes": max(500, 2 * max(hidden)), "max_hidden_layers": len(hidden) + 2}
        return {"hidden_size": hidden, "activation": activation, "layer_norm": False, **limits}

    return {
        "latent_dim": spec.inputs,
        "min_latent_dim": 1,
        "max_latent_dim": max(128, 2 * spec.inputs),
        "encoder_config": mlp([2 * spec.inputs * len(model.scaler.terms)], "ReLU") | {"output_activation": "Identity"},
        "head_config": mlp(list(spec.hidden(part)), ACTIVATIONS[spec.activation].class_name),
    }


def _normalizer_layers(scaler: Scaler) -> list[Layer]:
    """Normalize with ReLUs: clip(z, -c, c) = relu(z + c) - relu(z - c) - c, or unclipped, z = relu(z) - relu(-z)."""
    weight, bias, identity = np.diag(scaler.scale), -scaler.shift * scaler.scale, np.eye(len(scaler.scale))
    weights, biases, sums, offset = [], [], [], 0.0
    for limit, term_weight in scaler.terms:
        sign, bend = (1, limit) if np.isfinite(limit) else (-1, 0)
        weights += [weight, sign * weight]
        biases += [bias + bend, sign * bias - bend]
        sums += [term_weight * identity, -term_weight * identity]
        offset -= term_weight * bend
    return [(np.vstack(weights), np.concatenate(biases)), (np.hstack(sums), np.full(len(bias), offset))]


def _in_env_units(last: Layer, model: Model, codecs: Codecs) -> tuple[Layer, Any]:
    """Return the last layer and the log standard deviations, if any, converted to the env's own actions."""
    weight, bias = last
    part = codecs.actions.parts[()]
    if isinstance(codecs.actions.space, spaces.MultiBinary):
        return (weight[1::2] - weight[::2], bias[1::2] - bias[::2]), None
    if not isinstance(part, BoxDecoder):
        return last, None
    log_std = model.network.weights[LOG_STD]
    if part.squashed.any():
        return last, log_std
    scaled = part.scale[:, None] * weight, part.scale * bias + part.centre
    return scaled, log_std + np.log(np.maximum(part.scale, 1e-12))


def _copy_weights(network: Any, layers: list[Layer]) -> None:
    linears = [linear for part in (network.encoder, network.head_net) for linear in _linears(part)]
    for linear, (weight, bias) in zip(linears, layers, strict=True):
        linear.weight.data.copy_(torch.tensor(weight))
        linear.bias.data.copy_(torch.tensor(bias))


def _linears(module: Any) -> list[torch.nn.Linear]:
    # AgileRL's own `modules` lists only those that can mutate.
    return [child for _, child in torch.nn.Module.named_modules(module) if isinstance(child, torch.nn.Linear)]


def _settings(ppo: PPOConfig, num_envs: int) -> dict[str, Any]:
    return {
        "lr": float(schedule_ends(ppo.learning_rate)[0]),
        "clip_coef": schedule_ends(ppo.clip_range)[0],
        "batch_size": ppo.minibatch_size,
        "learn_step": ppo.horizon * num_envs,
        "num_envs": num_envs,
        "gamma": ppo.gamma,
        "gae_lambda": ppo.gae_lambda,
        "ent_coef": ppo.entropy_coef,
        "vf_coef": ppo.value_coef,
        "max_grad_norm": ppo.max_grad_norm or 1e9,
        "target_kl": ppo.target_kl,
        "update_epochs": ppo.epochs,
    }
