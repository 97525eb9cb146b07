"""When a challenger has won or lost against the oldest island of its block."""

import math
from typing import Literal

from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.islands import Challenge, Island

# No challenge of a recipe goes on past this point of the schedule.
_LAST_END = 0.85
# A challenger has this much of the schedule to show, by whether it has new weights, and at least these generations.
_TIME_TO_SHOW, _FEWEST_GENERATIONS = {False: 0.15, True: 0.2}, 3
_SHORTEST, _LONGEST = 0.1, 0.4
_SHAPE_GENERATIONS = 4
# Env genes get less, since many values have to be tried.
_ENV_TIME_TO_SHOW, _ENV_LONGEST = {False: 0.06, True: 0.115}, 0.2
# They get more time on this fraction of the usual threshold.
_SOME_EVIDENCE = 0.75
_WINS_TO_TAKE_OVER = 2
# A test that is made after every generation needs this many times the usual threshold.
_REPEATED_TEST = 1.5
# The simpler policy wins a tie. That is a lead within this fraction of what the older island has gained,
# and within this many deviations of its episodes' scores. A gain alone may be mostly the end of a disastrous start.
_TIE_GAIN, _TIE_DEVIATIONS = 0.02, 0.2


def verdict(challenger: Island, older: Island, progress: float, noise_gate: float) -> Literal["won", "lost"] | None:
    """The older island has had more training, so it stays unless the challenger has clearly beaten it."""
    challenge = challenger.challenge
    assert challenge is not None
    age, is_ahead = progress - challenge.began, challenge.wins >= _WINS_TO_TAKE_OVER
    if challenge.is_shape:
        has_ended = challenge.generations >= _SHAPE_GENERATIONS or age >= _SHORTEST
    elif challenge.env_genes:
        has_had_time = age >= _ENV_TIME_TO_SHOW[challenge.is_restart] and challenge.generations >= _FEWEST_GENERATIONS
        is_learning = challenge.is_restart and any(
            challenger.gain > _SOME_EVIDENCE * noise_gate * error for _, error in challenge.leads[-1:]
        )
        may_yet_win = is_learning or challenge.leads_clearly(_SOME_EVIDENCE * noise_gate)
        has_ended = has_had_time and (age >= _ENV_LONGEST or not may_yet_win)
        has_ended |= challenge.trails_clearly(noise_gate) and not challenge.is_restart
        # A policy may pass through good behaviour on its way to the one that its new reward asks for.
        is_ahead &= age >= _SHORTEST
    elif challenger.has_q_critic and len({fitness for _, fitness in challenger.curve}) == 1:
        # It has found no reward, and makes way for a novelty bonus.
        has_ended = progress >= _LAST_END or _has_had_time(challenge, age)
    elif challenger.has_q_critic:
        has_had_time = _has_had_time(challenge, age)
        has_ended = progress >= _LAST_END or age >= _LONGEST or (has_had_time and challenge.trails_clearly(noise_gate))
        # It explores with more noise than PPO, so fitness understates it, and it needs less of a lead.
        is_ahead = (is_ahead and age >= _SHORTEST) or (has_had_time and challenge.leads_clearly(noise_gate / 2))
        is_ahead |= has_ended and challenge.leads_clearly(0)
    else:
        has_had_time, has_stalled = _has_had_time(challenge, age), older.has_stalled(progress)
        may_yet_win = challenge.leads_clearly(noise_gate / 2 if challenger.is_flat else 0)
        # New weights start far behind, and the optimum that they are to pass is where the older island has stalled.
        may_yet_win |= challenge.is_restart and challenge.is_gaining and not challenger.is_flat and has_stalled
        has_ended = progress >= _LAST_END or age >= _LONGEST or (has_had_time and not may_yet_win)
        is_ahead |= has_had_time and challenge.leads_clearly(_REPEATED_TEST * noise_gate)
        # What learns faster at first often ends lower.
        is_ahead &= age >= _SHORTEST or has_stalled
    if is_ahead or (has_ended and challenge.leads_clearly(noise_gate)):
        return "won"
    return "lost" if has_ended else None


def difference(challenger: Fitness, older: Fitness) -> Fitness:
    error = math.hypot(challenger.standard_error, older.standard_error)
    return Fitness(challenger.mean - older.mean, error, min(challenger.episodes, older.episodes) + 1)


def tie_margin(older: Island, fitness: Fitness) -> float:
    return min(_TIE_GAIN * older.gain, _TIE_DEVIATIONS * fitness.deviation)


def _has_had_time(challenge: Challenge, age: float) -> bool:
    """A search for a rare reward shows nothing until it has found one."""
    time = _LONGEST if "novelty" in challenge.changes.values() else _TIME_TO_SHOW[challenge.is_restart]
    return age >= time and challenge.generations >= _FEWEST_GENERATIONS
