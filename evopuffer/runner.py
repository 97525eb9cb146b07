"""Opens a new or resumed run on every process that takes part, and attaches its observers."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from evopuffer.config.arguments import receive_secrets, secrets_to_share
from evopuffer.config.changes import (
    Changes,
    for_resumed_run,
    keys_to_give_again,
    named_code,
    refuse_partial_sums,
    unused_settings,
    with_absolute_paths,
)
from evopuffer.config.loading import load_config
from evopuffer.config.names import note_passed, user_path
from evopuffer.config.resolver import resolve
from evopuffer.config.schema import Config
from evopuffer.config.secrets import redacting_errors
from evopuffer.envs.check import refuse_zero_sum_cooperation, warn_of_faults
from evopuffer.envs.kept import keeping_envs_open
from evopuffer.envs.lookup import Adapters, find_adapters, shared_instance
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.envs.vec_env import RankSlice
from evopuffer.errors import ConfigError, EvopufferError, Stopped, warn
from evopuffer.jit import announcing_compilation
from evopuffer.report.plots import plot_on_exit
from evopuffer.report.run_log import RunLog
from evopuffer.report.status import reporting
from evopuffer.report.terminal import LiveView, Terminal, text_console
from evopuffer.report.trackers import Trackers, check_trackers, log_in
from evopuffer.report.winner_history import write_history
from evopuffer.run.budget import Budget
from evopuffer.run.cluster import MAIN, Cluster
from evopuffer.run.control import CallbackControl, CheckpointSchedule, stop_requests
from evopuffer.run.devices import choose_device, gpus_in_use
from evopuffer.run.distributed import join_cluster
from evopuffer.run.env_facts import measure_env
from evopuffer.run.events import Start
from evopuffer.run.loop import Loop
from evopuffer.run.setup import budget_for, first_state, open_loop, rank_slice_of
from evopuffer.storage import run_folder
from evopuffer.storage.files import write_atomically
from evopuffer.storage.policy_file import read_policy, write_policy
from evopuffer.storage.state import RunState
from evopuffer.storage.store import Checkpoint
from evopuffer.storage.stored_run import (
    SUMMARY_REMEDY,
    StoredRun,
    Summary,
    check_code,
    naming_working_directory,
    read_run,
    stored_summary,
)
from evopuffer.text import escape_controls

_SILENT_START_SECONDS = 5


class Resume(NamedTuple):
    """A stored run to go on with."""

    folder: Path
    changes: Changes


class Run:
    """An open run. An env may change the working directory, so paths are resolved against `home`."""

    outcome: tuple[Path, Summary]
    """The run folder and its summary, which `finish` sets."""

    def __init__(self, cluster: Cluster, config: Config, agent_spec: AgentSpec, loop: Loop | None, home: Path) -> None:
        """`loop` is None if the run had already finished. `home` is the working directory at the start."""
        self.config, self.agent_spec, self.loop = config, agent_spec, loop
        self.is_main = cluster.is_main
        self.is_alone = cluster.size == 1
        self.folder: Path | None = None
        """The run folder as the user gave it, so relative to `home`. Only the main process has one."""
        self._cluster, self.home = cluster, home

    def finish(self) -> None:
        if self.loop:
            self.loop.finish()
        outcome = None
        if self.folder:
            if (summary := stored_summary(self.home / self.folder)) is None:
                raise EvopufferError(
                    f"the run has finished, but {self.folder / run_folder.SUMMARY} is missing; {SUMMARY_REMEDY}"
                )
            outcome = [str(self.folder), summary]
        name, main_summary = self._cluster.exchange(outcome)[MAIN]
        self.outcome = Path(name), main_summary


@contextmanager
def open_run(source: Config | Resume, quiet: bool, watched: bool) -> Iterator[Run]:
    """Open a run. `watched` says whether callbacks or a Trainer's caller may intervene in it.

    Only the main process reads the source and has a folder, so the others need no disk in common with it.
    """
    _register_code(source)
    resumed = source.folder if isinstance(source, Resume) else None
    with _in_cluster(quiet) as cluster, ExitStack() as stack:
        home, verbose = Path.cwd(), cluster.is_main and not quiet
        typed, stored = None, None
        if cluster.is_main:
            if isinstance(source, Resume):
                typed, stored = _read_stored(stack, source)
            else:
                typed = _checked_new(source)
            check_trackers(typed.log)
            if verbose:
                log_in(typed.log)
        checkpoint = stored.checkpoint if stored else None

        # Nothing is written until the envs and the learners have started.
        with (
            naming_working_directory(resumed) if resumed else nullcontext(),
            reporting("starting", partial(print, flush=True), _SILENT_START_SECONDS) if verbose else nullcontext(),
        ):
            config = _broadcast_config(cluster, resolve(typed, gpus=gpus_in_use(typed, cluster)) if typed else None)
            _, rank_slice = _divide_population(cluster, config, checkpoint)
            config, adapters = _open_env(stack, cluster, rank_slice, config, typed)
            # The population's default size depends on the env.
            state, rank_slice = _divide_population(cluster, config, checkpoint)
            budget = budget_for(config, adapters, state, cluster)
            if typed and not stored:
                refuse_zero_sum_cooperation(typed, config, adapters.training)
                warn_of_faults(config, adapters.training, len(rank_slice.positions))
            loop, start = None, None
            if state.winner is None or not budget.is_spent:
                # NumPy's products here are small: more threads would only spin, and round differently on each machine.
                stack.enter_context(threadpool_limits(1, "blas"))
                loop, start = stack.enter_context(open_loop(config, adapters, cluster, budget, stored))
            elif verbose:
                limit = _limit_reached(budget)
                print(escape_controls(f"the run '{resumed}' has already finished; to go on, raise --train.{limit}"))

        run = Run(cluster, config, adapters.training.agent_spec, loop, home)
        if cluster.is_main:
            run.folder = resumed or stack.enter_context(run_folder.claim(config, home))
            if stored:
                _restore_files(run, run.folder, stored)
        with _observed(run, cluster, start, stored, quiet, watched):
            yield run


def _register_code(source: Config | Resume) -> None:
    """Every process has to know the code that the caller has passed, though only the main one reads the source."""
    if isinstance(source, Resume):
        # Loading the changes gives their Python objects names.
        with suppress(ConfigError):
            load_config({"env": {"id": "unread"}}, source.changes)
    else:
        note_passed(named_code(source))


def _checked_new(typed: Config) -> Config:
    if typed.train.run_dir:
        # This check fails before the slow part of starting up. Claiming the folder checks again, under its lock.
        run_folder.check_is_free(user_path(typed.train.run_dir))
    refuse_partial_sums(typed)
    for warning in unused_settings(typed):
        warn(warning)
    return with_absolute_paths(typed)


def _read_stored(stack: ExitStack, resume: Resume) -> tuple[Config, StoredRun]:
    """Lock the run's folder until `stack` closes, and return its settings with the changes, and what it has stored."""
    run_folder.check_is_run(resume.folder)
    stack.enter_context(run_folder.hold(resume.folder.absolute()))
    stored = read_run(resume.folder, resume.changes)
    config = for_resumed_run(stored.config, resume.changes)
    # The expert is asked only before the first checkpoint.
    check_code(resume.folder, config, unused_sections=["imitation"] if stored.checkpoint else [])
    return config, stored


