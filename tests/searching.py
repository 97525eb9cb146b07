"""Runs the search on fitness that a test makes up, with no training in between."""

import numpy as np

from evopuffer.config.loading import load_settings
from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import is_critics_own
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.islands import SearchState
from evopuffer.pbt.plan import Measured, next_population
from evopuffer.pbt.search import next_plan
from evopuffer.ppo.rollout import Trajectory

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


def trajectory_of(observations, actions=None, rewards=None, ended=None):
    """`observations` is [T + 1, N, features], and every episode that has ended has terminated."""
    shape = len(observations) - 1, observations.shape[1]
    ended = np.zeros(shape, bool) if ended is None else ended
    nothing = np.zeros((*observations.shape[:2], 0))
    return Trajectory(
        observations=np.float32(observations),
        masks=nothing,
        kinds=np.zeros(observations.shape[:2], np.uint8),
        actions=np.zeros((*shape, 1), np.float32) if actions is None else np.float32(actions).reshape(*shape, -1),
        log_probs=np.zeros(shape, np.float32),
        rewards=np.zeros(shape) if rewards is None else rewards,
        terminated=ended,
        ended=ended,
        values=np.zeros(observations.shape[:2], np.float32),
        recurrent_state=nothing.reshape(*observations.shape[:2], 0, 2, 0),
        planes=nothing,
        truncation_times=np.zeros(0, np.int64),
        truncation_columns=np.zeros(0, np.int64),
        final_observations=np.zeros((0, observations.shape[2]), np.float32),
        final_planes=np.zeros((0, 0)),
    )


def random_play(env, steps=1024, seed=0):
    """Return a trajectory of a plain Gymnasium env whose actions are one Discrete or a flat Box."""
    env.action_space.seed(seed)
    rows, observation = [], env.reset(seed=seed)[0]
    for _ in range(steps):
        action = env.action_space.sample()
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, terminated, terminated or truncated))
        observation = env.reset()[0] if terminated or truncated else after
    observations, actions, rewards, terminated, ended = (
        np.array(column)[:, None] for column in zip(*rows, strict=True)
    )
    observations = np.concatenate([observations, observation[None, None]])
    return trajectory_of(observations, actions, np.float64(rewards), ended)._replace(terminated=terminated)


class Search:
    def __init__(self, **sections):
        self.config = load_settings(small_config(**sections))
        members, self.templates = first_generation(self.config)
        self.members, self.state = dict(enumerate(members)), SearchState.first(self.config.population.islands())
        self.state.split_by_shape(members)
        self.generation, self.births, rng = 0, [], np.random.default_rng(0)
        self.calibration = {group: random_inputs(spec, 256, rng) for group, spec in members[0].specs.items()}
        self.reward_decline = 0
        # These are too few to diagnose. A test may put others in their place.
        self.recent_steps = {
            group: trajectory_of(np.zeros((3, 1, spec.observation_size))) for group, spec in members[0].specs.items()
        }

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
            calibration={number: self._calibration_for(member) for number, member in self.members.items()},
            recent_steps=dict.fromkeys(self.members, self.recent_steps),
            reward_declines=dict.fromkeys(self.members, self.reward_decline),
            episode_length=100,
        )
        self.plan = next_plan(self.state, measured, self.config, self.templates)
        members, births = next_population(self.plan, measured, overrides or {}, self.config, self.templates)
        self.members, self.state = dict(enumerate(members)), self.plan.search
        self.births += births
        return births

    def _calibration_for(self, member):
        if all(inputs.features.shape[1] == member.specs[group].row_size for group, inputs in self.calibration.items()):
            return self.calibration
        return {group: random_inputs(spec, 256, np.random.default_rng(0)) for group, spec in member.specs.items()}

    @property
    def islands(self):
        return [island.members for island in self.state.islands]

    @property
    def restarts(self):
        running = [island.challenge for island in self.state.islands if island.challenge]
        return sum(challenge.is_restart for challenge in (*self.state.results, *running))

    def stall(self, at=0.18):
        """Take the fewest generations that can count as a stall, up to that progress. Return the last one's births."""
        for progress in np.linspace(0.03, at, 6):
            births = self.step([10] * len(self.members), progress)
        return births
