"""Renews a member's exploration for a new stage of a curriculum. Its most likely actions stay as they are."""

import math
from dataclasses import replace

import numpy as np

from evopuffer.config.sections import NetworkConfig
from evopuffer.networks.member import Member, Network, initial_log_std
from evopuffer.networks.spec import LOG_STD, bias_name, weight_name

# Logits are halved while the entropy is below this fraction of that of uniform choices.
_LEAST_ENTROPY, _LOGIT_FACTOR = 0.15, 0.5
# The noise of continuous actions is raised to this fraction of a new network's.
_LEAST_NOISE = 0.25


def with_renewed_exploration(member: Member, entropy: float, config: NetworkConfig) -> Member:
    """`entropy` is the mean over the fittest member's latest steps."""
    for group, model in member.models.items():
        member = member.with_network(group, _renewed(model.network, entropy, config))
    return member


def _renewed(network: Network, entropy: float, config: NetworkConfig) -> Network:
    spec, weights = network.spec, dict(network.weights)
    if spec.head.dimensions:
        least = np.float32(initial_log_std(spec, config) + math.log(_LEAST_NOISE))
        weights[LOG_STD] = np.maximum(weights[LOG_STD], least)
    elif spec.has_actor_mlp and entropy < _LEAST_ENTROPY * sum(map(math.log, spec.head.choices)):
        for name in (weight_name("actor", len(spec.actor)), bias_name("actor", len(spec.actor))):
            weights[name] = weights[name] * np.float32(_LOGIT_FACTOR)
    return replace(network, weights=weights)
