"""When a challenger has won or lost against the oldest island of its block."""

from typing import Literal

from evopuffer.pbt.islands import Challenge, Island

GUESS = "fitness had stopped rising"
"""The reason for a challenger that no diagnostic has pointed to."""
LAST_END = 0.85
"""No challenge of a recipe goes on past this point of the schedule."""
# A challenger has from one to two times this much of the schedule to show, and at least these generations.
_SHORTEST, _FEWEST_GENERATIONS = 0.1, 3
_LONGEST = 0.4
_SHAPE_GENERATIONS = 4
_WINS_TO_TAKE_OVER = 2
# A recipe's lead counts only beyond this fraction of what the older island has gained. The simpler policy wins a tie.
_LEAST_LEAD = 0.05


def verdict(challenger: Island, older: Island, progress: float, gate: float) -> Literal["won", "lost"] | None:
    """The older island has had more training, so it stays unless the challenger has clearly beaten it."""
    challenge = challenger.challenge
    assert challenge is not None
    age, is_ahead = progress - challenge.began, challenge.wins >= _WINS_TO_TAKE_OVER
    if not challenge.changes:
        has_ended = challenge.generations >= _SHAPE_GENERATIONS or age >= _SHORTEST
    else:
        has_had_time = age >= _time_to_show(challenge, older) and challenge.generations >= _FEWEST_GENERATIONS
        # A guess was made because the older island had stalled. If that is rising again, it gets its envs back.
        is_wanted = challenge.reason != GUESS or older.has_stalled(progress)
        may_yet_win = challenge.leads_clearly(gate / 2) or (is_wanted and _is_catching_up(challenger, older, progress))
        has_ended = progress >= LAST_END or age >= _LONGEST or (has_had_time and not may_yet_win)
        # What learns faster at first often ends lower.
        is_ahead &= age >= _SHORTEST or older.has_stalled(progress)
    if is_ahead or (has_ended and challenge.leads_clearly(gate)):
        return "won"
    return "lost" if has_ended else None


def least_lead(challenger: Island, older: Island) -> float:
    is_recipe = challenger.challenge is not None and bool(challenger.challenge.changes)
    return _LEAST_LEAD * older.gain * is_recipe


def _time_to_show(challenge: Challenge, older: Island) -> float:
    """New weights have half of the envs. As a mere guess, they get only twice the time that the older island took."""
    if not challenge.is_restart:
        return _SHORTEST if challenge.reason == GUESS else 1.5 * _SHORTEST
    if challenge.reason != GUESS or older.is_flat:
        return 2 * _SHORTEST
    return min(max(2 * older.learning_time, _SHORTEST), 2 * _SHORTEST)


def _is_catching_up(challenger: Island, older: Island, progress: float) -> bool:
    """Extend both fitness curves from the later half of the challenge, and compare them at the latest end."""
    assert challenger.challenge is not None
    began = challenger.challenge.began
    since, until = (began + progress) / 2, min(began + _LONGEST, LAST_END)
    lead = challenger.extrapolated(since, until) - older.extrapolated(since, until)
    return lead > least_lead(challenger, older) and not challenger.is_flat
