"""From trials to verdicts and advice."""

import statistics
from dataclasses import dataclass
from typing import Literal

import numpy as np

from evopuffer.checkup.trial import Trial, first_difference

# A step that takes this many times the usual, and long enough not to be the machine's noise, stalls the others.
_STALL_FACTOR = 20
_STALL_SECONDS = 0.01


@dataclass(frozen=True)
class Finding:
    subject: str
    level: Literal["ok", "warning"]
    text: str


def findings(trial: Trial, same_seed: Trial, other_seed: Trial, time_limit: int | None) -> list[Finding]:
    return [_spaces(trial), _episodes(trial, time_limit), _seeding(trial, same_seed, other_seed), _rewards(trial)]


def has_stalls(trial: Trial) -> bool:
    """Whether a few slow steps or resets take a large share of the time."""
    seconds = np.array(trial.step_seconds[1:])
    stalls = seconds[seconds > max(_STALL_FACTOR * np.median(seconds), _STALL_SECONDS)]
    return len(stalls) >= 3 and stalls.sum() > 0.3 * seconds.sum()


def _spaces(trial: Trial) -> Finding:
    for name, value in trial.out_of_bounds.items():
        text = f"{name} held {value:g}, outside its Box; of all that trains, only scale_observation reads the bounds"
        return Finding("spaces", "warning", text)
    return Finding("spaces", "ok", "observations fit their space and are finite")


def _episodes(trial: Trial, time_limit: int | None) -> Finding:
    limit = f"the time limit is {time_limit:,}" if time_limit else "no time limit is known"
    if trial.lengths:
        text = f"{len(trial.lengths):,} random episodes of {min(trial.lengths):,} to {max(trial.lengths):,} steps"
        return Finding("resets", "ok", f"{text}; {limit}")
    text = f"no episode ended in {len(trial.rewards):,} random steps; {limit}"
    return Finding("resets", "ok" if time_limit else "warning", text)


def _seeding(trial: Trial, same_seed: Trial, other_seed: Trial) -> Finding:
    if (step := first_difference(trial, same_seed)) is not None:
        text = f"one seed and the same actions gave two results at step {step}, so runs will not be repeatable"
        return Finding("seeding", "warning", f"{text}; draw from self.np_random, after super().reset(seed=seed)")
    is_fixed = trial.observations[0] == other_seed.observations[0]
    return Finding("seeding", "ok", "a seed repeats its episodes" + "; two seeds start alike" * is_fixed)


def _rewards(trial: Trial) -> Finding:
    low, high = min(trial.rewards), max(trial.rewards)
    if low == high == 0 and trial.has_paid:
        return Finding("rewards", "ok", "agents are paid, and their rewards sum to 0")
    if not trial.has_paid:
        text = f"all {len(trial.rewards):,} were 0 under random play; there is nothing to learn from until one is found"
        return Finding("rewards", "warning", text)
    text = f"{low:.3g} at every step" if low == high else f"from {low:.3g} to {high:.3g}"
    mean = f"; random play returns {statistics.fmean(trial.returns):.4g}" if trial.returns else ""
    return Finding("rewards", "ok", text + mean)
