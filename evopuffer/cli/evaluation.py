"""`evopuffer evaluate`, as text or as JSON."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path

from evopuffer.api import Evaluation, evaluate
from evopuffer.checkpoint import run_folder
from evopuffer.config.loading import load_config
from evopuffer.errors import ConfigError
from evopuffer.report.run_log import finite
from evopuffer.report.stages import stage_title
from evopuffer.report.teams import team_lines
from evopuffer.report.terminal import plain

_PASSED_ON = ("member", "seed", "opponent", "render", "video", "dataset")


def print_evaluation(options: Namespace) -> None:
    folder, every_stage = Path(options.run_dir).expanduser(), options.stage == "all"
    run_folder.check_is_run(folder)
    if every_stage and (options.video or options.dataset):
        raise ConfigError("--video and --dataset are for one stage; give its number as --stage")
    course, records = load_config(folder / run_folder.CONFIG).curriculum.course(), []
    arguments = {name: getattr(options, name) for name in _PASSED_ON}
    for stage in range(len(course) or 1) if every_stage else [options.stage]:
        # An env's own chatter must not spoil the JSON.
        with redirect_stdout(sys.stderr) if options.json else nullcontext():
            result = evaluate(folder, options.episodes, deterministic=not options.sampled, stage=stage, **arguments)
        records.append({"episodes": options.episodes, "deterministic": not options.sampled, **asdict(result)})
        if not options.json:
            title = [] if result.stage is None else [""] * (len(records) > 1) + [stage_title(course, result.stage)]
            print(*map(plain, (*title, *_lines(result, options))), sep="\n", flush=True)
    if options.json:
        print(json.dumps(finite(records if every_stage else records[0])))


def _lines(result: Evaluation, options: Namespace) -> Iterator[str]:
    kind = "sampled" if options.sampled else "greedy"
    if options.episodes == 1:
        yield f"return {result.mean:.6g} in 1 fresh {kind} episode"
    else:
        mean, returns = f"{result.mean:.6g} ±{result.standard_error:.3g}", result.returns
        yield f"mean return {mean} over {options.episodes} fresh {kind} episodes"
        yield "95% interval of the mean: {:.6g} to {:.6g}".format(*result.interval)
        yield f"deviation {result.standard_deviation:.3g}, worst {min(returns):.6g}, best {max(returns):.6g}"
    yield from team_lines(result.group_returns, result.outcomes)
    if result.capped:
        yield f"{result.capped} of them were cut off unfinished; see fitness.max_episode_steps"
    if options.video:
        yield f"video: {options.video}"
    if options.dataset:
        yield f"dataset: minari.load_dataset({options.dataset!r})"
