"""The check of an env's contract that every run starts with."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from evopuffer.config.loading import load_settings
from evopuffer.envs.check import warn_of_faults
from evopuffer.envs.lookup import find_adapters
from evopuffer.errors import EvopufferError

from helpers import train_small


class Sound(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def observe(self):
        return self.np_random.uniform(-1, 1, self.observation_space.shape)

    def reward(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.reward(), self.time == 10, False, {}


def variant(**attributes):
    return type("Variant", (Sound,), attributes)


class DaysInTurn(Sound):
    day = 0

    def reset(self, *, seed=None, options=None):
        self.day += 1
        return super().reset(seed=seed)

    def reward(self):
        return float(self.day)


class SharedWorld(Sound):
    def reset(self, *, seed=None, options=None):
        SharedWorld.world = np.random.default_rng(seed or 0)
        return super().reset(seed=seed)

    def observe(self):
        return SharedWorld.world.uniform(-1, 1, 1)


class TwoObjectives(Sound):
    def reward(self):
        return np.array([1.0, 2.0])


class Summed(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward.sum()


def warnings_of(env, capsys, **sections):
    config = load_settings({"env": {"id": env}} | sections)
    warn_of_faults(config, find_adapters(config).training, 1)
    return capsys.readouterr().err


@pytest.mark.parametrize("env", [Sound, "CartPole-v1", "Pendulum-v1", "Taxi-v4", "native/acrobot", "game_envs:Signal"])
def test_a_sound_env_gets_no_warning(env, capsys):
    assert warnings_of(env, capsys) == ""


UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,), np.float64)
SUSPECT = {
    "runs will not be repeatable": variant(observe=lambda env: np.random.default_rng().random(1)),
    "every copy plays the same few": DaysInTurn,
    "copies of the env affect each other": SharedWorld,
    "held 500, far outside its bounds of -1 to 1": variant(observe=lambda env: np.array([500.0])),
    "is divided by 1e10": variant(observation_space=spaces.Box(-1e10, 1e10, (2, 10, 10))),
    "equal lower and upper bounds": variant(action_space=spaces.Box(0, 0, (1,))),
    "always seeds it with 42": variant(reset=lambda env, seed=None, options=None: Sound.reset(env, seed=42)),
    "a bool as the reward": variant(step=lambda env, action: (env.observe(), False, 1.0, False, {})),
    "subtract the offset": variant(observation_space=UNBOUNDED, observe=lambda env: 1e9 + env.np_random.random(1)),
    "too little for normalization": variant(observe=lambda env: 1e-15 * env.np_random.random(1)),
}


@pytest.mark.parametrize("text", SUSPECT)
def test_a_suspect_env_gets_one_warning_that_names_its_fault(text, capsys):
    (warning,) = warnings_of(SUSPECT[text], capsys).splitlines()
    assert text in warning


def test_a_scale_that_only_a_normalizer_copes_with_is_named_when_that_is_off(capsys):
    env = variant(observation_space=UNBOUNDED, observe=lambda env: 1e6 * env.np_random.random(1))
    assert warnings_of(env, capsys) == ""
    assert "turn ppo.normalize_observations on" in warnings_of(env, capsys, ppo={"normalize_observations": False})


GRID = spaces.Box(0, 255, (10, 10), np.uint8)
BROKEN = {
    "but it returned 4 values. Old Gym": variant(step=lambda env, action: (env.observe(), 0.0, False, {})),
    "Define it as reset(self, *, seed=None": variant(reset=lambda env: (np.zeros(1), {})),
    "but it returned an array of shape (1,)": variant(reset=lambda env, seed=None, options=None: np.zeros(1)),
    "as one number, but it was None": variant(reward=lambda env: None),
    "write the env as a PettingZoo ParallelEnv": variant(reward=lambda env: [1.0, 0.0]),
    "terminated as one bool": variant(step=lambda env, action: (env.observe(), 0.0, [False], False, {})),
    "has no observation_space": variant(observation_space=None, observe=lambda env: np.zeros(1)),
    "holds -1, which its space's dtype uint8": variant(
        observation_space=GRID, observe=lambda env: np.full((10, 10), -1)
    ),
    "observation is a dict, which does not fit": variant(observe=lambda env: {"x": 0.5}),
    "observation is complex": variant(observe=lambda env: np.array([1j])),
    "too large for float32": variant(observation_space=UNBOUNDED, observe=lambda env: np.array([1e50])),
}


@pytest.mark.parametrize("text", BROKEN)
def test_a_broken_env_is_told_what_it_returned_and_what_is_wanted(text, tmp_path):
    with pytest.raises(EvopufferError) as refusal:
        train_small(tmp_path / "run", {"id": BROKEN[text]})
    assert text in str(refusal.value)
    assert "Traceback" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_an_observation_of_a_million_states_is_named_as_the_cause_of_the_memory_that_it_needs(tmp_path):
    env = variant(observation_space=spaces.Discrete(10**6), observe=lambda env: 0)
    with pytest.raises(EvopufferError, match="read as 1,000,000 one-hot inputs"):
        train_small(tmp_path, {"id": env}, train={"memory_gb": 8})


def test_the_fitness_of_a_vector_reward_is_what_the_first_wrapper_makes_of_it(tmp_path):
    result, metrics = train_small(tmp_path, {"id": TwoObjectives, "wrappers": [Summed]}, train={"total_steps": 2000})
    assert {result.score, *(row["fitness"] for row in metrics)} == {30}


def test_the_fitness_of_an_env_that_normalizes_its_rewards_is_the_raw_return(tmp_path):
    def make():
        return gymnasium.wrappers.NormalizeReward(variant(reward=lambda env: 7.0)())

    result, metrics = train_small(tmp_path, {"id": make}, train={"total_steps": 2000})
    assert {result.score, *(row["fitness"] for row in metrics)} == {70}
