"""Runs the search on fitness that a test makes up, with no training in between."""

import numpy as np

from evopuffer.config.loading import load_settings
from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import is_critics_own
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.islands import SearchState
from evopuffer.pbt.plan import Measured, next_population
from evopuffer.pbt.search import next_plan

from helpers import first_generation, small_config


def weights_of(member):
    return next(iter(member.models.values())).network.weights


def actor_of(member):
    return {name: tensor for name, tensor in weights_of(member).items() if not is_critics_own(name)}


def random_inputs(spec, count, rng):
    return Inputs(
        rng.standard_normal((count, spec.row_size), np.float32),
        rng.integers(256, size=(count, spec.pixel_bytes), dtype=np.uint8),
        np.zeros((count, *spec.recurrent_shape), np.float32),
    )


class Search:
    def __init__(self, **sections):
        self.config = load_settings(small_config(**sections))
        members, self.templates = first_generation(self.config)
        self.members, self.state = dict(enumerate(members)), SearchState.first(self.config.population.islands())
        self.state.split_by_shape(members)
        self.generation, self.births, rng = 0, [], np.random.default_rng(0)
        self.calibration = {group: random_inputs(spec, 256, rng) for group, spec in members[0].specs.items()}

    def step(self, means, progress=0.1, is_stale=False, error=1, overrides=None):
        """End a generation with these means, or Fitness records, and return the births. The budget is a million."""
        self.generation += 1
        fitness = [mean if isinstance(mean, Fitness) else Fitness(mean, error, 1000) for mean in means]
        measured = Measured(
            generation=self.generation,
            schedule_progress=progress,
            steps=round(progress * 1e6),
            members=self.members,
            members_at_start=self.members,
            fitness=dict(enumerate(fitness)),
            is_stale=is_stale,
            calibration=dict.fromkeys(self.members, self.calibration),
        )
        self.plan = next_plan(self.state, measured, self.config, self.templates)
        members, births = next_population(self.plan, measured, overrides or {}, self.config, self.templates)
        self.members, self.state = dict(enumerate(members)), self.plan.search
        self.births += births
        return births

    @property
    def islands(self):
        return [island.members for island in self.state.islands]

    @property
    def restarts(self):
        return sum(block.restarts for block in self.state.blocks)

    def stall(self, at=0.18):
        """Take the fewest generations that can count as a stall, up to that progress. Return the last one's births."""
        for progress in np.linspace(0.03, at, 6):
            births = self.step([10] * len(self.members), progress)
        return births
