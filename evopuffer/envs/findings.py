"""Turns the env checker's probes into findings on episodes, seeding, bounds, and the scale of the env's values."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from evopuffer.config.ppo import PPOConfig
from evopuffer.envs.random_play import Extremes, Probe, Probes
from evopuffer.envs.spaces.actions import ActionCodec, BoxDecoder
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.envs.spaces.observations import Field, ImageField
from evopuffer.envs.spaces.structure import path_name
from evopuffer.text import format_number

# A step stalls the other envs if it takes this many times the median, and too long to be the machine's noise.
_STALL_FACTOR = 20
_STALL_SECONDS = 0.01
# A value is far outside its bounds at this many times their width.
_FAR_WIDTHS = 10
# A variation is tiny below this fraction of an image's bound, or of the mean reward.
_TINY_FRACTION = 0.01
# The observation normalizer cannot scale up a spread that is smaller than this.
_SMALLEST_SPREAD = 1e-11
# A variation below this fraction of a value is float64's own rounding.
_ROUNDING_FRACTION = 1e-13
# Rounding to float32 matters once it is this fraction of an entry's variation.
_LOST_FRACTION = 0.1
_LARGE_OFFSET = 1e3
# Without normalization, a network learns from values whose magnitudes lie in this range.
_SMALLEST_RAW, _LARGEST_RAW = 1e-4, 1e4


@dataclass(frozen=True)
class Finding:
    subject: str
    level: Literal["ok", "note", "warning"]
    """`train` shows only the warnings. A note is suspect, but is common in envs that train well."""
    text: str


def has_stalls(probe: Probe) -> bool:
    """Return whether a few slow steps or resets take a large fraction of the time."""
    seconds = np.array(probe.step_seconds[1:])
    stalls = seconds[seconds > max(_STALL_FACTOR * np.median(seconds), _STALL_SECONDS)]
    return len(stalls) >= 3 and stalls.sum() > 0.3 * seconds.sum()


def episode_finding(probe: Probe, time_limit: int | None) -> Finding:
    limit = f"the time limit is {time_limit:,}" if time_limit else "no time limit is known"
    if probe.lengths:
        text = f"{len(probe.lengths):,} random episodes of {min(probe.lengths):,} to {max(probe.lengths):,} steps"
        return Finding("resets", "ok", f"{text}; {limit}")
    text = f"no episode ended in {len(probe.rewards):,} random steps; {limit}"
    return Finding("resets", "ok" if time_limit else "note", text)


def reward_finding(probe: Probe) -> Finding:
    low, high = min(probe.rewards), max(probe.rewards)
    if low == high == 0 and probe.has_reward:
        return Finding("rewards", "ok", "agents get rewards, which sum to 0")
    if not probe.has_reward:
        text = f"all {len(probe.rewards):,} were 0 under random play; there is nothing to learn from until one is found"
        return Finding("rewards", "note", text)
    text = f"{format_number(low, 3)} at every step"
    if low < high:
        text = f"from {format_number(low, 3)} to {format_number(high, 3)}"
    mean = f"; random play returns {format_number(statistics.fmean(probe.returns))}" if probe.returns else ""
    return Finding("rewards", "ok", text + mean)


def seeding_findings(probes: Probes, first: Probe, steps: int, deadline: float) -> list[Finding]:
    """Repeat the first probe, to tell apart three reasons why one seed and the same actions may give two results.

    A second copy is not opened after the deadline.
    """
    step = first.first_difference(probes.repeat(steps))
    has_second = probes.copies > 1 and time.monotonic() < deadline
    if step is None:
        repeats = Finding("seeding", "ok", "a seed repeats its episodes")
        return [repeats, _independence(first, probes.repeat(steps, with_other_copy=True))] if has_second else [repeats]
    # A copy that is given its index may rightly differ from copy 0, so only their agreement proves anything.
    if has_second and first.first_difference(probes.repeat(steps, copy=1)) is None:
        # A physics engine may carry a little state over, and still start each seed's episode where it should.
        consequence = (
            "Episodes depend on earlier resets, so every copy starts on the same few, and scores are biased."
            if step == 0
            else "Something carries over between episodes. A physics engine's caches do no harm, but if reset takes "
            "episodes from a list in turn, every copy plays the same few, and scores are biased."
        )
        text = (
            f"a second reset with the same seed gave another episode (it differed {_when(step)}), while a new copy "
            f"gave the same one. {consequence} Draw each episode from self.np_random, after super().reset(seed=seed), "
            "and have reset clear all that the last episode left."
        )
    else:
        text = (
            f"one seed and the same actions gave two results {_when(step)}, so runs will not be repeatable. Draw "
            "from self.np_random, after super().reset(seed=seed), and keep nothing from earlier episodes."
        )
    return [Finding("seeding", "warning", text)]


def value_findings(probe: Probe, agent_spec: AgentSpec, ppo: PPOConfig) -> list[Finding]:
    """Check bounds and scales. Agent groups with the same fault in the same field get one finding between them."""
    found: dict[tuple[str, int], Finding] = {}
    for (group, field), extremes in probe.extremes.items():
        name = field.name + f" of '{group}'" * agent_spec.is_multi_agent
        scale = (
            _image_scale(name, field, extremes) if isinstance(field, ImageField) else _vector_scale(name, extremes, ppo)
        )
        for kind, finding in enumerate((_observation_bounds(name, field, extremes), scale)):
            if finding and ((field.name, kind) not in found or found[field.name, kind].level == "note"):
                found[field.name, kind] = finding
    actions = dict.fromkeys(text for codecs in agent_spec.codecs.values() for text in _action_bounds(codecs.actions))
    return [
        *(found.values() or [Finding("spaces", "ok", "observations fit their space and are finite")]),
        *(Finding("actions", "warning", text) for text in actions),
        *(Finding("rewards", "warning", text) for text in _reward_scale(np.array(probe.learned_rewards), ppo)),
    ]


def _independence(alone: Probe, accompanied: Probe) -> Finding:
    if (step := alone.first_difference(accompanied)) is None:
        return Finding("copies", "ok", "two copies side by side do not affect each other")
    text = (
        f"copies of the env affect each other: one gave another result {_when(step)} when a second ran beside it. "
        "Training steps many copies in one process, so keep all state on self, and none in a module, a class or a "
        "shared simulator. Draw from self.np_random, in place of np.random.seed or random.seed."
    )
    return Finding("copies", "warning", text)


def _when(step: int) -> str:
    return f"at step {step:,}" if step else "at the reset"


def _observation_bounds(name: str, field: Field | ImageField, seen: Extremes) -> Finding | None:
    assert isinstance(field.space, spaces.Box)
    # The comparison is in float32, so that a value on a bound that float32 has rounded is not outside it.
    low, high, least, greatest = map(_as_float32, (field.space.low, field.space.high, seen.least, seen.greatest))
    excess = np.maximum(low - least, greatest - high)
    if not (excess > 0).any():
        return None
    width = np.where(np.isfinite(high - low) & (high > low), high - low, np.maximum(np.minimum(abs(low), abs(high)), 1))
    entry = int(np.argmax(np.maximum(excess, 0) / width))
    value = least[entry] if least[entry] < low[entry] else greatest[entry]
    is_far = excess[entry] > _FAR_WIDTHS * width[entry]
    where = f"{'far outside' if is_far else 'outside'} its bounds of {_span(low[entry], high[entry])}"
    consequence = (
        "An image is divided by its bound" if isinstance(field, ImageField) else "scale_observation reads them"
    )
    text = f"{name} held {format_number(value)}, {where}. {consequence}; declare the true bounds, or fix the values."
    return Finding("spaces", "warning" if is_far else "note", text)


def _image_scale(name: str, field: ImageField, seen: Extremes) -> Finding | None:
    least, greatest = float(seen.least.min()), float(seen.greatest.max())
    scale = field.image.scale
    divisor = format_number(1 / scale)
    held = f"{name} is read as an image, which is divided by {divisor} and not standardized, but it held"
    fix = "Declare the true bounds, or set env.image_layout to flat."
    if 0 < (greatest - least) * scale < _TINY_FRACTION:
        text = f"{held} only values of {_span(least, greatest)}. The network can hardly tell them apart. {fix}"
    elif scale == 1 and max(-least, greatest) > _LARGEST_RAW and not field.space.is_bounded():
        text = f"{held} values of {_span(least, greatest)}. {fix}"
    else:
        return None
    return Finding("spaces", "warning", text)


def _vector_scale(name: str, seen: Extremes, ppo: PPOConfig) -> Finding | None:
    least, greatest = seen.least.astype(np.float64), seen.greatest.astype(np.float64)
    size, spread = np.maximum(-least, greatest), greatest - least
    varies = spread > _ROUNDING_FRACTION * size
    is_lost = varies & (seen.rounding > _LOST_FRACTION * spread)
    # A simulator's resting parts jitter in their last digits, which is no loss while other entries vary.
    matters = is_lost & ((size >= _LARGE_OFFSET) | (is_lost == varies).all())
    if matters.any():
        entry = int(np.argmax(matters))
        text = (
            f"entry {entry} of {name} varied by only {format_number(spread[entry], 2)} around "
            f"{format_number(size[entry] * np.sign(greatest[entry]))}. The network reads float32, which loses that "
            "variation; subtract the offset in the env."
        )
    elif varies.any() and spread.max() < _SMALLEST_SPREAD:
        text = (
            f"{name} varied by only {format_number(spread.max(), 2)}, which is too little for normalization to scale "
            "up; multiply it by a constant in the env."
        )
    elif not ppo.normalize_observations and (size.max() > _LARGEST_RAW or 0 < spread.max() < _SMALLEST_RAW):
        text = (
            f"{name} held values of {_span(least.min(), greatest.max())}, a scale that the network hardly learns "
            "from; turn ppo.normalize_observations on, or scale them to about 1."
        )
    else:
        return None
    return Finding("spaces", "warning", text)


def _action_bounds(actions: ActionCodec) -> Iterator[str]:
    for path, part in actions.parts.items():
        if isinstance(part, BoxDecoder) and len(part.low) and (part.low == part.high).all():
            yield f"{path_name('action', path)} has equal lower and upper bounds, so the policy cannot change it"


def _reward_scale(rewards: NDArray[np.float64], ppo: PPOConfig) -> Iterator[str]:
    if not rewards.any():
        return
    size = np.abs(rewards).max()
    if not ppo.normalize_rewards and not _SMALLEST_RAW <= size <= _LARGEST_RAW:
        yield (
            f"the reward held values of {_span(rewards.min(), rewards.max())}, a scale that the critic hardly learns "
            "from; turn ppo.normalize_rewards on, or use the scale_reward wrapper."
        )


def _as_float32(values: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):
        return values.ravel().astype(np.float32).astype(np.float64)


def _span(low: float, high: float) -> str:
    return f"{format_number(low, 3)} to {format_number(high, 3)}"
