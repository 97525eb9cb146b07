"""The functions of the Python API; see docs/api.md. Each imports its modules lazily, to load only what it needs."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from evopuffer.callbacks import Callback
from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import ConfigSource
from evopuffer.config.names import name_of, user_path
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError, EvopufferError, warn
from evopuffer.estimates import Estimate
from evopuffer.networks.policy import Policy
from evopuffer.storage import run_folder, seed_folders
from evopuffer.storage.configs import read_config
from evopuffer.storage.stored_run import naming_working_directory, stored_policy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from evopuffer.clock import Clock
    from evopuffer.ppo.evaluate import EvaluationResult
    from evopuffer.run.saved_policy import SavedPolicy
    from evopuffer.runner import Resume
    from evopuffer.trainer import Result

Folder = str | os.PathLike[str]
_MOST_EPISODES = 1_000_000
_STATUS_DELAY_SECONDS = 5


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. With one episode, the spread and the interval are not finite."""

    returns: list[float] = field(repr=False)
    """The return of each whole episode, from the env's raw rewards before any wrapper."""
    mean: float
    standard_deviation: float
    standard_error: float
    interval: tuple[float, float]
    """Student's 95% interval of the mean. Like the standard error, it allows for rare rewards that training met."""
    capped: int
    """The number of episodes that `fitness.max_episode_steps` cut off unfinished."""
    stage: int | None
    """The curriculum stage on which the episodes were played."""
    group_returns: dict[str, float]
    """In a multi-agent env, the mean return of each agent group."""
    outcomes: dict[str, int]
    """In competition, the counts of `wins`, `draws` and `losses`."""
    info: dict[str, float] = field(default_factory=dict)
    """The mean over episodes of `fitness.info_key` and of each of `log.info_keys`."""
    baseline: "Evaluation | None" = None
    """The baseline's own result, on the same seeds."""
    difference: "Evaluation | None" = None
    """The policy's result less the baseline's, episode by episode. Its `interval` is the paired one."""
    info_intervals: dict[str, tuple[float, float]] = field(default_factory=dict, repr=False)
    """The 95% interval of each mean in `info`."""
    deterministic: bool = True
    """Whether the actions were greedy."""
    mean_length: float = math.nan
    """The mean number of steps in an episode."""


@dataclass(frozen=True)
class Plots:
    """What `plot` returns."""

    report: Path
    """The HTML file. The images are in the same folder."""
    figures: dict[str, "Figure"]


def train(config: ConfigSource, *, callbacks: Sequence[Callback] = (), quiet: bool = False) -> "Result":
    """Evolve a population. `config` is the path or name of a YAML file, a dict of sections, or a Config."""
    return _train_to_the_end(read_config(config), callbacks, quiet)


