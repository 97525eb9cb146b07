"""A vector env of one ordinary env, on which an expert, a baseline or a recording gets the guards of training."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from evopuffer.clock import Clock
from evopuffer.config.schema import Config
from evopuffer.config.sections import EnvConfig, EvaluationConfig
from evopuffer.envs.adapters.single import Call, CallLog, SingleEnvAdapter
from evopuffer.envs.buffers import EnvAdapter, Rows
from evopuffer.envs.episodes import Scoring
from evopuffer.envs.kept import kept_envs
from evopuffer.envs.lookup import Adapters
from evopuffer.envs.rules import Rule
from evopuffer.envs.vec_env import BufferGroup, RankSlice, VecEnv
from evopuffer.envs.workers import can_be_sent
from evopuffer.machine import usable_cores


class Recording(Protocol):
    """Gets every reset and step of the env, in the trainer's process."""

    has_frames: bool

    def add(self, call: Call) -> None: ...

    def drop_episode(self) -> None:
        """Hear that the episode under way was lost with a failed worker."""


class _RecordedVecEnv(VecEnv):
    def __init__(self, log: CallLog, recording: Recording, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._log, self._recording = log, recording

    def wait(self, buffer_group: BufferGroup) -> Rows | None:
        dropped = super().wait(buffer_group)
        calls = self._log.take()
        if dropped is not None:
            self._recording.drop_episode()
            calls = calls[-1:]
        for call in calls:
            self._recording.add(call)
        return dropped


@contextmanager
def open_single_env(
    config: Config,
    adapter: EnvAdapter,
    clock: Clock,
    scorings: Sequence[Scoring],
    rule: Rule | None = None,
    recording: Recording | None = None,
) -> Iterator[VecEnv]:
    """Yield a vector env whose `evaluation` rows are one env. A rule that keeps state then sees whole episodes."""
    with ExitStack() as stack:
        log = None
        new_vec_env: Callable[..., VecEnv] = VecEnv
        if recording:
            log = CallLog(Path(stack.enter_context(tempfile.TemporaryDirectory()), "calls"), recording.has_frames)
            log.path.touch()
            new_vec_env = partial(_RecordedVecEnv, log, recording)
        single = SingleEnvAdapter(adapter, rule, log)
        workers = int(_runs_in_worker(config.env, adapter, rule))
        counts = {"num_envs": 1, "surplus_envs": 0, "workers": workers, "evaluation": EvaluationConfig(num_envs=0)}
        config = config.model_copy(update={"env": config.env.model_copy(update=counts)})
        was_keeping = kept_envs.is_keeping
        vec_env = new_vec_env(
            config, Adapters(single, single), RankSlice(range(1), 1), len(usable_cores()), clock, scorings=scorings
        )
        stack.enter_context(closing(vec_env))
        # Other envs are opened after this one, and still need the servers that start-up has kept.
        kept_envs.is_keeping = was_keeping
        yield vec_env


def _runs_in_worker(config: EnvConfig, adapter: EnvAdapter, rule: Rule | None) -> bool:
    """One env gains no speed from a worker. It gets one because only then can its crash be reported."""
    if kept_envs.indices or config.is_on_device:
        return False
    if config.workers != "auto" or config.least_workers:
        return config.workers != 0
    # A function that was given as an object may close over its caller's variables, which a worker would only copy.
    return not (adapter.compiled or (rule and rule.is_object)) and can_be_sent((adapter, rule))
