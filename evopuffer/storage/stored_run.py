"""Reads and verifies what a run has stored: its config, checkpoint, logs, policies and summary. It never writes."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evopuffer import checksums
from evopuffer.config import yaml_reader
from evopuffer.config.changes import Changes, changed_keys, may_change, named_code, with_changes
from evopuffer.config.schema import Config
from evopuffer.config.secrets import redacting_errors
from evopuffer.envs.stored_names import ReadFrom, StoredEnv, check_stored_names
from evopuffer.errors import ConfigError, EnvError, EvopufferError, warn
from evopuffer.networks.member import Member
from evopuffer.storage import migrations, run_folder, seed_folders
from evopuffer.storage.configs import saved_config
from evopuffer.storage.files import DAMAGE
from evopuffer.storage.logs import LogMark, read_rows, verified_log
from evopuffer.storage.policy_file import StoredPolicy, Winner, policy_bytes, read_policy
from evopuffer.storage.state import RunState
from evopuffer.storage.store import Checkpoint, CheckpointStore, is_checkpoint, read_checkpoint, read_state

Summary = dict[str, Any]
SUMMARY_REMEDY = "a resume with a larger --train.total_steps writes it again"


@dataclass(frozen=True)
class StoredRun:
    """Everything that a resume starts from."""

    config: Config
    store: CheckpointStore
    checkpoint: Checkpoint | None
    logs: Mapping[str, bytes]
    winner: Winner | None
    """The winner, if the run has ended before."""


def read_run(folder: Path, changes: Changes) -> StoredRun:
    store = CheckpointStore(folder / run_folder.CHECKPOINTS)
    checkpoint = store.newest()
    config = _verified_config(folder, checkpoint.config if checkpoint else None, changes)
    if checkpoint is None:
        _check_nothing_is_lost_by_restarting(folder, config)
    elif store.has_fallen_back:
        checkpoint = replace(checkpoint, run_state=_with_winner_from_summary(folder, checkpoint.run_state))
    else:
        _check_no_checkpoint_is_missing(folder, config, checkpoint.run_state.generation)
    logs = {name: verified_log(folder, name, checkpoint.logs[name]) if checkpoint else b"" for name in run_folder.LOGS}
    return StoredRun(config, store, checkpoint, logs, _earlier_winner(folder, store, checkpoint))


def stored_config(folder: Path, changes: Changes | None = None) -> Config:
    """Return the config of a run, or of one of its checkpoints.

    A caller that is to play the run's policy passes the `changes` that it is about to make, even if there are none.
    The names of code that it would then call are checked.
    """
    if is_checkpoint(folder):
        config = saved_config(read_checkpoint(folder).config)
    else:
        run_folder.check_is_run(folder)
        state = newest_state(folder)
        is_checked = migrations.needs_checksum("run", run_folder.format_of(folder))
        config = _verified_config(folder, state["config"] if state and is_checked else None, changes or {})
    if changes is not None:
        check_code(folder, with_changes(config, changes), unused_sections=("imitation", "train", "log"))
    return config


def newest_state(folder: Path) -> dict[str, Any] | None:
    """Return the state.json of a checkpoint, or of a run's newest one."""
    return (
        read_state(folder) if is_checkpoint(folder) else CheckpointStore(folder / run_folder.CHECKPOINTS).newest_state()
    )


def run_of(folder: Path) -> Path:
    """Return the run folder that a checkpoint lies in. Any other folder, such as a copied checkpoint, is its own."""
    parent = folder.resolve().parent
    return parent.parent if is_checkpoint(folder) and parent.name == run_folder.CHECKPOINTS.name else folder


def check_code(folder: Path, config: Config, unused_sections: Collection[str] = ()) -> None:
    """Refuse a stored config that names code which may not be called unless the user passes it again."""
    with naming_working_directory(folder):
        check_stored_names((code for code in named_code(config) if code.key[0] not in unused_sections), _origin(folder))


def stored_summary(folder: Path) -> Summary | None:
    """Return summary.json, or None if the run has never finished."""
    path = folder / run_folder.SUMMARY
    if not path.exists():
        return None
    try:
        content = path.read_bytes()
        summary = dict(json.loads(content))
        if "checksum" in summary or migrations.needs_checksum("run", summary.get("format_version")):
            checksums.verify(content, "it")
        if missing := {"winner", "score", "score_standard_error", "generations", "steps", "seconds"} - summary.keys():
            raise KeyError(missing.pop())
        return migrations.upgraded_summary(summary)
    except DAMAGE as error:
        raise EvopufferError(f"{path} is damaged ({type(error).__name__}: {error}); {SUMMARY_REMEDY}") from error


