"""The Python API: `train`, `resume`, `load_policy` and `evaluate`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evopuffer.checkpoint import run_folder
from evopuffer.checkpoint.policy_file import StoredPolicy, read_policy
from evopuffer.config.loading import ConfigSource, load_config
from evopuffer.config.names import is_code, name_of
from evopuffer.errors import ConfigError, EvopufferError
from evopuffer.policy.trained import Policy


@dataclass(frozen=True)
class Result:
    """What `train` and `resume` return. The run folder's summary.json holds the rest."""

    run_dir: Path
    winner: int
    score: float
    """The winner's mean return, or mean `fitness.info_key`, over fresh greedy episodes."""
    steps: int
    seconds: float
    stage: int | None
    """The curriculum's stage that the score is from."""
    is_final_stage: bool
    """False if the run ended before the curriculum did."""


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    returns: list[float]
    """Of whole episodes, as the env paid them before any wrapper."""
    mean: float
    standard_error: float
    capped: int
    """Episodes that `fitness.max_episode_steps` cut off unfinished."""
    stage: int | None
    """The curriculum's stage that they were played on."""
    group_returns: dict[str, float]
    """With several agents: the mean return of each group."""
    outcomes: dict[str, int]
    """In competition: `wins`, `draws` and `losses`."""


def train(config: ConfigSource, *, quiet: bool = False) -> Result:
    """Evolve a population. `config` is the path or name of a YAML file, a dict of sections, or a Config."""
    config = load_config(config)
    # Imported here and below, so that a bad config is refused and a policy is loaded without waiting for it.
    from evopuffer.runner import run_new

    return _result(*run_new(config, quiet))


def resume(run_dir: str | os.PathLike[str], changes: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Result:
    """Continue a run from its newest checkpoint. `changes` has dotted keys, as in `{"train.total_steps": 2e6}`.

    This imports the env that the run's config names, so use it only on a run that you trust.
    """
    from evopuffer.runner import run_resumed

    by_path = {tuple(key.split(".")): value for key, value in (changes or {}).items()}
    # Named here, since every process has to know a Python object and only the main one reads the changes.
    by_path = {key: name_of(value) if is_code(value) else value for key, value in by_path.items()}
    return _result(*run_resumed(Path(run_dir).expanduser(), by_path, quiet))


def load_policy(
    run_dir: str | os.PathLike[str], member: int | None = None, *, encoder: Callable[..., Any] | None = None
) -> Policy:
    """The run's winner, or the member with that number as last saved.

    No code that the folder names is run, so a policy that trained with `network.encoder` needs that class as `encoder`.
    """
    stored = _stored_policy(Path(run_dir).expanduser(), member)
    return Policy(stored.learners, stored.roster, stored.env, stored.blueprints(encoder), stored.stage)


def evaluate(
    run_dir: str | os.PathLike[str],
    episodes: int = 100,
    *,
    member: int | None = None,
    seed: int = 0,
    stage: int | None = None,
    opponent: str | Callable[..., Any] | None = None,
) -> Evaluation:
    """Play fresh greedy episodes with the run's winner, or with one member, under the run's wrappers.

    With a curriculum, they are played on `stage`, or on the one that the policy had reached. In competition,
    the policy takes each seat in turn against `opponent`, or against the run's yardstick, or against random play.

    This imports the env that the run's config names, so use it only on a run that you trust.
    """
    from evopuffer.evolution.selection import Fitness
    from evopuffer.training.scoring import score_policy

    if episodes < 1 or seed < 0:
        raise ConfigError(f"episodes should be 1 or more, and seed 0 or more (got {episodes} and {seed})")
    folder = Path(run_dir).expanduser()
    policy, config = _stored_policy(folder, member), load_config(folder / run_folder.CONFIG)
    if opponent is not None:
        if not config.agents.competes:
            raise ConfigError(f"the run '{folder}' is not competitive, so there is no opponent to choose")
        config = load_config(config, {("agents", "yardstick"): opponent})
    course, number = config.curriculum.course(), policy.stage_number if stage is None else stage
    if number is not None and number not in range(len(course)):
        has = f"stages 0 to {len(course) - 1}" if course else "no curriculum"
        raise ConfigError(f"there is no stage {number}: the run '{folder}' has {has}")
    played = score_policy(policy, config, episodes, seed, None if number is None else course[number])
    fitness = Fitness.of(played.returns)
    return Evaluation(
        played.returns,
        fitness.mean,
        fitness.standard_error,
        played.capped,
        number,
        played.group_returns,
        played.outcomes,
    )


def _stored_policy(folder: Path, member: int | None) -> StoredPolicy:
    path = folder / (run_folder.WINNER if member is None else run_folder.member_file(member))
    if path.is_file():
        return read_policy(path)
    run_folder.check_is_run(folder)
    saved = sorted(
        int(file.stem) for file in (folder / run_folder.MEMBERS).glob("*.safetensors") if file.stem.isdigit()
    )
    missing = "no winner, because it has not finished" if member is None else f"no member {member}"
    raise EvopufferError(
        f"the run '{folder}' has {missing}; its saved members are: {', '.join(map(str, saved)) or 'none'}"
    )


def _result(folder: Path, summary: Mapping[str, Any]) -> Result:
    stage = summary.get("stage"), summary.get("stage") == summary.get("final_stage")
    return Result(folder, summary["winner"], summary["score"], summary["steps"], summary["seconds"], *stage)
