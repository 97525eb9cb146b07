"""Explains a finished run: the signs that it went wrong, and why the winner won."""

import math
from collections.abc import Iterator

from evopuffer.config.schema import Config
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.search import selects
from evopuffer.report.constraints import constraint_results
from evopuffer.report.findings import tried_names
from evopuffer.run.events import Finish
from evopuffer.storage.state import FinalistResult
from evopuffer.text import counted, format_number

# A score is far below the fitness if it trails by this many standard errors, and this fraction of the gain in training.
_GAP_ERRORS, _GAP_FRACTION = 3, 0.3
# The winner has to be this many standard errors above untrained play, of which a run may have only 8 episodes.
_LEARNING_ERRORS = 1.5
# The score's error is explained if rare rewards have made it this many times that of its episodes.
_RARE_WIDENING = 3
# With fewer first episodes than this, their upper bound is so loose that even perfect play falls below it.
_FEWEST_FIRST_EPISODES = 4
# With fewer rollouts than this for each member, selection ranks networks that have barely been trained.
_FEWEST_ROLLOUTS = 10
# An island's members need several generations of evidence before one can be replaced.
_FEWEST_POOLED_GENERATIONS = 8


def diagnose(finish: Finish, config: Config) -> list[str]:
    """Return a sentence for each thing that makes the result worse, or less sure, than it looks."""
    checks = _unmet_limits, _learning_problems, _search_problems, _measurement_problems
    return [problem for check in checks for problem in check(finish, config)]


def finalist_name(origin: str, member: int, generation: int, inputs: int | None) -> str:
    return {
        "average": "the average of the last members",
        "member": f"member {member}",
        "best": f"member {member} as generation {generation} ended",
        "before_best": f"member {member} as generation {generation} began",
        "validated": f"member {member} as validated in generation {generation}",
        "pruned": f"member {member} of generation {generation} on its {counted(inputs or 0, 'most influential input')}",
        "start": "the starting policy",
        "earlier_winner": f"the earlier winner, from generation {generation}",
    }[origin]


def reason_for_winner(finish: Finish, sign: int) -> str:
    pick = finish.pick
    winner, favourite = pick.winner, pick.finalists[0]

    def named(finalist: FinalistResult) -> str:
        name = finalist_name(finalist.origin, finalist.member, finalist.generation, finalist.inputs)
        return name + ("" if finalist.deterministic else ", with sampled actions")

    def score(finalist: FinalistResult) -> str:
        return format_number(sign * finalist.mean) if finalist.mean is not None else "nothing"

    if not winner.episodes:
        if winner.origin == "earlier_winner":
            return f"it is {named(winner)}, and is kept because no newer member could be compared with it"
        if finish.ending == "target":
            return "it reached the target, and fresh episodes confirmed that"
        return f"it is {named(winner)}, and no other policy was compared with it"
    if winner.violation:
        return f"it is {named(winner)}, which came nearest to the limits, since no finalist kept to them"
    if favourite.violation:
        return f"it is {named(winner)}, the best finalist that kept to the limits"
    if winner is favourite:
        return f"it is {named(winner)}, and no other finalist clearly beat it on the same episodes"
    greedy = "greedy " if favourite.deterministic else ""
    rival = f"greedy play by {named(favourite)}" if greedy else named(favourite)
    if favourite.unscored:
        cut_off = "never ended" if favourite.unscored == favourite.episodes else "did not always end"
        return f"it is {named(winner)}, since the {greedy}episodes of {named(favourite)} {cut_off}"
    return f"it is {named(winner)}, which scored {score(winner)} in the pick, where {rival} scored {score(favourite)}"


def _unmet_limits(finish: Finish, config: Config) -> Iterator[str]:
    results = constraint_results(finish.played, config)
    if unmet := [key for key, result in results.items() if not result["is_met"]]:
        is_clear = any(results[key]["is_clear"] for key in unmet)
        advice = (
            "it may be out of reach, or need more steps" if is_clear else "`evopuffer evaluate` plays more episodes"
        )
        yield f"the winner does not keep to the limit on {', '.join(unmet)}; {advice}"


