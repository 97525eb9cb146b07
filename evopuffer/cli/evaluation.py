"""Run `evopuffer evaluate`, and print its result as text or as JSON."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict
from typing import Any

from evopuffer.api import Evaluation, evaluate
from evopuffer.config.changes import by_key_path
from evopuffer.config.names import user_path
from evopuffer.errors import ConfigError
from evopuffer.estimates import format_estimate, format_interval
from evopuffer.report.formatting import stage_title, team_lines
from evopuffer.report.run_log import finite
from evopuffer.storage.stored_run import stored_config
from evopuffer.text import escape_controls, format_number

_PASSED_ON = ("member", "seed", "opponent", "render", "video", "dataset", "baseline", "deterministic")


def print_evaluation(options: Namespace, changes: dict[str, Any]) -> None:
    folder = user_path(options.run_dir)
    every_stage = options.stage == "all"
    if every_stage and (options.video or options.dataset):
        raise ConfigError("--video and --dataset are for one stage; give its number as --stage")
    config = stored_config(folder, by_key_path(changes))
    curriculum, goal = config.curriculum, config.fitness.info_key
    stages = curriculum.resolved_stages()
    records = []
    arguments: dict[str, Any] = {name: getattr(options, name) for name in _PASSED_ON} | {"changes": changes}
    for stage in range(len(stages) or 1) if every_stage else [options.stage]:
        with _printing_to_stderr() if options.json else nullcontext():
            result = evaluate(folder, options.episodes, stage=stage, **arguments)
        records.append({"episodes": options.episodes, **asdict(result)})
        if not options.json:
            title = [] if result.stage is None else [""] * (len(records) > 1) + [stage_title(stages, result.stage)]
            if curriculum.ranges:
                title = ["on the ranges that it reached" if stage is None else "on the ranges at their limits"]
            print(*map(escape_controls, (*title, *_lines(result, options, goal))), sep="\n", flush=True)
    if options.json:
        print(json.dumps(finite(records if every_stage else records[0])))


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keep what an env prints out of the JSON. Workers and compiled code write to the descriptor itself."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _lines(result: Evaluation, options: Namespace, goal: str | None) -> Iterator[str]:
    """`goal` is the entry of `info` that the run selected on, if it did not select on the return."""
    kind = "greedy" if result.deterministic else "sampled"
    if options.episodes == 1:
        yield f"return {format_number(result.mean, 6)} in 1 fresh {kind} episode"
    else:
        mean = format_estimate(result.mean, result.standard_error, 6)
        low, high, worst, best = (
            format_number(value, 6) for value in (*result.interval, min(result.returns), max(result.returns))
        )
        yield f"mean return {mean} over {options.episodes} fresh {kind} episodes"
        yield f"95% interval of the mean: {low} to {high}"
        yield f"deviation {format_number(result.standard_deviation, 3)}, worst {worst}, best {best}"
    of_baseline = f", and the baseline's {format_number(result.baseline.mean_length)}" if result.baseline else ""
    yield f"episodes last {format_number(result.mean_length)} steps on average{of_baseline}"
    yield from team_lines(result.group_returns, result.outcomes)
    if result.baseline and result.difference:
        yield from _comparison(result, result.baseline, result.difference, goal)
    else:
        yield from (f"{key}: {format_interval(mean, result.info_intervals[key])}" for key, mean in result.info.items())
    if result.capped:
        yield f"{result.capped} of them were cut off unfinished; see fitness.max_episode_steps"
    if options.video:
        yield f"video: {options.video}"
    if options.dataset:
        yield f"dataset: minari.load_dataset({options.dataset!r})"


def _comparison(policy: Evaluation, baseline: Evaluation, difference: Evaluation, goal: str | None) -> Iterator[str]:
    rows = [("", "policy", "baseline", "difference (95% interval)")]
    measures = [("return", policy.mean, baseline.mean, difference.mean, difference.interval)]
    for key, interval in difference.info_intervals.items():
        measures.append((key, policy.info[key], baseline.info[key], difference.info[key], interval))
    for name, policy_mean, baseline_mean, gap, interval in measures:
        rows.append((name, format_number(policy_mean), format_number(baseline_mean), format_interval(gap, interval)))
    width = max(len(row[0]) for row in rows)
    yield ""
    yield from (f"{name:{width}} {left:>10} {right:>10}   {gap}" for name, left, right, gap in rows)
    for name, *_, (low, high) in measures:
        if name in ("return", goal):
            verdict = "higher than" if low > 0 else "lower than" if high < 0 else "not clearly different from"
            yield f"on the same seeds, the policy's {name} is {verdict} the baseline's"
