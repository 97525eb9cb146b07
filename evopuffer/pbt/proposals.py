"""Which challenger an island gets next. pbt/verdicts.py says when it has won or lost.

A challenger takes half of its block's envs. So one begins early only if the island's own training points clearly to it,
and otherwise waits until the island has stalled. The diagnostics only set the order, and real returns decide.

Even a challenger on new weights leaves envs to the older island, since a plateau often ends by itself.
"""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from evopuffer import seeding
from evopuffer.config.genes import EnvGeneValues
from evopuffer.config.schema import Config
from evopuffer.networks.member import initial_log_std
from evopuffer.networks.spec import LOG_STD, Templates
from evopuffer.pbt.diagnostics import Diagnostics, diagnose
from evopuffer.pbt.env_genes import distant_env_genes, mutated_env_genes
from evopuffer.pbt.islands import EVIDENCE_ERROR, Block, SearchState
from evopuffer.pbt.mutation import update_cost
from evopuffer.pbt.plan import Measured
from evopuffer.pbt.recipes import Q_CRITIC, Recipe, allowed_choices, restarts, spec_with
from evopuffer.seeding import Stream

# No challenge begins after this point of the schedule.
_LAST_BEGINNING = 0.65
# A block stays whole for this much of the schedule, over `architecture.rate`, before it tries a shape. Each one
# that loses doubles the wait, since on most tasks no other shape is better.
_SHAPE_INTERVAL = 0.1
# A stalled island tries something else once this many env genes in a row have lost.
_ENV_TRIALS_IN_A_ROW = 6
# A reward that has not worked leaves weights that are worse than new ones. So distant env genes get new weights, if
# the island has gained no more than this many deviations of its episodes' scores.
_LITTLE_GAIN = 0.5

# A diagnostic has to pass its threshold in this many generations in a row.
_GENERATIONS = 2
_CLEAR_MEMORY_GAIN, _SOME_MEMORY_GAIN = 0.3, 0.1
_NO_ACTION_GAIN = 0.05
_DENSE_REWARDS, _SPARSE_REWARDS = 0.2, 0.1
# An action is held for about as long as the fastest feature takes to move this many of its standard deviations.
_HELD_DISTANCE = 0.2
_CLEAR_HOLD, _SOME_HOLD = 5, 2
# The evidence on the member that discounts least has to be this many standard errors.
_CLEAR_EVIDENCE = 3.0
# In episodes this long, a long horizon is first tried with held actions, so that it spans fewer decisions.
_LONG_EPISODE = 1000
_CLEAR_DECLINE = 0.5
# Actions are on too large a scale if training has halved their noise, which is still most of their variance, and has
# moved them to a bound to escape it. Less noise raises sampled returns on almost any task, so it is never a guess.
_SHRUNK_NOISE, _NO_ACTION_SIGNAL, _OFTEN_CLIPPED = 0.5, 0.2, 0.4


class Proposal(NamedTuple):
    changes: Recipe
    """With no change to the recipe or to the env genes, the challenger has another shape."""
    reason: str
    is_clear: bool = False
    """Whether it is worth trying on an island that is still learning."""
    env_genes: EnvGeneValues | None = None
    is_restart: bool = False
    """Whether those start on new weights. For a recipe, its changes decide that."""