def log_marks(folder: Path, summary: Summary | None) -> dict[str, LogMark]:
    """Return the newest record of the logs' checksums, if there is one."""
    record = newest_state(folder) or summary
    return {name: LogMark(**mark) for name, mark in record["logs"].items()} if record else {}


def stored_policy(folder: Path, member: int | None) -> StoredPolicy:
    """Return a run's winner, or one of its members. A checkpoint without a winner gives its fittest member."""
    policy = _checkpoint_policy(folder, member) if is_checkpoint(folder) else _run_policy(folder, member)
    return policy._replace(env=StoredEnv(**dict(policy.env), origin=_origin(folder)))


def _checkpoint_policy(folder: Path, number: int | None) -> StoredPolicy:
    checkpoint = read_checkpoint(folder)
    members = checkpoint.best_first() if number is None else [m for m in checkpoint.members if m.number == number]
    if not members or members[0].diverged:
        saved = ", ".join(str(member.number) for member in checkpoint.members if not member.diverged) or "none"
        missing = "no policy" if number is None else f"no member {number}"
        raise EvopufferError(f"the checkpoint '{folder}' has {missing}; its saved members are: {saved}")
    winner = _winner_in(checkpoint) if number is None else None
    config, state = saved_config(checkpoint.config), checkpoint.run_state
    return read_policy(folder, policy_bytes(members[0], checkpoint.agent_spec, config, state, winner))


def _winner_in(checkpoint: Checkpoint) -> Winner | None:
    state = checkpoint.run_state
    generation = state.generation if state.winner_generation is None else state.winner_generation
    is_greedy = state.pick.winner.deterministic if state.pick else True
    return Winner(checkpoint.winner, generation, is_greedy, state.pick, has_file=False) if checkpoint.winner else None


def _run_policy(folder: Path, member: int | None) -> StoredPolicy:
    path = folder / (run_folder.WINNER if member is None else run_folder.member_file(member))
    if path.is_file():
        policy = read_policy(path)
        if member is None and _has_trained_since_winner(folder):
            warn(f"the run '{folder}' has trained on since this winner was picked; its members are newer")
        return policy
    run_folder.check_is_run(folder)
    if member is None and (folder / run_folder.SUMMARY).exists():
        raise EvopufferError(f"{path} is missing; resuming the run writes it again from the run's checkpoints")
    files = (folder / run_folder.MEMBERS).glob("*.safetensors")
    saved = sorted(int(file.stem) for file in files if file.stem.isdecimal())
    missing = "no winner, because it has not finished" if member is None else f"no member {member}"
    raise EvopufferError(
        f"the run '{folder}' has {missing}; its saved members are: {', '.join(map(str, saved)) or 'none'}"
    )


@contextmanager
def naming_working_directory(folder: Path) -> Iterator[None]:
    """Add the run's original working directory to an env's error, since the env may read files by relative paths.

    Secrets are masked in any error.
    """
    trained_in = run_folder.trained_in(run_of(folder))
    here = Path.cwd()
    note = f" (the run was trained in the folder '{trained_in}', and this is '{here}')"
    try:
        with redacting_errors():
            yield
    except (ConfigError, EnvError) as error:
        is_from_users_code = isinstance(error, EnvError) or error.__cause__ is not None
        if is_from_users_code and trained_in not in (None, here) and note not in str(error):
            error.args = (f"{error}{note}",)
        raise


def _origin(folder: Path) -> ReadFrom:
    folder = run_of(folder)
    outer = folder.resolve().parent
    return ReadFrom(outer if (outer / seed_folders.SEEDS).exists() else folder.resolve(), run_folder.trained_in(folder))


