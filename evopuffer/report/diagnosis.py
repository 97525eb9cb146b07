"""Explains a finished run: the signs that it went wrong, and why the winner won."""

import math
from collections.abc import Iterator

from evopuffer.config.schema import Config
from evopuffer.pbt.fitness import Fitness
from evopuffer.run.events import Finish
from evopuffer.text import counted, format_number

# Greedy play is far worse if it trails sampled play by this many standard errors and this fraction of the score.
_GAP_ERRORS, _GAP_FRACTION = 4, 0.3
# The winner has to be this many standard errors above untrained play, of which a run may have only 8 episodes.
_LEARNING_ERRORS = 1.5
# With fewer first episodes than this, their upper bound is so loose that even perfect play falls below it.
_FEWEST_FIRST_EPISODES = 4
# With fewer rollouts than this for each initial member, selection ranks networks that have barely been trained.
_FEWEST_ROLLOUTS = 10
# Pooled members need several generations of evidence before one can be replaced.
_FEWEST_POOLED_GENERATIONS = 8


def diagnose(finish: Finish, config: Config) -> list[str]:
    """Return a sentence for each thing that makes the result worse, or less sure, than it looks."""
    checks = _learning_problems, _search_problems, _measurement_problems
    return [problem for check in checks for problem in check(finish, config)]


def reason_for_winner(finish: Finish, sign: int) -> str | None:
    """Explain a winner that is not the member at the top of the last generation's table."""
    run_state, winner = finish.run_state, finish.winner.number
    if finish.rematch and not finish.rematch[1].known:
        return "it is the earlier winner, and is kept because no newer member could be compared with it"
    if finish.rematch:
        earlier, newer = (format_number(sign * fitness.mean) for fitness in finish.rematch)
        if run_state.winner_generation is None:
            return f"it beats the earlier winner on the same episodes, by {newer} to {earlier}"
        return (
            f"it is the earlier winner, from generation {run_state.winner_generation}, and is kept: "
            f"it scored {earlier} where the best newer member scored {newer}"
        )
    fittest = next(iter(run_state.fitness), winner)
    if fittest == winner:
        return None
    if not finish.finalists:
        is_leader = winner == run_state.leader and finish.ending != "target"
        return (
            f"member {fittest} had the best last fitness, but not clearly over several generations"
            if is_leader
            else None
        )
    won, lost = (format_number(sign * finish.finalists[number].mean) for number in (winner, fittest))
    return f"member {fittest} had the best last fitness, but lost the final pick on shared seeds, by {lost} to {won}"


def usual_reason(finish: Finish) -> str:
    """Explain a winner for which `reason_for_winner` has nothing to say."""
    if finish.ending == "target":
        return "it reached the target, and fresh greedy episodes confirmed that"
    if finish.finalists:
        return "it had the best last fitness, and won the final pick on shared seeds"
    return "it had the best last fitness" if len(finish.run_state.fitness) > 1 else "it had no rival"


def _learning_problems(finish: Finish, config: Config) -> Iterator[str]:
    run_state, score, sign = finish.run_state, finish.score, config.fitness.sign
    if not run_state.has_seen_reward:
        yield (
            "every reward in training was 0, so nothing was learned and the winner is arbitrary; "
            "add a reward that random play can find, or a curriculum"
        )
        return
    # Fitness, the first episodes and the score are comparable only if all of them come from the training env.
    is_comparable = config.fitness.source == "training" and config.env.for_evaluation() == config.env
    if (
        not is_comparable
        or run_state.fitness_is_from_callback
        or finish.played.is_cut_by_clock
        or not run_state.fitness
    ):
        return
    sampled = run_state.fitness.get(finish.winner.number) if run_state.winner_generation is None else None
    if sampled is not None and not finish.played.capped:
        least_gap = max(_GAP_ERRORS * finish.noise, _GAP_FRACTION * max(abs(sampled), abs(score.mean)))
        if sampled - score.mean > least_gap:
            yield (
                f"sampled play is far better than greedy play, {format_number(sign * sampled)} against "
                f"{format_number(sign * score.mean)}; see `evopuffer evaluate --sampled`, "
                "and act with deterministic=False"
            )
            return
    starts_afresh = not (config.starts_trained or config.curriculum.resolved_stages())
    if starts_afresh and run_state.first_episodes and finish.ending != "target":
        first = Fitness(*run_state.first_episodes)
        upper_bound = 2 * first.mean - first.lower_bound(_LEARNING_ERRORS)
        is_measured = first.episodes >= _FEWEST_FIRST_EPISODES and math.isfinite(score.standard_error)
        if is_measured and score.mean - score.standard_error <= upper_bound:
            yield (
                f"the winner is not clearly better than the run's first episodes, "
                f"at {format_number(sign * first.mean)}, so it may have learned nothing; "
                "try `evopuffer check` on the env, and a larger budget"
            )


def _search_problems(finish: Finish, config: Config) -> Iterator[str]:
    size = config.population.size
    rollouts = finish.run_state.trained_steps / config.rollout_steps / size
    if size == 1 or not config.evolution.searches or finish.ending not in ("steps", "time"):
        return
    limit = "train.max_seconds" if finish.ending == "time" else "train.total_steps"
    generations = finish.run_state.generation
    if config.pools and generations < min(_FEWEST_POOLED_GENERATIONS, config.evolution.generations // 2):
        spent = finish.run_state.seconds if finish.ending == "time" else config.train.total_steps
        enough = math.ceil(2 * spent * _FEWEST_POOLED_GENERATIONS / generations)
        yield (
            f"the budget was too small to search: it came to {counted(generations, 'generation')}, since each waits "
            f"for episodes to end; raise {limit} to about {enough:,}"
        )
    elif rollouts < _FEWEST_ROLLOUTS:
        yield (
            f"the budget was too small to search: it came to {format_number(rollouts, 2)} rollouts for each of "
            f"{size} members; raise {limit}, or lower population.size"
        )


def _measurement_problems(finish: Finish, config: Config) -> Iterator[str]:
    played = finish.played
    if finish.rematch and not finish.rematch[1].known:
        yield (
            f"train.max_seconds left no time to compare the earlier winner with member {finish.picked}, which is newer "
            f"and may be far better; compare them with `evopuffer evaluate`, with and without --member {finish.picked}"
        )
    if played.is_cut_by_clock and (played.capped or not played.returns):
        yield "train.max_seconds left no time for whole episodes, so the score says little; run `evopuffer evaluate`"
    elif played.is_cut_by_clock:
        yield (
            f"train.max_seconds left time to score only {counted(len(played.returns), 'episode')} "
            f"of {config.fitness.score_episodes:,}; `evopuffer evaluate` plays more"
        )
    elif played.capped:
        yield (
            f"{played.capped:,} of the score's {counted(len(played.returns), 'episode')} were cut off unfinished; "
            "see fitness.max_episode_steps"
        )
