"""Says what the search has tried, what the task needs, and whether the run was still improving at its end."""

from collections.abc import Iterator
from statistics import fmean

from evopuffer.config.schema import Config
from evopuffer.pbt.env_genes import describe_env_genes
from evopuffer.pbt.islands import Challenge, ChallengeResult
from evopuffer.pbt.recipes import describe
from evopuffer.run.events import Finish
from evopuffer.storage.state import RunState
from evopuffer.text import format_number

_LAST_PART = 0.25


def challenger_name(challenge: Challenge | ChallengeResult) -> str:
    name = describe(challenge.changes) or describe_env_genes(challenge.env_genes) or "another shape"
    return name + " from new weights" * challenge.is_restart


def beginning_line(island: int, challenge: Challenge) -> str:
    return f"island {island} tries {challenger_name(challenge)}, since {challenge.reason}"


def result_line(result: ChallengeResult, state: RunState, sign: int, final: float | None = None) -> str:
    """The two fitness values are from one generation, so they compare fairly. `final` is the run's last fitness."""
    name = challenger_name(result)
    if result.fitness is None or result.older_fitness is None:
        return f"took {name}, since the older island diverged" if result.won else f"tried {name}, which diverged"
    own, older = (format_number(sign * fitness, 3) for fitness in (result.fitness, result.older_fitness))
    scores = f"{older} without, {own} with, at {result.last_step:,} steps"
    scores += " (less for passing a limit)" * bool(state.violation_rates)
    if not result.won:
        is_worse = result.fitness < result.older_fitness and own != older
        return f"tried {name}, {'which did worse' if is_worse else 'with no clear gain'}: {scores}"
    reached = result.fitness
    if final is not None:
        scores += f", and {format_number(sign * final, 3)} by the end"
        # An island that was still learning might have got as far.
        reached = final if result.had_stalled else reached
    # A choice is needed if it has more than doubled what training had gained without it.
    untrained = state.first_episodes[0] if state.first_episodes else result.older_fitness
    is_needed = result.changes and reached - result.older_fitness > result.older_fitness - untrained
    return f"{'needs' if is_needed else 'gains from'} {name}: {scores}"


def findings(finish: Finish, config: Config) -> Iterator[str]:
    """Yield a line for each challenger, those that won first."""
    state = finish.run_state
    if config.evolution.env_genes:
        genes = describe_env_genes(state.search.island_of(state.leader).env_genes)
        yield f"ended on the env genes {genes}" if genes else "found no env genes that beat the config's own values"
    # Members that began with several shapes were never proposed as challengers.
    results = [result for result in state.search.results if result.reason]
    # Only the last winner on the last stage can be credited with the final fitness.
    last_wins = [result for result in state.search.results[state.search.results_before_stage :] if result.won][-1:]
    final = fmean(state.fitness.values()) if state.fitness and len(state.search.islands) == 1 else None
    for result in sorted(results, key=lambda result: not result.won):
        yield result_line(result, state, config.fitness.sign, final if result in last_wins else None)
    for island in state.search.islands:
        if island.challenge and island.challenge.reason:
            yield f"was still trying {challenger_name(island.challenge)} when the run ended"


def tried_names(state: RunState) -> list[str]:
    return list(dict.fromkeys(challenger_name(result) for result in state.search.results))


def was_improving(finish: Finish) -> bool | None:
    """Return whether the last quarter of the last stage had a clear gain, or None if there were too few generations."""
    return False if finish.ending == "plateau" else finish.run_state.curve.has_gained(_last_steps(finish.run_state))


def improvement_line(finish: Finish, config: Config) -> str:
    measure = "the validation score" if config.curve_is_validation else "fitness"
    if finish.ending == "plateau":
        return f"stopped on a plateau: {measure} had no clear gain in {config.train.stop_after_plateau:,} steps"
    steps, has_gained = f"{_last_steps(finish.run_state):,} steps", was_improving(finish)
    if has_gained is None:
        return "there were too few generations to tell whether the run was still improving"
    if has_gained:
        return f"still improving: {measure} gained in the last {steps}, so more may help"
    return f"no longer improving: {measure} had no clear gain in the last {steps}"


def _last_steps(state: RunState) -> int:
    return round(_LAST_PART * (state.steps - state.gate.entered))