def _learning_problems(finish: Finish, config: Config) -> Iterator[str]:
    run_state, score, sign = finish.run_state, finish.score, config.fitness.sign
    tried = tried_names(run_state)
    searched = f"the search also tried {', '.join(tried)}; " if tried else ""
    if not run_state.has_seen_reward:
        yield (
            f"every reward in training was 0, so nothing was learned and the winner is arbitrary; {searched}"
            "add a reward that random play can find, or a curriculum"
        )
        return
    if finish.pick.winner.origin == "start":
        yield "training did not improve on the starting policy; try a lower ppo.learning_rate, or a larger budget"
    is_measured = run_state.fitness and not (run_state.fitness_is_from_callback or finish.played.is_cut_by_clock)
    if config.fitness.source != "training" or not is_measured:
        return
    if config.env.for_evaluation() != config.env:
        yield from _evaluation_gap(finish, sign)
        return
    # A policy may have to score less than untrained play to keep to its limits.
    if not (config.is_taught or config.constraints) and run_state.first_episodes and finish.ending != "target":
        first = Fitness(*run_state.first_episodes)
        upper_bound = 2 * first.mean - first.lower_bound(_LEARNING_ERRORS)
        is_measured = first.episodes >= _FEWEST_FIRST_EPISODES and math.isfinite(score.standard_error)
        if is_measured and score.mean - score.standard_error <= upper_bound:
            yield (
                f"the winner is not clearly better than the run's first episodes, "
                f"at {format_number(sign * first.mean)}, so it may have learned nothing; {searched}"
                "try `evopuffer check` on the env, and a larger budget"
            )


def _evaluation_gap(finish: Finish, sign: int) -> Iterator[str]:
    fitness, score, first_episodes = finish.fitness, finish.score, finish.run_state.first_episodes
    # The fitness is the last generation's, and says nothing of an earlier checkpoint that validation has chosen.
    if fitness is None or finish.pick.winner.origin in ("validated", "pruned"):
        return
    gain = fitness.mean - first_episodes[0] if first_episodes else 0
    noise = math.hypot(fitness.standard_error, score.standard_error)
    if fitness.mean - score.mean > max(_GAP_ERRORS * noise, _GAP_FRACTION * gain):
        yield (
            f"the score on the evaluation env, {format_number(sign * score.mean)}, is far worse than the fitness on "
            f"the training env, {format_number(sign * fitness.mean)}; unless the evaluation env is harder, the policy "
            "has memorized its training episodes, and needs more varied ones"
            + ", or env.validation to choose an earlier checkpoint"
            * (not finish.run_state.validation.best)
        )


def _search_problems(finish: Finish, config: Config) -> Iterator[str]:
    size = len(finish.run_state.numbers)
    rollouts = finish.run_state.trained_steps / config.rollout_steps / size
    if not selects(config) or finish.ending not in ("steps", "time"):
        return
    limit = "train.max_seconds" if finish.ending == "time" else "train.total_steps"
    generations = finish.run_state.generation
    has_evidence = len(finish.run_state.search.blocks) < size
    if has_evidence and generations < min(_FEWEST_POOLED_GENERATIONS, config.evolution.generations // 2):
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
    if finish.pick.winner.origin == "earlier_winner" and not finish.pick.winner.episodes:
        newer = finish.pick.finalists[0].member
        yield (
            f"train.max_seconds left no time to compare the earlier winner with member {newer}, which is newer "
            f"and may be far better; compare them with `evopuffer evaluate`, with and without --member {newer}"
        )
    if finish.score.standard_error > _RARE_WIDENING * Fitness.of(played.returns).standard_error:
        yield (
            "training met large rewards or losses that are too rare to show in the score's episodes, and its error "
            "allows for them; `evopuffer evaluate --episodes` with a far larger number narrows it"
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
            f"{played.capped:,} of the score's {counted(config.fitness.score_episodes, 'episode')} were cut off "
            "unfinished; see fitness.max_episode_steps"
        )
