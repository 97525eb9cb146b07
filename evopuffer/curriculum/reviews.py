"""Chooses how often training episodes are played on each earlier stage of the curriculum."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from evopuffer.config.curriculum import CurriculumConfig
from evopuffer.curriculum.gate import GateState
from evopuffer.curriculum.scores import successes

_MOST_REVIEWS = 0.5
# The current stage counts as if half of its episodes succeeded, which is where there is most to learn.
_CURRENT_WEIGHT = 0.25
# A stage's rate of success is about the mean of this many of its latest episodes.
_REMEMBERED_EPISODES = 32


def updated_success_rates(rates: Mapping[int, float], scores: Mapping[int, Sequence[float]]) -> dict[int, float]:
    """Add a generation's scores to the rates. Both are by stage."""
    updated = dict(rates)
    for stage, own in scores.items():
        if own:
            weight = min(len(own) / _REMEMBERED_EPISODES, 1) if stage in rates else 1
            updated[stage] = (1 - weight) * rates.get(stage, 0) + weight * fmean(successes(own))
    return updated


def review_odds(config: CurriculumConfig, stage: int, gate: GateState, rates: Mapping[int, float]) -> list[float]:
    """Return the probability that an episode is on each stage before `stage`.

    A stage without a threshold is sampled by the variance of its success, p * (1 - p), as in Rutherford et al. (2024).
    """
    if config.review_share != "auto":
        return [config.review_share / stage for _ in range(stage)]
    if stage and gate.is_stuck:
        # The new stage pays nothing yet, so only the one before keeps what has been learned.
        return [0.0] * (stage - 1) + [_MOST_REVIEWS]
    weights = [
        rates.get(number, 1) * (1 - rates.get(number, 1)) if earlier.is_automatic and gate.has_successes else 0.0
        for number, earlier in enumerate(config.resolved_stages()[:stage])
    ]
    total = max(sum(weights) + _CURRENT_WEIGHT, sum(weights) / _MOST_REVIEWS)
    return [weight / total for weight in weights]
