"""The generation loop. Its five steps are collect, update, measure, select and save.

    while loop.is_running:
        loop.collect()
        loop.update()
        if loop.end_rollout():    # The generation has had its rollouts.
            loop.measure()
            loop.select()
            loop.save()
    loop.finish()

trainer.py drives it in that order. Every process runs the loop in step and keeps the same RunState, to which only this
file writes. The main process alone has observers, and holds the other processes' members between generations.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from evopuffer.callbacks import Episode, StageChange, Update
from evopuffer.config.schema import Config
from evopuffer.curriculum import STAGE_MOVES, Gate, GateState, Verdict
from evopuffer.errors import EvopufferError, Stopped
from evopuffer.networks.member import Member
from evopuffer.networks.spec import Templates
from evopuffer.pbt.fitness import Fitness, ranking
from evopuffer.pbt.islands import SearchState
from evopuffer.pbt.mutation import CalibrationBatches, relative_cost
from evopuffer.pbt.strategies import strategy_for
from evopuffer.pbt.strategy import History, next_population
from evopuffer.ppo.objective import settings_at
from evopuffer.run import events
from evopuffer.run.budget import Budget
from evopuffer.run.control import CallbackControl, CheckpointSchedule, Decision
from evopuffer.run.distributed import MAIN, Cluster, exchange_by_member, gather, scatter
from evopuffer.run.final_evaluation import TIME_FRACTION, FinalEvaluation
from evopuffer.run.league import League
from evopuffer.run.rank_trainer import Measurement, RankTrainer, TrainingSummary
from evopuffer.storage.policy_file import Winner
from evopuffer.storage.state import BestGeneration, OpenGeneration, PoolEntry, RunState


class _Measured(NamedTuple):
    """A generation that has been measured, and awaits selection."""

    fitness: dict[int, Fitness]
    calibration: dict[int, CalibrationBatches]
    verdict: Verdict
    is_stale: bool
    earlier: Sequence[Member]


class Loop:
    def __init__(
        self,
        config: Config,
        templates: Templates,
        cluster: Cluster,
        budget: Budget,
        members: Sequence[Member],
        kept: Mapping[str, Member],
        trainer: RankTrainer,
        league: League | None,
    ) -> None:
        self.state, self.templates, self.clock = budget.run_state, templates, trainer.vec_env.clock
        self._config, self._cluster, self._budget = config, cluster, budget
        self._trainer, self._league = trainer, league
        self._everyone = list(members)
        self._kept = {role: member for role, member in kept.items() if role != "winner"}
        """The main process keeps these earlier policies for the final pick, by their Origin."""
        self._strategy = strategy_for(config)
        self._gate = Gate(config.curriculum)
        self._final = FinalEvaluation(config, cluster, budget, trainer, league)
        self._earlier_restarts = self.state.worker_restarts
        self._measured: _Measured | None = None
        self._env_fitness: dict[int, Fitness] = {}
        """The last generation's fitness as the env gave it, whatever a callback has put in its place."""
        self._unsaved: events.Save | None = None
        self.observers: list[events.Observer] = []
        if league and not self.state.pool:
            # Ratings count from the first member of the initial population.
            self.state.pool, league.pool = [PoolEntry(generation=0, rating=0)], self._everyone[:1]
        self._begin_generation(resets_envs=self.state.numbers)

    def attach(self, checkpoints: CheckpointSchedule, control: CallbackControl, earlier: Winner | None) -> None:
        """`earlier` is the winner of an earlier ending of this run. Only the main process has it."""
        self._checkpoints, self.control, self._earlier_winner = checkpoints, control, earlier

    @property
    def is_running(self) -> bool:
        """Whether another rollout is to come, once any selection that is due has been made."""
        state, budget = self.state, self._budget
        if self._measured and self._cluster.size == 1 and self.control.wants_stop:
            return False
        size = budget.next_size(len(state.numbers)) if self._measured and state.fitness else len(state.numbers)
        return bool(state.unfinished or budget.rollouts(size))

    @property
    def awaits_selection(self) -> bool:
        return self._measured is not None

    def override_genes(self, member: int, genes: Mapping[str, float]) -> None:
        self.state.gene_overrides.setdefault(member, {}).update(genes)

    def collect(self) -> list[Episode]:
        """Take one rollout with every member. If a program is watching, return the episodes that ended in it."""
        state, budget, size = self.state, self._budget, len(self.state.numbers)
        if state.unfinished is None:
            state.unfinished = OpenGeneration(rollouts=budget.rollouts(size), began=state.seconds)
        state.winner = state.winner_generation = state.pick = None
        state.averages = []
        self._progress = budget.schedule_progress
        # A run that was interrupted while it measured fitness resumes here, and may have spent its budget already.
        deadline = budget.training_deadline if budget.can_afford_rollout(size) else -math.inf
        self.clock.begin(f"training generation {state.generation + 1}", state.steps, deadline)
        if self._trainer.members:
            self._trainer.training.collect(self._progress)
        if not self.control.is_watched:
            return []
        ended = exchange_by_member(self._cluster, self._trainer.ended_episodes() if self._trainer.members else {})
        episodes = [Episode(number, *fields) for number, member_episodes in ended.items() for fields in member_episodes]
        for observer in self.observers:
            observer.on_episodes(episodes)
        return episodes

    def update(self) -> Update:
        """Train every member on the rollout. The statistics are gathered only if a program is watching."""
        state, generation, steps = self.state, self._open_generation, self._config.rollout_steps
        trained = self._trainer.training.update(self._progress, generation.rollouts) if self._trainer.members else {}
        for number, (sums, taken) in trained.items():
            generation.statistic_sums[number] = np.add(sums, generation.statistic_sums.get(number, 0)).tolist()
            generation.idle_steps[number] = generation.idle_steps.get(number, 0) + steps - taken
        with self.clock.timing("learning"):
            self._trainer.training.add_env_statistics(state.env_statistics)
        generation.done += 1
        state.trained_steps += len(state.numbers) * steps
        shared = exchange_by_member(self._cluster, trained) if self.control.is_watched else {}
        result = Update(state.steps, {number: events.statistics_of(sums) for number, (sums, _) in shared.items()})
        for observer in self.observers:
            observer.on_update(result)
        return result

    def end_rollout(self) -> bool:
        """Return whether the generation has had all of its rollouts. If not, save or stop where that is due."""
        state, budget, generation, clock = self.state, self._budget, self._open_generation, self.clock
        for observer in self.observers:
            observer.on_progress(state.steps, clock.seconds)
        steps = state.trained_steps - sum(generation.idle_steps.values())
        step_seconds = (clock.profile["env"] + clock.profile["inference"]) / steps if steps > 0 else None
        decision = self._checkpoints.after_rollout(clock.seconds, step_seconds)
        if decision.seconds is not None:
            state.seconds, state.step_seconds = decision.seconds, decision.step_seconds
            if not self._cluster.is_main:
                clock.set(decision.seconds)
        budget.is_stopped = self.control.agree_to_stop()
        if budget.is_generation_done(generation, len(state.numbers)) and not self._waits_for_episodes():
            return True
        self._save_in_generation(decision)
        return False

    def measure(self) -> events.Generation:
        """End the generation: measure and report each member's fitness, read the gate, and try the target."""
        state, generation, earlier = self.state, self._open_generation, self._everyone
        with self.clock.timing("evolution"):
            own_members, calibration = self._trainer.training.snapshot()
            self._everyone, calibration = gather(self._cluster, own_members, calibration)
        is_stale = self._config.pools and self._lacks_episodes()
        with self.clock.timing("evaluation"):
            self._env_fitness, measurements = self._measure_fitness(own_members)
            supplied = self.control.supplied_fitness(self._everyone, self._env_fitness)
        fitness = self._env_fitness | supplied

        self._exchange_statistics()
        means = exchange_by_member(self._cluster, self._trainer.training_means() if own_members else {})
        state.generation += 1
        state.unfinished = None
        state.fitness = {number: fitness[number].mean for number in ranking(fitness) if fitness[number].known}
        state.fitness_is_from_callback = bool(supplied)
        if state.fitness and not (is_stale and not supplied):
            self._keep_if_best(earlier)
        state.evaluated_steps += sum(measurement.evaluation_steps for measurement in measurements.values())
        # Padding is refunded to the budget only now, so that the moment of a checkpoint changes no schedule.
        state.trained_steps -= sum(generation.idle_steps.values())
        state.worker_restarts = self._earlier_restarts + sum(self._cluster.exchange(self._trainer.vec_env.restarts))
        if self._league and state.fitness:
            state.pool = self._league.admit(fitness, self._everyone)
        gate_scores = {number: measured.gate_scores for number, measured in measurements.items() if measured.scores}
        state.gate, reading = self._gate.read(state.gate, state.stage, state.steps, gate_scores)
        if reading and self._config.fitness.minimize and not self._config.curriculum.info_key:
            # Such a gate has no thresholds, and only shows the cost.
            reading = replace(reading, mean=-reading.mean, lower_bound=math.nan)

        reports = [
            self._report(member, fitness, measurements, generation, means[member.number]) for member in self._everyone
        ]
        event = events.Generation(self._copy_of_state(), self._budget.schedule_progress, reports, reading)
        for observer in self.observers:
            observer.on_generation(event)
        # A member that has been evaluated without getting a score ran out of time, and has not diverged.
        if not state.fitness and not any(measurement.evaluation_steps for measurement in measurements.values()):
            raise EvopufferError(
                f"every member diverged in generation {state.generation} (NaN or inf in its update); "
                + _divergence_advice(self._config)
            )
        self._measured = _Measured(
            fitness, calibration, reading.verdict if reading else "stay", is_stale and not supplied, earlier
        )
        if self._gate.is_final(state.stage):
            self._try_target()
        self._agree_on_stop()
        return event

    def select(self) -> None:
        """Make the next generation by the strategy's plan, unless the run is over, and hand out its members."""
        assert self._measured is not None
        state, env, size = self.state, self._config.env, len(self.state.numbers)
        self._agree_on_stop()
        self.clock.begin("selecting and mutating", state.steps)
        resets_envs: Collection[int] = ()
        if state.fitness and self.is_running:
            with self.clock.timing("evolution"):
                resets_envs = self._replace_members(self._measured)
            has_moved = self._move_stage(self._measured.verdict)
            # A smaller population is dealt out anew, and live envs do not travel, so even one process resets them all.
            resets_envs = state.numbers if has_moved or len(state.numbers) < size else resets_envs
        elif state.fitness and not self._budget.has_reached_target:
            plan = self._strategy.final_plan(self._history(self._measured)) if self._cluster.is_main else None
            outline = plan and [plan.leader, [list(weights.items()) for weights in plan.averages]]
            state.leader, averages = self._cluster.exchange(outline)[MAIN]
            state.averages = list(map(dict, averages))
        self._measured = None
        resets_all = env.reset_each_generation or env.evaluates_on_training_envs
        self._resets_envs = state.numbers if resets_all else resets_envs

    def save(self) -> None:
        """Save the new generation if a checkpoint is due, stop if a signal has come, and otherwise begin it."""
        self._unsaved = self._saveable(self._everyone)
        decision = self._checkpoints.after_generation(self.state.generation)
        self._carry_out(Decision(decision.save or not self.is_running, decision.signal))
        self._begin_generation(self._resets_envs)

    def flush(self) -> None:
        """Save the last whole generation, if that has not been done."""
        self._carry_out(Decision(save=True))

    def finish(self) -> None:
        """Pick the winner, save it, and then score it."""
        state, vec_env = self.state, self._trainer.vec_env
        restarts_before, ending, winner = vec_env.restarts, self._budget.ending, None
        with self.clock.timing("evaluation"):
            if self._cluster.is_main:
                winner = self._final.pick(self._everyone, self._kept, self._earlier_winner, self.control.fitness_of)
            # The state from before the pick is on disk, so a resume comes back to this point.
            if signal := self._interruption():
                raise Stopped(signal, agreed=True)
            if not (winner and winner.pick):
                return
            state.winner, state.pick = winner.member.number, winner.pick
            state.winner_generation = winner.generation if winner.generation < state.generation else None
            for observer in self.observers:
                observer.on_winner(winner, state)
            played = self._final.score(winner)
        if self.clock.interruption:
            raise Stopped(self.clock.interruption)
        state.worker_restarts += vec_env.restarts - restarts_before
        score = Fitness.of(played.returns, state.least_variance(self._config.fitness.info_key))
        fitness = self._env_fitness[ranking(self._env_fitness)[0]] if self._env_fitness else None
        event = events.Finish(self._copy_of_state(), ending, winner, winner.pick, played, score, fitness)
        for observer in self.observers:
            observer.on_finish(event)
        # This save comes last, so that a checkpoint with a winner means that the results are on disk.
        self._kept["winner"] = winner.member
        self._unsaved = replace(self._saveable(self._everyone), run_state=event.run_state)
        self.flush()

    @property
    def _open_generation(self) -> OpenGeneration:
        assert self.state.unfinished is not None
        return self.state.unfinished

    def _begin_generation(self, resets_envs: Collection[int]) -> None:
        with self.clock.timing("evolution"):
            self._trainer.training.begin_generation(
                scatter(self._cluster, self._everyone),
                [i.numbers for i in self.state.search.islands] or [self.state.numbers],
            )
            if self._league:
                self._league.begin_generation(self._everyone)
        if self._trainer.members:
            with self.clock.timing("env"):
                self._trainer.training.reset_envs(resets_envs)

    def _keep_if_best(self, earlier: Sequence[Member]) -> None:
        state = self.state
        # Pooled members play much alike, so their mean has less noise than the best of them.
        fitness = fmean(state.fitness.values()) if self._config.pools else max(state.fitness.values())
        if not state.best or fitness >= state.best.fitness:
            state.best = BestGeneration(generation=state.generation, fitness=fitness)
            if self._cluster.is_main:
                position = state.numbers.index(next(iter(state.fitness)))
                self._kept |= {"best": self._everyone[position], "before_best": earlier[position]}

    def _waits_for_episodes(self) -> bool:
        """Training on until every env has ended an episode costs as many steps as evaluating, and learns from them."""
        may_wait = self._budget.can_prolong(self._open_generation, len(self.state.numbers))
        return may_wait and not self._config.evolution.schedule and self._lacks_episodes()

    def _lacks_episodes(self) -> bool:
        if self._config.fitness.source != "training":
            return False
        trainer = self._trainer
        return any(self._cluster.exchange(bool(trainer.members) and trainer.awaits_episodes(self._budget.episode_cap)))

    def _measure_fitness(self, own_members: Sequence[Member]) -> tuple[dict[int, Fitness], dict[int, Measurement]]:
        state, budget, clock = self.state, self._budget, self.clock
        summary = self._trainer.training_summary() if own_members else TrainingSummary()
        summaries = [TrainingSummary(*fields) for fields in self._cluster.exchange(summary)]
        state.has_seen_reward |= any(summary.has_reward for summary in summaries)
        if len(first_scores := [score for summary in summaries for score in summary.first_scores]) > 1:
            state.first_episodes = astuple(Fitness.of(first_scores))
        lengths = [(summary.longest_ended, summary.longest_unfinished) for summary in summaries]
        self._record_lengths(lengths)

        quota = budget.for_fitness(len(state.numbers))
        steps = state.steps - sum(self._open_generation.idle_steps.values())
        clock.begin("measuring fitness", steps, budget.evaluation_deadline(clock.seconds, TIME_FRACTION))
        if self._league and self._config.agents.is_rated:
            fitness, measurements = self._league.rate(self._everyone, own_members, quota)
        else:
            results = self._trainer.measure(own_members, quota, budget.episode_cap) if own_members else {}
            measurements = {n: Measurement(*fields) for n, fields in exchange_by_member(self._cluster, results).items()}
            least_variance = state.least_variance(self._config.fitness.info_key)
            fitness = {number: Fitness.of(measured.scores, least_variance) for number, measured in measurements.items()}
        if signal := self._interruption():
            self._save_in_generation(Decision(save=True, signal=signal))
        self._record_lengths(lengths + [(m.longest_ended, m.longest_capped) for m in measurements.values()])
        state.seconds = max(self._cluster.exchange(clock.seconds))
        return fitness, measurements

    def _record_lengths(self, lengths: Sequence[tuple[int, int]]) -> None:
        """Each pair is the length of a longest episode that ended, and of one that was cut off or is still going."""
        state, (ended, unfinished) = self.state, map(max, zip(*lengths, strict=True))
        state.recent_episode = max(ended, unfinished) if ended else 0
        if ended or state.longest_episode:
            state.longest_episode = max(state.longest_episode, ended, unfinished)

    def _report(
        self,
        member: Member,
        fitness: Mapping[int, Fitness],
        measurements: Mapping[int, Measurement],
        generation: OpenGeneration,
        training_means: Mapping[str, float],
    ) -> events.MemberReport:
        config, measurement = self._config.ppo, measurements[member.number]
        return events.MemberReport(
            member,
            fitness[member.number],
            measurement.evaluation_episodes,
            measurement.capped,
            settings_at(config.with_genes(member.genes), self._progress),
            relative_cost(member, config, self.templates),
            generation.statistic_sums[member.number],
            measurement.group_returns,
            measurement.info,
            training_means,
        )

    def _try_target(self) -> None:
        state, best = self.state, ranking(self._env_fitness)[0]
        with self.clock.timing("evaluation"):
            state.target_lower_bound, steps = self._final.try_target(best, self._env_fitness[best], self._everyone)
        state.evaluated_steps += steps
        if state.target_lower_bound is not None:
            state.leader = best
        # A run that has to resume exactly is not saved after a signal has cut the target's confirmation short.
        if self._config.env.reset_each_generation and (signal := self._interruption()):
            raise Stopped(signal, agreed=True)

    def _agree_on_stop(self) -> None:
        """Record a callback's request to stop as the run's ending, unless the budget is spent anyway."""
        budget = self._budget
        budget.is_stopped = False
        budget.is_stopped = self.control.agree_to_stop() and budget.rollouts(len(self.state.numbers)) > 0

    def _history(self, measured: _Measured) -> History:
        state, members = self.state, {member.number: member for member in self._everyone}
        return History(
            members,
            measured.fitness,
            self.templates,
            state.generation,
            next_size=self._budget.next_size(len(members)),
            schedule_progress=self._budget.schedule_progress,
            leader=state.leader,
            births=state.births,
            last_birth=state.last_birth,
            changes_made=state.changes_made,
            search=state.search,
            is_stale=measured.is_stale,
            steps=state.steps,
            earlier={member.number: member for member in measured.earlier},
        )

    def _replace_members(self, measured: _Measured) -> list[int]:
        """The main process asks the strategy and makes the children. All return the members whose envs are reset."""
        state, outline = self.state, None
        if self._cluster.is_main:
            history = self._history(measured)
            plan = self._strategy.next(history)
            self._everyone, births = next_population(
                plan, history, measured.calibration, state.gene_overrides, self._config
            )
            dropped = [member for number, member in history.members.items() if number not in plan.survivors]
            event = events.Selection(births, dropped)
            for observer in self.observers:
                observer.on_selection(event)
            outline = [plan.survivors, plan.leader, plan.changes_made, plan.search.model_dump(by_alias=True)]
            outline += [list(plan.children), list(plan.children if plan.resets_envs is None else plan.resets_envs)]
        outline = self._cluster.exchange(outline)[MAIN]
        state.numbers, state.leader, state.changes_made, search, children, resets_envs = outline
        state.search = SearchState.model_validate(search)
        state.births += len(children)
        state.last_birth = state.generation if children else state.last_birth
        state.fitness = {n: mean for n, mean in state.fitness.items() if n in state.numbers and n not in children}
        state.gate, state.gene_overrides = state.gate.without(children), {}
        return resets_envs

    def _move_stage(self, verdict: Verdict) -> bool:
        """Nothing that was measured on one stage is carried to another."""
        state = self.state
        if not STAGE_MOVES[verdict]:
            return False
        state.stage += STAGE_MOVES[verdict]
        state.gate, state.fitness = GateState(entered=state.steps), {}
        state.env_statistics, state.best = {}, None
        state.search.evidence = dict.fromkeys(state.search.evidence, 0.0)
        for observer in self.observers:
            observer.on_stage(StageChange(state.stage, verdict))
        return True

    def _save_in_generation(self, decision: Decision) -> None:
        # A run that has to resume exactly is saved only between generations, where no episode is in flight.
        if decision.save and not self._config.env.reset_each_generation:
            with self.clock.timing("saving"):
                self._exchange_statistics()
                everyone, _ = gather(self._cluster, self._trainer.training.snapshot()[0], {})
            self._unsaved = self._saveable(everyone)
        self._carry_out(decision)

    def _carry_out(self, decision: Decision) -> None:
        if decision.save and self._unsaved:
            with self.clock.timing("saving"):
                for observer in self.observers:
                    observer.on_save(self._unsaved)
            self._unsaved = None
            self._checkpoints.note_saved()
        if decision.signal:
            raise Stopped(decision.signal, agreed=True)

    def _interruption(self) -> int:
        """Return the signal that has cut a rollout or an evaluation short on any process, or 0."""
        return max(self._cluster.exchange(self.clock.interruption))

    def _exchange_statistics(self) -> None:
        generation, numbers = self._open_generation, [member.number for member in self._trainer.members]
        own_statistics = {
            number: (generation.statistic_sums[number], generation.idle_steps[number]) for number in numbers
        }
        shared = exchange_by_member(self._cluster, own_statistics)
        generation.statistic_sums = {number: sums for number, (sums, _) in shared.items()}
        generation.idle_steps = {number: steps for number, (_, steps) in shared.items()}

    def _saveable(self, members: Sequence[Member]) -> events.Save:
        return events.Save(
            self._copy_of_state(), members, list(self._league.pool) if self._league else [], dict(self._kept)
        )

    def _copy_of_state(self) -> RunState:
        now = {"seconds": self.clock.seconds, "profile": dict(self.clock.profile)}
        return self.state.model_copy(update=now, deep=True)


def _divergence_advice(config: Config) -> str:
    if config.train.extra_loss:
        return "train.extra_loss is the likely cause, so check that its value and its gradient are finite"
    is_normalized = config.ppo.normalize_observations and config.ppo.normalize_rewards
    return "lower ppo.learning_rate" + ("" if is_normalized else ", or turn normalization on")
