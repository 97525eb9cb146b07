"""Recombination: an island's members average their actors, weighted by how well each has just played.

The members began the generation on one actor, and learned from the same steps under different genes. Their average is
therefore an update that no single setting's errors dominate. Critics are not averaged, since each has its own discount.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from evopuffer.networks.member import Member, Network
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import is_critics_own
from evopuffer.pbt.fitness import Fitness

MAX_Z_SCORE = 4.0
"""A few episodes give a poor estimate of the noise, so no generation counts for more than this."""

# A member's weight is proportional to exp(this x its z-score). Higher values favour short-sighted genes.
_SELECTION_PRESSURE = 0.75
# An actor is an outlier if it is this many times as far from the median actor as is usual among the members.
_OUTLIER_DISTANCE = 5.0
# The usual distance counts as at least this fraction of the way that the actors have moved in the generation.
_LEAST_SPREAD = 0.5


def z_scores(fitness: Mapping[int, Fitness]) -> dict[int, float]:
    """Return each member's distance from the members' mean, in standard errors. Without any, all are 0."""
    return _clipped(fitness, _t_values(fitness))


def normal_scores(fitness: Mapping[int, Fitness]) -> dict[int, float]:
    """Return z-scores as they would be if the standard error were known, and not estimated from a few episodes.

    Among equal members they are normal, and the difference of two has a variance of 2.
    """
    # SciPy is imported late because that takes a fifth of a second, which the first update should not wait for.
    from scipy.special import ndtri, stdtr

    scores = _t_values(fitness)
    measured = [member for member in fitness.values() if math.isfinite(member.standard_error)]
    freedom = sum(member.episodes - 1 for member in measured)
    if scores.any() and freedom > 0 and any(member.standard_error for member in measured):
        # A member's distance from a mean that it is part of varies by only this fraction of its standard error.
        spread = math.sqrt(1 - 1 / len(fitness))
        scores = -np.sign(scores) * spread * ndtri(stdtr(freedom, -np.abs(scores) / spread))
    return _clipped(fitness, scores)


def averaging_weights(scores: Mapping[int, float], left_out: Sequence[int]) -> dict[int, float]:
    weights = {n: 0.0 if n in left_out else math.exp(_SELECTION_PRESSURE * z) for n, z in scores.items()}
    return {number: weight / sum(weights.values()) for number, weight in weights.items()}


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


def recombined(members: Mapping[int, Member], weights: Mapping[int, float]) -> dict[int, Member]:
    """Return the members that `weights` lists, each with the weighted mean of their actors and its Adam moments."""
    result = {number: members[number] for number in weights}
    for group in next(iter(result.values())).models:
        models = {number: member.models[group] for number, member in result.items()}
        mean = _mean_actor([(models[number].network, weight) for number, weight in weights.items() if weight])
        moments = _mean_moments([(found, weights[n]) for n in weights if (found := models[n].observation_moments)])
        for number, model in models.items():
            sets = {key: {**tensors, **mean[key]} for key, tensors in model.network.tensor_sets.items()}
            network = Network.from_tensor_sets(model.network.spec, sets)
            averaged = {group: replace(model, network=network, observation_moments=moments)}
            result[number] = replace(result[number], models={**result[number].models, **averaged})
    return result


def _t_values(fitness: Mapping[int, Fitness]) -> NDArray[np.float64]:
    errors = [member.standard_error for member in fitness.values() if math.isfinite(member.standard_error)]
    gaps = np.array([member.mean for member in fitness.values()], np.float64)
    if not errors or not np.ptp(gaps):
        return np.zeros(len(gaps))
    gaps -= gaps.mean()
    # The members play much alike, so they share one estimate of the noise.
    return gaps / (math.sqrt(np.mean(np.square(errors))) or np.abs(gaps).max() / MAX_Z_SCORE)


def _clipped(numbers: Iterable[int], scores: NDArray[np.float64]) -> dict[int, float]:
    return dict(zip(numbers, np.clip(scores, -MAX_Z_SCORE, MAX_Z_SCORE).tolist(), strict=True))


def _mean_moments(weighted: Sequence[tuple[Moments, float]]) -> Moments | None:
    """The members' observation normalizers differ only if their processes share no steps."""
    if not (weighted := [(moments, weight) for moments, weight in weighted if weight]):
        return None
    first = weighted[0][0]
    mean = first.mean + sum(weight * (moments.mean - first.mean) for moments, weight in weighted)
    variance = first.variance + sum(weight * (moments.variance - first.variance) for moments, weight in weighted)
    return replace(first, mean=mean, variance=np.maximum(variance, 0))


def _mean_actor(weighted: Sequence[tuple[Network, float]]) -> dict[str, dict[str, NDArray[np.generic]]]:
    first = weighted[0][0]

    def mean(key: str, name: str) -> NDArray[np.generic]:
        base = first.tensor_sets[key][name]
        # Adding differences leaves identical tensors exactly as they are.
        shift = sum(weight * (network.tensor_sets[key][name] - base).astype(np.float64) for network, weight in weighted)
        # Adam's second moments must not round to below 0.
        return np.maximum(base + shift, 0 if key == "second_moments" else -np.inf).astype(base.dtype)

    names = [name for name in first.weights if not is_critics_own(name)]
    return {key: {name: mean(key, name) for name in names} for key in first.tensor_sets}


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
