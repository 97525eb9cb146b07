"""The `Trainer`, which lets a program drive a run step by step. `train` and `resume` are built on it."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from evopuffer.callbacks import Callback, Episode, Generation, MemberState, StageChange, Update
from evopuffer.config.changes import by_key_path
from evopuffer.config.genes import valid_genes
from evopuffer.config.loading import ConfigSource
from evopuffer.config.names import user_path
from evopuffer.errors import ConfigError, EvopufferError
from evopuffer.networks.member import Member
from evopuffer.networks.policy import Policy
from evopuffer.pbt.fitness import Fitness
from evopuffer.report.run_log import metrics_row
from evopuffer.run import events
from evopuffer.run.loop import Loop
from evopuffer.runner import Resume, Run, open_run
from evopuffer.storage.configs import read_config

_STEP_ORDER = ("collect", "update", "log")


@dataclass(frozen=True)
class Result:
    """The outcome of a run. The run folder's summary.json has more detail."""

    run_dir: Path
    winner: int
    score: float
    """The winner's mean return, or mean `fitness.info_key`, over fresh episodes."""
    steps: int
    seconds: float
    stage: int | None
    """The curriculum stage on which the score was measured."""
    is_final_stage: bool
    """False if the run ended before the curriculum did."""


class Trainer:
    """An open run. Its envs are running and its folder is locked until `finish` or `close`."""

    _result: Result | None = None

    def __init__(
        self,
        config: ConfigSource | Resume,
        *,
        callbacks: Sequence[Callback] = (),
        quiet: bool = False,
        _is_driven: bool = True,
    ) -> None:
        """`_is_driven` is false for `train` and `resume`, whose caller can intervene only through callbacks."""
        source = config if isinstance(config, Resume) else read_config(config)
        callbacks = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise ConfigError(
                    f"a callback should be an instance of a subclass of evopuffer.Callback, not {callback!r}"
                )
        self._stack = ExitStack()
        self._run = self._stack.enter_context(open_run(source, quiet, watched=_is_driven or bool(callbacks)))
        self._is_open = True
        self._next_step = _STEP_ORDER[0]
        if loop := self._run.loop:
            # The references back are weak, so that a trainer that is dropped frees its folder at once.
            self._callbacks = _Callbacks(callbacks if self._run.is_main else [], weakref.ref(self), self._run)
            loop.observers.append(self._callbacks)
            loop.control.fitness_of = self._callbacks.fitness_of

    @classmethod
    def resume(
        cls,
        run_dir: str | os.PathLike[str],
        changes: Mapping[str, Any] | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        quiet: bool = False,
    ) -> Self:
        return cls(Resume(user_path(run_dir), by_key_path(changes)), callbacks=callbacks, quiet=quiet)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: Any) -> None:
        # Saving needs every process, and an exception may have reached only this one.
        if self._is_open and self._run.loop and (kind is None or self._run.is_alone):
            with self._guarded() as loop:
                _select_and_save(loop)
                loop.flush()
        self._release(kind, *exception)

    @property
    def running(self) -> bool:
        """Whether there is more to train."""
        loop = self._run.loop
        return self._is_open and loop is not None and (self._next_step != "collect" or loop.is_running)

    def collect(self) -> list[Episode]:
        """Take one rollout with every member, and return the episodes that ended in it.

        After a generation, this first carries out selection, so that genes set in between are not overwritten.
        """
        if not self.running:
            raise EvopufferError("the run is over; loop with `while trainer.running`")
        with self._step("collect") as loop:
            _select_and_save(loop)
            return loop.collect()

    def update(self) -> Update:
        """Train every member on the rollout that `collect` took."""
        with self._step("update") as loop:
            return loop.update()

    def log(self) -> Generation | None:
        """Show progress, and save if that is due. If a generation is complete, measure it, log it and return it."""
        with self._step("log") as loop:
            if not loop.end_rollout():
                return None
            event = loop.measure()
            generation = self._callbacks.generation(event) if event.members else None
            if not loop.is_running:
                _select_and_save(loop)
            return generation

    def generations(self) -> Iterator[Generation]:
        while self._is_open and self._run.loop:
            if self._next_step == "collect":
                # Selection tells every process of a `stop` in the caller's loop, so it precedes reading `running`.
                with self._guarded() as loop:
                    _select_and_save(loop)
                if not self.running:
                    return
                self.collect()
            if self._next_step == "update":
                self.update()
            if generation := self.log():
                yield generation

    def set_genes(self, member: int, **genes: float) -> None:
        """Set a member's genes from the next generation on, overriding whatever selection does to them."""
        living = self._loop.state.numbers
        horizons = self._run.config.horizons
        try:
            checked = valid_genes(genes)
            if member not in living:
                raise ValueError(f"there is no member {member}; the living ones are {living}")
            if checked.get("horizon", horizons[0]) not in horizons:
                raise ValueError(f"horizon can only be one of evolution.genes.horizon's values, {horizons}")
        except ValueError as error:
            raise ConfigError(f"set_genes: {error}") from None
        self._loop.override_genes(member, checked)

    def stop(self) -> None:
        """End after the rollout under way, with a winner. The run can still be resumed."""
        self._loop.control.wants_stop = True

    def finish(self) -> Result:
        """Pick and score the winner of what has been trained so far, and close the run."""
        if self._result is None:
            if self._is_open and self._run.loop:
                self.stop()
                for _ in self.generations():
                    pass
            if not self._is_open:
                raise EvopufferError("the trainer is closed; go on with Trainer.resume")
            with self._guarded() if self._run.loop else nullcontext():
                self._run.finish()
            self._release(None, None, None)
            self._result = _result_of(self._run)
        return self._result

    def close(self) -> None:
        """Close the run without picking a winner. It can be resumed from its last whole generation."""
        self.__exit__(None, None, None)

    def _release(self, *exception: Any) -> None:
        self._is_open = False
        self._stack.__exit__(*exception)

    @property
    def _loop(self) -> Loop:
        if not (self._is_open and self._run.loop):
            raise EvopufferError("the run is over, or its trainer is closed")
        return self._run.loop

    @contextmanager
    def _guarded(self) -> Iterator[Loop]:
        """Run the clock. A failure leaves the loop's state unknown, so it closes the run without saving."""
        loop = self._loop
        try:
            with loop.clock.running():
                yield loop
        except BaseException as error:
            self._release(type(error), error, error.__traceback__)
            raise

    @contextmanager
    def _step(self, name: str) -> Iterator[Loop]:
        if name != self._next_step:
            raise EvopufferError(f"{self._next_step}() comes next, not {name}(): the order is collect, update, log")
        with self._guarded() as loop:
            yield loop
        self._next_step = _STEP_ORDER[(_STEP_ORDER.index(name) + 1) % len(_STEP_ORDER)]