class Proposer:
    """It proposes for a block that is one island, and adds this generation's diagnostics to the block's."""

    def __init__(
        self, block: Block, search: SearchState, measured: Measured, config: Config, templates: Templates
    ) -> None:
        self._block, (self._island,), self._search = block, block.islands, search
        self._measured, self._config, self._templates = measured, config, templates
        self._leader = measured.members[self._island.leader]
        self._own_steps = measured.steps * len(block.members) / len(measured.members)
        self._allowed = allowed_choices(config, templates, self._leader.first_spec)
        results = search.results[search.results_before_stage :]
        self._results = [result for result in results if result.recipe == self._island.recipe]
        """The results of the challenges to the island's present recipe. After a win, a choice may be tried again."""

    def propose(self) -> Proposal | None:
        island, progress = self._island, self._measured.schedule_progress
        if progress > _LAST_BEGINNING:
            return None
        self._add_diagnostics()
        indicated = [proposal for proposal in self._indicated() if self._can_try(proposal.changes)]
        clear = next((proposal for proposal in indicated if proposal.is_clear), None) or self._q_critic_trial()
        if not island.has_stalled(progress):
            return clear or self._env_trial()
        latest = self._results[-_ENV_TRIALS_IN_A_ROW:]
        has_tried_enough = sum(bool(result.env_genes) and not result.won for result in latest) == _ENV_TRIALS_IN_A_ROW
        if not (clear or has_tried_enough) and (trial := self._env_trial()):
            return trial
        if indicated:
            return indicated[0]
        guess = next(filter(self._can_try, self._guesses()), None) if island.is_flat else None
        if guess:
            return Proposal(guess, "fitness had not risen")
        if clear or island.has_q_critic:
            return clear
        losses = sum(
            not (result.changes or result.env_genes or result.won) for result in self._results if result.reason
        )
        waited = (progress - self._block.last_shape) * self._config.evolution.architecture.rate
        has_waited = waited >= _SHAPE_INTERVAL * 2**losses
        return Proposal({}, "fitness had stopped rising") if has_waited else None

    def _q_critic_trial(self) -> Proposal | None:
        """It waits for the diagnostics, since it cannot be combined with a horizon, memory or held actions."""
        is_plain = len(self._block.diagnostics) == _GENERATIONS and self._island.recipe.keys() <= {"exploration"}
        if self._measured.has_replay and is_plain and self._can_try(Q_CRITIC):
            return Proposal(Q_CRITIC, "steps are few, and no episode has ended before its time limit", is_clear=True)
        return None

    def _env_trial(self) -> Proposal | None:
        """Try distant values until some have won, and from then on alternate those with mutations of the best."""
        island, config, search = self._island, self._config, self._search
        if not (config.evolution.env_genes and config.evolution.gene_rate):
            return None
        rng = seeding.generator(config.train.seed, Stream.ENV_GENES, self._measured.generation, island.members[0])
        trials = [result for result in search.results[search.results_before_stage :] if result.env_genes]
        losses = len(list(takewhile(lambda result: not result.won, reversed(trials))))
        if losses < len(trials) and losses % 2 == 0:
            return Proposal({}, "values near these had won", env_genes=mutated_env_genes(island.env_genes, config, rng))
        tried = [{}, *(result.env_genes for result in trials), *(other.env_genes for other in search.islands)]
        has_learned = island.gain > _LITTLE_GAIN * island.fitness(self._measured.fitness).deviation
        is_restart = self._may_restart and not (has_learned or config.is_taught)
        genes = distant_env_genes(tried, config, rng)
        return Proposal({}, "no values near these had been tried", env_genes=genes, is_restart=is_restart)

    @property
    def _may_restart(self) -> bool:
        after = self._config.evolution.restart_after
        return after is not None and self._own_steps >= after

    def _indicated(self) -> Iterator[Proposal]:
        """Yield the changes that the island's training points to, the likeliest first."""
        island, measured = self._island, self._measured
        gammas = {number: measured.members[number].genes.get("gamma", 0) for number in island.members}
        far_sighted = max(gammas, key=gammas.__getitem__)
        if len(set(gammas.values())) > 1 and self._search.evidence[far_sighted] > _CLEAR_EVIDENCE * EVIDENCE_ERROR:
            for changes in self._long_horizons():
                yield Proposal(changes, "the member that discounts least was clearly the fittest", is_clear=True)
        if len(self._block.diagnostics) < _GENERATIONS:
            return
        least, most = (Diagnostics._make(map(extreme, *self._block.diagnostics)) for extreme in (min, max))
        memory = Proposal({"memory": "frames"}, "earlier observations helped to predict the next")
        if least.memory_gain > _CLEAR_MEMORY_GAIN:
            yield memory._replace(is_clear=True)
        # A critic can pass credit back to an action only through what the action does to the observation.
        hides_actions, is_dense = most.action_gain < _NO_ACTION_GAIN, least.reward_density > _DENSE_REWARDS
        # Dense rewards look sparse once nearly every step earns the same.
        was_dense = any(result.changes == {"return_horizon": "immediate"} for result in self._results)
        if hides_actions and (is_dense or (0 < most.reward_density < _SPARSE_REWARDS and not was_dense)):
            changes = {"return_horizon": "immediate" if is_dense else "episode"}
            yield Proposal(changes, "actions did not change the next observation", is_clear=True)
        if least.reward_decline > _CLEAR_DECLINE:
            for changes in self._long_horizons():
                yield Proposal(changes, "rewards fell after the first steps of each episode", is_clear=True)
        if most.action_signal < _NO_ACTION_SIGNAL and least.clipped_rate > _OFTEN_CLIPPED and self._has_shrunk_noise():
            yield Proposal(
                {"exploration": "less_noise"}, "the actions had moved to a bound to escape their noise", True
            )
        steps = _HELD_DISTANCE / most.step_size
        has_held = any(result.changes.keys() == {"action_repeat"} for result in self._results)
        # An observation that actions do not change, such as a clock, says nothing of how long they take to act.
        if steps >= _SOME_HOLD and not (hides_actions or has_held):
            for changes in self._hold_of(steps):
                yield Proposal(changes, "the observation hardly changed in a step", is_clear=steps >= _CLEAR_HOLD)
        has_found_nothing = island.is_flat or not (most.positive_rate or measured.lengths_vary)
        if most.reward_density < _SPARSE_REWARDS and has_found_nothing:
            yield Proposal({"exploration": "novelty"}, "the reward hardly ever varied")
        if measured.lengths_vary and least.ending_rate and is_dense:
            yield Proposal({"return_horizon": "short"}, "ending an episode escaped its negative rewards")
        if least.memory_gain > _SOME_MEMORY_GAIN:
            yield memory
        if hides_actions:
            for kind in ("frames", "lstm"):
                yield Proposal({"memory": kind}, "the observation did not show what the agent had done")

    def _guesses(self) -> Iterator[Recipe]:
        """Yield what to try on an island that has learned nothing, when nothing points to a change."""
        yield from self._long_horizons()
        yield {"memory": "frames"}
        yield {"exploration": "noise"}
        yield {"return_horizon": "short"}
        yield {"memory": "lstm"}
        yield from self._hold_of(1)

    def _has_shrunk_noise(self) -> bool:
        networks = [model.network for model in self._leader.models.values() if model.network.spec.head.dimensions]
        changes = [own.weights[LOG_STD].mean() - initial_log_std(own.spec, self._config.network) for own in networks]
        return any(change < math.log(_SHRUNK_NOISE) for change in changes)

    def _long_horizons(self) -> Iterator[Recipe]:
        if self._measured.episode_length >= _LONG_EPISODE:
            for hold in self._hold_of(1):
                yield {"return_horizon": "long", **hold}
        yield {"return_horizon": "long"}

    def _hold_of(self, steps: float) -> list[Recipe]:
        """Return the allowed hold that is nearest to `steps`, if there is one."""
        holds = sorted(self._allowed.get("action_repeat", ()), key=lambda hold: abs(math.log(int(hold) / steps)))
        return [{"action_repeat": hold} for hold in holds[:1]]

    def _can_try(self, changes: Recipe) -> bool:
        config, recipe = self._config, self._island.recipe
        # A choice that has won stays, except that an LSTM may replace a frame stack.
        is_open = all(
            value in self._allowed.get(gene, ()) and (gene not in recipe or value == "lstm")
            for gene, value in changes.items()
        )
        # Blocks do not repeat what another is trying, so a larger population tries more.
        running = [island.challenge.changes for island in self._search.islands if island.challenge]
        if not is_open or changes in running or any(changes == result.changes for result in self._results):
            return False
        if restarts(changes, config) and not self._may_restart:
            return False
        # An island with a Q-critic is challenged only by PPO on new weights.
        if self._island.has_q_critic and not restarts(changes, config):
            return False
        if "memory" not in changes:
            return True
        specs = [spec_with(spec, changes, config) for spec in self._leader.specs.values()]
        return update_cost(config.ppo, specs, config.ppo, self._templates) <= (config.evolution.max_cost or math.inf)

    def _add_diagnostics(self) -> None:
        """With several agent groups, each diagnostic is the largest of any group."""
        measured, block = self._measured, self._block
        steps = [measured.recent_steps[number] for number in block.members if number in measured.recent_steps]
        if not (steps and self._allowed):
            return
        rng = seeding.generator(self._config.train.seed, Stream.DIAGNOSTICS, measured.generation, block.members[0])
        found = [diagnose([own[group] for own in steps], spec.head, rng) for group, spec in self._leader.specs.items()]
        if any(found):
            newest = Diagnostics._make(np.max([own for own in found if own], axis=0).tolist())
            # A policy that has become sure of its actions no longer shows what they do.
            newest = newest._replace(action_gain=max(own.action_gain for own in (newest, *block.diagnostics)))
            decline = np.mean([measured.reward_declines.get(number, 0) for number in block.members])
            newest = newest._replace(reward_decline=float(decline))
            block.diagnostics = [*block.diagnostics, newest][-_GENERATIONS:]
