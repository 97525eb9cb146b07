"""Recombination: an island's members average their actors.

The members began the generation on one actor, and learned from the same steps under different genes. Their average is
therefore an update that no single setting's errors dominate. Critics are not averaged, since each has its own discount.

Members that are left apart reject many of each other's steps, and learn more slowly than one agent.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.networks.member import Member, Network
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import is_critics_own

# An actor is an outlier if it is this many times as far from the median actor as is usual among the members.
_OUTLIER_DISTANCE = 5.0
# The usual distance counts as at least this fraction of the way that the actors have moved in the generation.
_LEAST_SPREAD = 0.5


def outliers(members: Sequence[Member], at_start: Mapping[int, Member]) -> list[int]:
    """Return those of an island's members whose actors have moved far from the others' in this generation.

    A far too high learning rate ruins an actor long before sparse rewards show it, and would ruin the average too.
    """
    actors = np.array([_flat_actor(member) for member in members])
    distances = np.linalg.norm(actors - np.median(actors, axis=0), axis=1)
    moves = np.linalg.norm(actors - [_flat_actor(at_start[member.number]) for member in members], axis=1)
    # Members with like genes stay close together, and one with twice their learning rate must not count as far.
    usual = max(np.median(distances), _LEAST_SPREAD * np.median(moves)) or math.inf
    return [member.number for member, far in zip(members, distances > _OUTLIER_DISTANCE * usual, strict=True) if far]


def recombined(members: Sequence[Member], left_out: Collection[int] = ()) -> dict[int, Member]:
    """Return the members, each with the mean of their actors and its Adam moments. Some add nothing to the mean."""
    result = {member.number: member for member in members}
    for group in members[0].models:
        sources = [member.models[group] for member in members if member.number not in left_out]
        mean = _mean_actor([model.network for model in sources])
        moments = _mean_moments([model.observation_moments for model in sources if model.observation_moments])
        for number, member in result.items():
            model = member.models[group]
            sets = {key: {**tensors, **mean[key]} for key, tensors in model.network.tensor_sets.items()}
            network = Network.from_tensor_sets(model.network.spec, sets)
            averaged = {group: replace(model, network=network, observation_moments=moments)}
            result[number] = replace(member, models={**member.models, **averaged})
    return result


def _mean_moments(moments: Sequence[Moments]) -> Moments | None:
    """The members' observation normalizers differ only if their processes share no steps."""
    if not moments:
        return None
    mean, variance = _mean([own.mean for own in moments]), _mean([own.variance for own in moments])
    return replace(moments[0], mean=mean, variance=variance)


def _mean_actor(networks: Sequence[Network]) -> dict[str, dict[str, NDArray[Any]]]:
    names = [name for name in networks[0].weights if not is_critics_own(name)]
    return {
        key: {name: _mean([network.tensor_sets[key][name] for network in networks]) for name in names}
        for key in networks[0].tensor_sets
    }


def _mean(tensors: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Adding differences leaves identical tensors exactly as they are."""
    first = tensors[0].astype(np.float64)
    return (first + np.mean([tensor - first for tensor in tensors], axis=0)).astype(tensors[0].dtype)


def _flat_actor(member: Member) -> NDArray[np.float32]:
    networks = [model.network for model in member.models.values()]
    return np.concatenate(
        [
            network.weights[name].ravel()
            for network in networks
            for name in network.spec.shapes()
            if not is_critics_own(name)
        ]
    )