class _Callbacks(events.Observer):
    """Passes the loop's events on to a program's callbacks, in their public form."""

    def __init__(self, callbacks: Sequence[Callback], trainer: Callable[[], Any], run: Run) -> None:
        assert run.loop is not None
        self._callbacks, self._trainer = callbacks, trainer
        self._config, self._agent_spec = run.config, run.agent_spec
        self._state, self._templates = run.loop.state, run.loop.templates

    def on_episodes(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            for callback in self._callbacks:
                callback.on_episode(episode, self._trainer())

    def on_update(self, update: Update) -> None:
        for callback in self._callbacks:
            callback.on_update(update, self._trainer())

    def on_generation(self, event: events.Generation) -> None:
        for callback in self._callbacks:
            callback.on_generation(self.generation(event), self._trainer())

    def on_stage(self, event: StageChange) -> None:
        for callback in self._callbacks:
            callback.on_stage(event, self._trainer())

    def generation(self, event: events.Generation) -> Generation:
        reports = events.ranked(event.members)
        state = event.run_state
        members = [self._member_state(report.member, report.fitness) for report in reports]
        metrics = {
            report.member.number: metrics_row(event, report, self._config, self._agent_spec) for report in reports
        }
        return Generation(state.generation, state.steps, state.seconds, state.stage, members, metrics)

    def fitness_of(self, member: Member, measured: Fitness) -> Fitness | None:
        supplied = None
        for callback in self._callbacks:
            if (given := callback.fitness(self._member_state(member, supplied or measured))) is not None:
                scores = np.ravel(given)
                if scores.dtype.kind not in "biuf" or not scores.size or not all(map(math.isfinite, scores)):
                    raise EvopufferError(f"{type(callback).__name__}.fitness should give finite numbers, not {given!r}")
                scores = scores * float(self._config.fitness.sign)
                supplied = Fitness.of(scores.tolist()) if scores.size > 1 else Fitness(float(scores[0]), 0.0, 1)
        return supplied

    def _member_state(self, member: Member, fitness: Fitness) -> MemberState:
        stage = self._state.played_stage(self._config.curriculum)
        policy = partial(
            Policy,
            member.models,
            self._agent_spec,
            self._config.env,
            self._templates,
            stage,
            not self._config.agents.mixed_play,
        )
        return MemberState(member.number, self._config.fitness.sign * fitness.mean, dict(member.genes), policy)


def _select_and_save(loop: Loop) -> None:
    if loop.awaits_selection:
        loop.select()
        loop.save()


def _result_of(run: Run) -> Result:
    folder, summary = run.outcome
    stage = summary.get("stage")
    is_final_stage = summary["warning"] is None
    score = math.nan if summary["score"] is None else summary["score"]
    return Result(folder, summary["winner"], score, summary["steps"], summary["seconds"], stage, is_final_stage)
