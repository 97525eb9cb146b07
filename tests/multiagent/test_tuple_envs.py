"""Gymnasium envs that hold several agents as tuples."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import evopuffer

from helpers import play_game, train_small
from probe_envs import Probe


class Pair(Probe):
    """Each agent is rewarded for repeating its own observation: the first by 1, and the second by 10."""

    observation_space = action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])

    def __init__(self, is_one_agent=False):
        self.is_one_agent = is_one_agent

    def begin(self):
        self.shown = tuple(self.np_random.integers([2, 3]).tolist())

    def observe(self):
        return self.shown

    def outcome(self, action):
        rewards = [1.0 * (action[0] == self.shown[0]), 10.0 * (action[1] == self.shown[1])]
        return sum(rewards) if self.is_one_agent else rewards, True


def test_each_agent_learns_from_its_own_reward_and_one_reward_means_one_agent(tmp_path):
    settings = {"population": {"size": 1}, "ppo": {"learning_rate": 1e-2}, "train": {"total_steps": 4000}}
    result, rows = train_small(tmp_path / "two", f"{__name__}:Pair", agents={"central_critic": True}, **settings)
    assert sorted(own["return"] for own in rows[-1]["groups"].values()) == pytest.approx([1, 10], rel=0.1)
    assert evopuffer.load_policy(result.run_dir).act({"agent_0": 1, "agent_1": 2}) == {"agent_0": 1, "agent_1": 2}
    assert result.score == 11
    result, _ = train_small(tmp_path / "one", {"id": f"{__name__}:Pair", "kwargs": {"is_one_agent": True}}, **settings)
    assert evopuffer.load_policy(result.run_dir).act((1, 2))[1] == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env_id", ["lbforaging:Foraging-5x5-2p-1f-v3", "rware:rware-tiny-2ag-v2"])
def test_real_envs_train_and_return_what_the_raw_env_does(tmp_path, env_id):
    env = {"id": env_id, "kwargs": {"max_episode_steps": 25}}
    policy = evopuffer.load_policy(train_small(tmp_path, env, train={"total_steps": 3000})[0].run_dir)
    raw, returns = gymnasium.make(env_id, max_episode_steps=25, disable_env_checker=True), []
    for seed in range(6):
        observations, ended, total = raw.reset(seed=seed)[0], False, 0
        while not ended:
            actions = policy.act(dict(zip(["agent_0", "agent_1"], observations, strict=True)))
            observations, rewards, *flags, _ = raw.step(tuple(actions.values()))
            ended, total = any(flags), total + np.sum(rewards)
        returns.append(total)
    assert play_game(policy, 6) == pytest.approx(returns)