@contextmanager
def _in_cluster(quiet: bool) -> Iterator[Cluster]:
    with (
        redacting_errors(),
        chdir(Path.cwd()),
        join_cluster() as cluster,
        announcing_compilation() if cluster.is_main and not quiet else nullcontext(),
    ):
        yield cluster


def _open_env(
    stack: ExitStack, cluster: Cluster, rank_slice: RankSlice, unmeasured: Config, typed: Config | None
) -> tuple[Config, Adapters]:
    """Find the env, and return the settings that follow from its facts. Only the main process has `typed`."""
    if rank_slice.positions:
        stack.enter_context(keeping_envs_open(unmeasured))
    device = choose_device(unmeasured, cluster, {}).name if unmeasured.env.is_on_device else "cpu"
    instance = stack.enter_context(shared_instance(unmeasured.env, len(rank_slice.positions), device))
    find = partial(find_adapters, index=rank_slice.first_index(unmeasured.env), instance=instance)
    adapters = find(unmeasured)

    measured = None
    if typed:
        facts = measure_env(typed, adapters.training, find, cluster)
        resolve_with = partial(resolve, typed, gpus=gpus_in_use(typed, cluster))
        measured = resolve_with(facts)
        envs, asked = measured.env.num_envs, resolve_with(replace(facts, envs_per_instance=1)).env.num_envs
        if envs != asked:
            warn(f"these envs come {facts.envs_per_instance} at a time, so env.num_envs is {envs} and not {asked}")
    config = _broadcast_config(cluster, measured)
    if config.env.fixed_action_scale != unmeasured.env.fixed_action_scale:
        adapters = find(config)
    if config.env.workers != 0 and not adapters.training.compiled:
        # PyTorch's idle threads would spin on cores that the workers need. It reads this when it is imported.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return config, adapters