def resume(
    run_dir: Folder,
    changes: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> "Result":
    """Continue a run from its newest checkpoint. `changes` has dotted keys, as in `{"train.total_steps": 2e6}`."""
    from evopuffer.runner import Resume

    return _train_to_the_end(Resume(user_path(run_dir), by_key_path(changes)), callbacks, quiet)


def load_policy(run_dir: Folder, member: int | None = None, *, encoder: Callable[..., Any] | None = None) -> Policy:
    """Load the run's winner, or the member with that number as last saved. `run_dir` may also be a checkpoint.

    No code that the folder names is run, so a policy that trained with `network.encoder` needs that class as `encoder`.
    """
    stored = stored_policy(user_path(run_dir), member)
    return Policy(
        stored.models, stored.agent_spec, stored.env, stored.templates(encoder), stored.stage, stored.is_greedy
    )


def evaluate(
    run_dir: Folder,
    episodes: int = 100,
    *,
    member: int | None = None,
    seed: int = 0,
    deterministic: bool | None = None,
    stage: int | None = None,
    opponent: str | Callable[..., Any] | None = None,
    render: bool = False,
    video: Folder | None = None,
    dataset: str | None = None,
    changes: Mapping[str, Any] | None = None,
    baseline: str | Callable[..., Any] | None = None,
) -> Evaluation:
    """Play fresh episodes with the run's winner, or with one member, under the run's wrappers.

    `deterministic` chooses greedy or sampled actions, in place of the policy's own mode.
    With a curriculum, they are played on `stage`, or on the one that the policy had reached. In competition,
    the policy plays each team in turn against `opponent`, or against the run's yardstick, or against random play.
    `render` and `video` show up to three episodes, and `dataset` keeps all of them under that Minari id.
    `changes` has dotted keys, and gives again what the run could not save, as in `{"env.id": make}`.
    `baseline` is a function from an observation to an action, or its name, which plays the same seeds.
    """
    from evopuffer.report.status import reporting
    from evopuffer.run.saved_policy import SavedPolicy

    if not 1 <= episodes <= _MOST_EPISODES or episodes % 1 or not 0 <= seed < 2**63:
        raise ConfigError(f"episodes should be 1 to {_MOST_EPISODES:,}, and seed 0 or more (got {episodes} and {seed})")
    folder = user_path(run_dir)
    # An env may move to another working directory.
    video_path = user_path(video).absolute() if video else None
    with (
        chdir(Path.cwd()),
        naming_working_directory(folder),
        reporting("starting the envs", lambda line: print(line, file=sys.stderr), _STATUS_DELAY_SECONDS) as clock,
        ExitStack() as stack,
    ):
        saved = SavedPolicy(folder, member, stage, opponent, by_key_path(changes), stack)
        greedy = saved.is_greedy if deterministic is None else deterministic
        result, by_baseline = _play(saved, int(episodes), seed, greedy, baseline, render, video_path, dataset, clock)
    for key in (key for key, values in result.info.items() if all(map(math.isnan, values))):
        warn(f"no step's info had '{key}' in any of the episodes")
    evaluation = _evaluation(result, saved, greedy)
    if by_baseline is None:
        return evaluation
    difference = _evaluation(result - by_baseline, saved, greedy)
    return replace(evaluation, baseline=_evaluation(by_baseline, saved, greedy), difference=difference)


def plot(
    run_dirs: Folder | Sequence[Folder], out: Folder | None = None, *, by: Literal["steps", "seconds"] = "steps"
) -> Plots:
    """Draw one run, finished or not, or compare several. `out` is the run's `plots` folder, or for several, ./plots."""
    from evopuffer.report.plots import REPORT, write_plots
    from evopuffer.report.record import RunRecord

    given = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else run_dirs
    folders = list(dict.fromkeys(map(user_path, given)))
    if not folders or by not in ("steps", "seconds"):
        raise ConfigError(f"plot needs a run folder, and `by` should be steps or seconds (got {folders} and {by!r})")
    runs = [RunRecord.read(run) for folder in folders for run in seed_folders.runs_in(folder)]
    for run in runs:
        if not run.metrics:
            raise EvopufferError(
                f"the run '{run.folder}' has not finished a generation yet, so there is nothing to plot"
            )
    target = user_path(out) if out else (folders[0] if len(folders) == 1 else Path()) / run_folder.PLOTS
    return Plots(target / REPORT, write_plots(runs, by, target))


def _train_to_the_end(source: "Config | Resume", callbacks: Sequence[Callback], quiet: bool) -> "Result":
    from evopuffer.trainer import Trainer

    with Trainer(source, callbacks=callbacks, quiet=quiet, _is_driven=False) as trainer:
        for _ in trainer.generations():
            pass
        return trainer.finish()


def _play(
    saved: "SavedPolicy",
    episodes: int,
    seed: int,
    greedy: bool,
    baseline: str | Callable[..., Any] | None,
    render: bool,
    video: Path | None,
    dataset: str | None,
    clock: "Clock",
) -> tuple["EvaluationResult", "EvaluationResult | None"]:
    """Play `evaluate`'s episodes, and return the policy's result and the baseline's, if there is one."""
    from evopuffer.envs.rules import Rule
    from evopuffer.export.recording import Recorder

    if baseline is not None and saved.agent_spec.is_multi_agent:
        raise ConfigError("a baseline is for envs with one agent; in competition, give an opponent")
    rule = None if baseline is None else Rule(name_of(baseline) if callable(baseline) else baseline, "baseline")
    recorder = Recorder(saved, episodes, seed, greedy, clock)
    if dataset:
        recorder.check_dataset(dataset)
    if video:
        recorder.record_video(video)
    result = by_baseline = None
    if rule:
        clock.begin("playing the baseline", 0)
        by_baseline = saved.play_in_turn(episodes, seed, greedy, clock, baseline=rule)
    if dataset:
        result = recorder.record_dataset(dataset)
    elif rule:
        clock.begin("playing the episodes", 0)
        result = saved.play_in_turn(episodes, seed, greedy, clock)
    if render:
        recorder.render()
    return result or saved.score(episodes, seed, greedy, clock), by_baseline


def _evaluation(result: "EvaluationResult", saved: "SavedPolicy", greedy: bool) -> Evaluation:
    known = {key: [value for value in values if not math.isnan(value)] for key, values in result.info.items()}
    info = {key: Estimate.of(values) for key, values in known.items()}
    return Evaluation(
        result.returns,
        *Estimate.of(result.returns, saved.least_variance),
        result.capped,
        saved.stage_number,
        result.group_returns,
        result.outcomes,
        info={key: estimate.mean for key, estimate in info.items()},
        info_intervals={key: estimate.interval for key, estimate in info.items()},
        deterministic=greedy,
        mean_length=result.steps / len(result.returns),
    )
