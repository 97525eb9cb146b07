"""The generation loop. Its five steps are collect, update, measure, select and save.

    while loop.is_running:
        loop.collect()
        loop.update()
        if loop.end_rollout():    # The generation has had its rollouts.
            loop.measure()
            loop.select()
            loop.save()
    loop.finish()

trainer.py drives it in that order, on every process in step. Each process trains and measures its own members. The main
process alone judges them, selects and has observers, and then sends the others its RunState and their new members.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from evopuffer.callbacks import Episode, Update
from evopuffer.config.schema import Config
from evopuffer.envs.episodes import RETURN, known_means
from evopuffer.errors import EvopufferError, Stopped
from evopuffer.networks.member import Member
from evopuffer.networks.spec import Templates
from evopuffer.pbt.constraints import costs_in, less_violations, violation_rates
from evopuffer.pbt.fitness import Fitness, ranking
from evopuffer.pbt.mutation import CalibrationBatches, relative_cost
from evopuffer.pbt.plan import Measured
from evopuffer.ppo.objective import settings_at
from evopuffer.ppo.rollout import Trajectory
from evopuffer.run import events
from evopuffer.run.budget import Budget
from evopuffer.run.cluster import MAIN, Cluster
from evopuffer.run.control import CallbackControl, CheckpointSchedule, Decision
from evopuffer.run.distributed import exchange_by_member, gather, gather_steps, scatter
from evopuffer.run.final_evaluation import FinalEvaluation
from evopuffer.run.league import League
from evopuffer.run.measuring import FitnessMeter, Measurements
from evopuffer.run.population import Population
from evopuffer.run.stages import Stages
from evopuffer.run.training import Training
from evopuffer.run.validation import Validator
from evopuffer.storage.policy_file import Winner
from evopuffer.storage.state import OpenGeneration, RunState


class Loop:
    def __init__(
        self,
        config: Config,
        templates: Templates,
        cluster: Cluster,
        budget: Budget,
        population: Population,
        training: Training,
        league: League | None,
    ) -> None:
        self.state, self.templates, self.clock = budget.run_state, templates, training.vec_env.clock
        self.observers: list[events.Observer] = []
        self.awaits_selection = False
        self._config, self._cluster, self._budget = config, cluster, budget
        self._population, self._training, self._league = population, training, league
        self._meter = FitnessMeter(config, cluster, budget, training, league)
        self._final = FinalEvaluation(config, budget, training, league)
        self._validator = Validator(config, budget, training)
        self._stages = Stages(config, self.state, population, self._validator)
        self._best_fitness: Fitness | None = None
        """The last generation's best fitness as the env gave it, whatever a callback has put in its place."""
        self._unsaved: events.Save | None = None
        self._share_state()
        self._begin_generation(resets_envs=self.state.numbers)

    def attach(self, checkpoints: CheckpointSchedule, control: CallbackControl, earlier: Winner | None) -> None:
        """`earlier` is the winner of an earlier ending of this run. Only the main process has it."""
        self._checkpoints, self.control, self._earlier_winner = checkpoints, control, earlier

    @property
    def is_running(self) -> bool:
        """Whether another rollout is to come, once any selection that is due has been made."""
        if self.awaits_selection and self._cluster.size == 1 and self.control.wants_stop:
            return False
        return bool(self.state.unfinished or self._budget.next_rollouts)

    def override_genes(self, member: int, genes: Mapping[str, float]) -> None:
        self.state.gene_overrides.setdefault(member, {}).update(genes)

    def collect(self) -> list[Episode]:
        """Take one rollout with every member. If a program is watching, return the episodes that ended in it."""
        state, budget = self.state, self._budget
        if state.unfinished is None:
            state.unfinished = OpenGeneration(rollouts=budget.next_rollouts, began=state.seconds)
        state.winner = state.winner_generation = state.pick = None
        self._progress = budget.schedule_progress
        # A run that was interrupted while it measured fitness resumes here, and may have spent its budget already.
        deadline = budget.training_deadline if budget.can_afford_rollout else -math.inf
        self.clock.begin(f"training generation {state.generation + 1}", state.steps, deadline)
        if self._training.members:
            self._training.collect(self._progress)
        episodes = self._meter.ended_episodes() if self.control.is_watched else []
        for observer in self.observers:
            observer.on_episodes(episodes)
        return episodes

    def update(self) -> Update:
        """Train every member on the rollout. The statistics are gathered only if a program is watching."""
        state, generation, steps = self.state, self._open_generation, self._config.rollout_steps
        trained = self._training.update(self._progress, generation.rollouts) if self._training.members else {}
        for number, (sums, taken) in trained.items():
            generation.statistic_sums[number] = np.add(sums, generation.statistic_sums.get(number, 0)).tolist()
            generation.idle_steps[number] = generation.idle_steps.get(number, 0) + steps - taken
        with self.clock.timing("learning"):
            self._training.add_env_statistics(state.env_statistics)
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
        # Training on until every env has ended an episode costs as many steps as evaluating, and learns from them.
        if budget.is_generation_done(generation) and not (
            budget.can_prolong(generation) and self._meter.lacks_episodes()
        ):
            return True
        self._save_in_generation(decision)
        return False

    def measure(self) -> events.Generation:
        """End the generation: measure each member's fitness, which the main process then judges and reports."""
        generation = self._open_generation
        with self.clock.timing("evolution"):
            own_members, members, calibration = self._gather()
            recent_steps, declines = {}, {}
            if self._training.keeps_recent_steps:
                recent_steps = gather_steps(self._cluster, self._training.recent_steps(), self.templates)
                declines = exchange_by_member(self._cluster, self._training.reward_declines())
        with self.clock.timing("evaluation"):
            measurements = self._meter.measure(members, own_members)
        if signal := self._interruption():
            self._save_in_generation(Decision(save=True, signal=signal))
        self._meter.close_generation(measurements)
        event = events.Generation(self.state, self._budget.schedule_progress, [], None)
        if self._cluster.is_main:
            event = self._judge(members, calibration, recent_steps, declines, measurements, generation)
        self._share_state()
        # A member that has been evaluated without getting a score ran out of time, and has not diverged.
        if not self.state.fitness and not measurements.evaluation_steps:
            raise _divergence_error(self._config, self.state.generation)
        # A run that has to resume exactly is not saved after a signal has cut the target's confirmation short.
        if self._config.env.reset_each_generation and (signal := self._interruption()):
            raise Stopped(signal, agreed=True)
        self.awaits_selection = True
        self._agree_on_stop()
        return event

    def select(self) -> None:
        """Make the next generation, unless the run is over."""
        state, env, resets_envs = self.state, self._config.env, list[int]()
        self._agree_on_stop()
        self.clock.begin("selecting and mutating", state.steps)
        if self._cluster.is_main and state.fitness and self.is_running:
            with self.clock.timing("evolution"):
                births, resets_envs = self._population.select(self._measured)
            for observer in self.observers:
                observer.on_births(births)
            if change := self._stages.move(self._entropy):
                for observer in self.observers:
                    observer.on_stage(change)
                resets_envs = state.numbers
        elif self._cluster.is_main and state.fitness and not self._budget.has_reached_target:
            self._population.keep_last_average(self._measured)
        self._share_state()
        resets_all = env.resets_between_generations
        self._resets_envs = state.numbers if resets_all else self._cluster.exchange(resets_envs)[MAIN]
        self.awaits_selection = False

    def save(self) -> None:
        """Save the new generation if a checkpoint is due, stop if a signal has come, and otherwise begin it."""
        self._unsaved = self._saveable(self._population.members)
        decision = self._checkpoints.after_generation(self.state.generation)
        self._carry_out(Decision(decision.save or not self.is_running, decision.signal))
        self._begin_generation(self._resets_envs)

    def flush(self) -> None:
        """Save the last whole generation, if that has not been done."""
        self._carry_out(Decision(save=True))

    def finish(self) -> None:
        """Pick the winner, save it, and then score it."""
        state, vec_env, population = self.state, self._training.vec_env, self._population
        restarts_before, ending, winner = vec_env.restarts, self._budget.ending, None
        with self.clock.timing("evaluation"):
            if self._cluster.is_main:
                winner = self._final.pick(population, self._earlier_winner, self.control.fitness_of)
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
        event = events.Finish(self._copy_of_state(), ending, winner, winner.pick, played, score, self._best_fitness)
        for observer in self.observers:
            observer.on_finish(event)
        # This save comes last, so that a checkpoint with a winner means that the results are on disk.
        population.kept["winner"] = winner.member
        self._unsaved = replace(self._saveable(population.members), run_state=event.run_state)
        self.flush()

    @property
    def _open_generation(self) -> OpenGeneration:
        assert self.state.unfinished is not None
        return self.state.unfinished

    def _begin_generation(self, resets_envs: Collection[int]) -> None:
        members, islands = self._population.members, [island.members for island in self.state.search.islands]
        with self.clock.timing("evolution"):
            self._training.begin_generation(scatter(self._cluster, members), islands)
            if self._league:
                self._league.begin_generation(members)
        if self._training.members:
            with self.clock.timing("env"):
                self._training.reset_envs(resets_envs)

    def _gather(self) -> tuple[list[Member], list[Member], dict[int, CalibrationBatches]]:
        """Return this process's members as they now are. The main process also gets all, and their calibration."""
        generation, (own_members, calibration) = self._open_generation, self._training.snapshot()
        numbers = [member.number for member in own_members]
        generation.statistic_sums = exchange_by_member(
            self._cluster, {n: generation.statistic_sums[n] for n in numbers}
        )
        generation.idle_steps = exchange_by_member(self._cluster, {n: generation.idle_steps[n] for n in numbers})
        return own_members, *gather(self._cluster, own_members, calibration)

    def _judge(
        self,
        members: list[Member],
        calibration: Mapping[int, CalibrationBatches],
        recent_steps: Mapping[int, Mapping[str, Trajectory]],
        reward_declines: Mapping[int, float],
        measurements: Measurements,
        generation: OpenGeneration,
    ) -> events.Generation:
        """Rank the members, read the curriculum's gate, report the generation, and try the target."""
        state, population = self.state, self._population
        with self.clock.timing("evaluation"):
            supplied = self.control.supplied_fitness(members, measurements.fitness)
        state.fitness_is_from_callback = bool(supplied)
        fitness, constraints = measurements.fitness | supplied, self._config.constraints
        scores = {number: own.scores for number, own in measurements.episodes.items()}
        costs = {number: costs_in(own.info, constraints) for number, own in measurements.episodes.items()}
        rates = state.violation_rates = violation_rates(state.violation_rates, scores, costs)
        self._measured = Measured(
            generation=state.generation,
            schedule_progress=self._budget.schedule_progress,
            steps=state.steps,
            members={member.number: member for member in members},
            members_at_start={member.number: member for member in population.members},
            fitness={n: less_violations(own, costs[n], constraints, rates) for n, own in fitness.items()},
            is_stale=measurements.is_stale and not supplied,
            calibration=calibration,
            outdated=measurements.outdated - supplied.keys(),
            recent_steps=recent_steps,
            reward_declines=reward_declines,
            episode_length=state.recent_episode,
            lengths_vary=not all(own.rewards.has_one_length for own in state.env_statistics.values()),
            has_replay=self._training.keeps_replay,
            costs=costs,
            returns={number: own.info.get(RETURN, own.scores) for number, own in measurements.episodes.items()},
        )
        population.members = members
        population.rank(self._measured)
        if self._league and state.fitness:
            self._league.admit(self._measured.fitness, members)
        reviews = self._training.review_odds
        reading = self._stages.read(measurements, self._budget.schedule_progress)
        validated = None
        if state.fitness:
            with self.clock.timing("evaluation"):
                validated = self._validator.validate(self._measured.members[next(iter(state.fitness))], population.kept)
        reports = [self._report(member, fitness[member.number], measurements, generation) for member in members]
        event = events.Generation(
            self._copy_of_state(), self._budget.schedule_progress, reports, reading, validated, reviews
        )
        for observer in self.observers:
            observer.on_generation(event)
        best = ranking(measurements.fitness)[0]
        self._best_fitness = measurements.fitness[best]
        self._entropy = events.statistics_of(generation.statistic_sums[best])["entropy"]
        if state.has_finished(self._config.curriculum) and self._best_fitness.known:
            with self.clock.timing("evaluation"):
                self._final.try_target(self._measured.members[best], self._best_fitness)
        return event

    def _report(
        self, member: Member, fitness: Fitness, measurements: Measurements, generation: OpenGeneration
    ) -> events.MemberReport:
        config, episodes = self._config.ppo, measurements.episodes[member.number]
        return events.MemberReport(
            member=member,
            island=self.state.search.island_of(member.number).number,
            fitness=fitness,
            evaluation_episodes=episodes.evaluation_episodes,
            capped_episodes=episodes.capped,
            settings=settings_at(config.with_genes(member.genes), self._progress),
            cost=relative_cost(member, config, self.templates),
            statistic_sums=generation.statistic_sums[member.number],
            group_returns=episodes.group_returns,
            info=known_means(episodes.info),
            training_means=measurements.training_means[member.number],
        )

    def _share_state(self) -> None:
        """The other processes' state is changed in place, since much else refers to it."""
        if self._cluster.size > 1:
            shared = self._cluster.exchange(self.state.to_json() if self._cluster.is_main else None)[MAIN]
            if not self._cluster.is_main:
                vars(self.state).update(RunState.model_validate(shared))

    def _agree_on_stop(self) -> None:
        """Record a callback's request to stop as the run's ending, unless the budget is spent anyway."""
        budget = self._budget
        budget.is_stopped = False
        budget.is_stopped = self.control.agree_to_stop() and not budget.is_spent

    def _interruption(self) -> int:
        """Return the signal that has cut a rollout or an evaluation short on any process, or 0."""
        return max(self._cluster.exchange(self.clock.interruption))

    def _save_in_generation(self, decision: Decision) -> None:
        # A run that has to resume exactly is saved only between generations, where no episode is in flight.
        if decision.save and not self._config.env.reset_each_generation:
            with self.clock.timing("saving"):
                _, members, _ = self._gather()
            self._unsaved = self._saveable(members)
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

    def _saveable(self, members: Sequence[Member]) -> events.Save:
        pool = list(self._league.pool) if self._league else []
        return events.Save(
            self._copy_of_state(), members, pool, dict(self._population.kept), self._training.replay_view
        )

    def _copy_of_state(self) -> RunState:
        now = {"seconds": self.clock.seconds, "profile": dict(self.clock.profile)}
        return self.state.model_copy(update=now, deep=True)


def _divergence_error(config: Config, generation: int) -> EvopufferError:
    is_normalized = config.ppo.normalize_observations and config.ppo.normalize_rewards
    advice = "lower ppo.learning_rate" + ("" if is_normalized else ", or turn normalization on")
    if config.train.extra_loss:
        advice = "train.extra_loss is the likely cause, so check that its value and its gradient are finite"
    return EvopufferError(f"every member diverged in generation {generation} (NaN or inf in its update); {advice}")