def _limit_reached(budget: Budget) -> str:
    limits = {"target": "target_fitness", "time": "max_seconds", "plateau": "stop_after_plateau"}
    return limits.get(budget.ending, "total_steps")


def _restore_files(run: Run, folder: Path, stored: StoredRun) -> None:
    """Restore from the checkpoint any damaged or missing file that further training would not write anyway."""
    if not (checkpoint := stored.checkpoint):
        return
    folder = run.home / folder
    config = run.config
    if run.loop is None:
        for name, content in stored.logs.items():
            if not (folder / name).is_file() or (folder / name).read_bytes() != content:
                write_atomically(folder / name, content)
        if not (folder / run_folder.CONFIG).is_file():
            run_folder.write_config(folder, stored.config, run.home)
        for member in checkpoint.members:
            path = folder / run_folder.member_file(member.number)
            try:
                read_policy(path)
            except EvopufferError as error:
                if not member.diverged:
                    warn(f"{error}; it is restored from the checkpoint")
                    write_policy(path, member, run.agent_spec, config, checkpoint.run_state)
    # An earlier release saved secrets in best/, which W&B is sent, and which stays as it is if its winner wins again.
    may_hold_secrets = run.loop is not None and bool(keys_to_give_again(config))
    if (winner := stored.winner) and (may_hold_secrets or not winner.has_file):
        write_policy(folder / run_folder.WINNER, winner.member, run.agent_spec, config, checkpoint.run_state, winner)
        write_history(folder, stored.logs, config, winner.member, winner.generation, run.agent_spec)


@contextmanager
def _observed(
    run: Run, cluster: Cluster, start: Start | None, stored: StoredRun | None, quiet: bool, watched: bool
) -> Iterator[None]:
    """Attach signals, the run's files, trackers and the terminal to a loop that has started."""
    if not (run.loop and start):
        yield
        return
    config, loop = run.config, run.loop
    with ExitStack() as stack:
        request = stack.enter_context(stop_requests())
        observers = loop.observers
        loop.clock.urgent_signal = request.urgent_signal
        if run.folder:
            folder = run.home / run.folder
            generation = loop.state.generation
            observers.append(RunLog(folder, config, run.agent_spec, start, stored, run.home))
            observers.append(stack.enter_context(Trackers(folder, config.log, generation, quiet)))
            stack.enter_context(plot_on_exit(folder))
            if not quiet:
                console = text_console()
                view = LiveView if console.is_terminal and not console.is_dumb_terminal else Terminal
                terminal = stack.enter_context(closing(view(console, run.home, run.folder, config, loop.clock)))
                terminal.introduce(run.agent_spec, start, loop.state, stored is not None)
                observers.append(terminal)
        checkpoints = CheckpointSchedule(config.train, cluster, request)
        # Trackers get points within a generation, from the events that callbacks get.
        control = CallbackControl(cluster, watched or bool(config.log.trackers))
        loop.attach(checkpoints, control, stored.winner if stored else None)
        try:
            yield
        except Stopped as stop:
            stop.folder = run.folder
            raise
    if request.signal:
        # It came after the loop's last check. Whatever the program or `--seeds` would start next must not start.
        late = Stopped(request.signal, agreed=True)
        late.folder = run.folder
        raise late


def _broadcast_config(cluster: Cluster, config: Config | None) -> Config:
    """Return the main process's settings. The others pass None."""
    message = [config.model_dump(mode="json"), secrets_to_share(config.model_dump())] if config else None
    settings, secrets = cluster.exchange(message)[MAIN]
    receive_secrets(secrets)
    return Config.model_validate(settings)


def _divide_population(cluster: Cluster, config: Config, checkpoint: Checkpoint | None) -> tuple[RunState, RankSlice]:
    """Return the run's state, and this process's members. Only the main process has the checkpoint."""
    own = checkpoint.run_state if checkpoint else first_state(config)
    state = RunState.model_validate(cluster.exchange(own.to_json() if cluster.is_main else None)[MAIN])
    cluster.divide(config.population.islands(len(state.numbers)))
    return state, rank_slice_of(cluster, len(state.numbers))