def _verified_config(folder: Path, saved: Mapping[str, Any] | None, changes: Changes) -> Config:
    """Check config.yaml against the checkpoint's config. They may differ only by what a resume has changed since."""
    path = folder / run_folder.CONFIG
    version = run_folder.format_of(folder)
    try:
        settings = yaml_reader.read_file(path).data
        if not isinstance(settings, dict):
            raise ConfigError("it holds no settings")
        config = saved_config(migrations.upgraded_run_config(settings, version))
    except ConfigError as error:
        if saved is None:
            raise ConfigError(f"{path} is damaged: {error}") from error
        warn(f"{path} is damaged or missing; the config in the newest checkpoint is used")
        return saved_config(saved)
    is_as_written = not migrations.needs_checksum("run", version) or checksums.is_intact(path.read_bytes())
    if saved is None:
        if not is_as_written:
            raise ConfigError(f"{path} does not match its checksum, and there is no checkpoint to compare it with")
        return config
    edits = [
        (key, before, now)
        for key, before, now in changed_keys(saved_config(saved), config)
        if not (is_as_written and may_change(key, before))
    ]
    for key, before, now in edits:
        if key not in changes:
            dotted = ".".join(key)
            hint = f"; --{dotted} changes it on a resume" if may_change(key, before) else ""
            raise ConfigError(
                f"{path} has been changed: {dotted} is {str(now)[:60]}, and the run was saved with {str(before)[:60]}. "
                f"Undo that, or delete the file to go on with the saved config{hint}"
            )
    # An edit that the caller also asks for is undone here, so that it is checked like any other change.
    return saved_config(saved) if edits else config


def _check_nothing_is_lost_by_restarting(folder: Path, config: Config) -> None:
    """Let a run with no checkpoint start again only if it was killed before its first checkpoint was due."""
    generations, *_ = (read_rows(folder / name) for name in (run_folder.GENERATIONS, *run_folder.LOGS))
    has_finished = (folder / run_folder.SUMMARY).exists() or (folder / run_folder.WINNER).exists()
    if has_finished or len(generations) > config.train.checkpoint_every:
        raise ConfigError(
            f"the run '{folder}' has results, but {folder / run_folder.CHECKPOINTS} holds no checkpoint to go on from; "
            f"to train it anew, give --config {folder / run_folder.CONFIG} and another --train.run_dir"
        )


def _check_no_checkpoint_is_missing(folder: Path, config: Config, generation: int) -> None:
    """Refuse to resume a finished run from an old checkpoint, which would overwrite later logs and members."""
    logged, finished = 0, 0
    with suppress(EvopufferError):
        logged = len(read_rows(folder / run_folder.GENERATIONS))
        finished = summary["generations"] if (summary := stored_summary(folder)) else 0
    if finished > generation and logged > generation + config.train.checkpoint_every:
        raise ConfigError(
            f"the run '{folder}' finished generation {finished}, but its newest checkpoint is of generation "
            f"{generation}; start a new run from it with --train.warm_start, or delete {run_folder.SUMMARY} "
            "to train the later generations again"
        )


def _with_winner_from_summary(folder: Path, state: RunState) -> RunState:
    """Recover the final pick from summary.json. It is all that a lost last checkpoint adds to the one before."""
    with suppress(EvopufferError):
        summary = stored_summary(folder)
        if summary and summary["generations"] == state.generation and not state.unfinished:
            won_in = summary["winner_generation"]
            ending = {
                "winner": summary["winner"],
                "winner_generation": won_in if won_in < state.generation else None,
                "evaluated_steps": summary["steps"] - state.trained_steps,
            }
            return state.model_copy(update=ending)
    return state


def _earlier_winner(folder: Path, store: CheckpointStore, newest: Checkpoint | None) -> Winner | None:
    path = folder / run_folder.WINNER
    if not (path.exists() or (folder / run_folder.SUMMARY).exists()):
        return None
    try:
        policy = read_policy(path)
        if newest and policy.agent_spec.difference(newest.agent_spec):
            raise EvopufferError(f"{path} is for other spaces than the run's")
        number, generation = policy.origin or migrations.winner_origin(stored_summary(folder))
    except EvopufferError as error:
        if (checkpoint := store.with_winner()) is None:
            raise EvopufferError(f"{error}; to go on without that winner, delete best/ and summary.json") from error
        warn(f"{error}; the winner is taken from its checkpoint")
        return _winner_in(checkpoint)
    return Winner(Member(number, policy.genes, policy.models), generation, policy.is_greedy, policy.pick)


def _has_trained_since_winner(folder: Path) -> bool:
    with suppress(OSError, EvopufferError):
        if summary := stored_summary(folder):
            return (folder / run_folder.GENERATIONS).read_bytes().count(b"\n") > summary["generations"]
    return False
