"""`env.wrappers`, against arrays worked by hand and against the raw env."""

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import evopuffer
from evopuffer.config.loading import load_config
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.lookup import find_adapter
from evopuffer.envs.random_play import random_play
from evopuffer.errors import ConfigError

from helpers import play, probe, run_command, small_config, train_small
from learning import batches_learned_from
from probe_envs import Probe

SHORT = {"train": {"total_steps": 2000}, "population": {"size": 1}}


class Screen(Probe):
    """Observes, among other things, a frame whose left half is red and whose right half is as bright as the time."""

    observation_space = spaces.Dict(
        frame=spaces.Box(0, 255, (4, 6, 3), np.uint8),
        health=spaces.Box(np.float32([-10, 0]), np.float32([30, np.finfo(np.float32).max])),
        action_mask=spaces.Box(0, 1, (2,), np.int8),
    )

    def observe(self):
        frame = np.full((4, 6, 3), self.time, np.uint8)
        frame[:, :3] = [200, 0, 0]
        return {"frame": frame, "health": np.float32([0, 7]), "action_mask": np.int8([1, self.time % 2])}

    def outcome(self, action):
        return -3.0, False


def after(wrappers, actions=(), env=Screen):
    """Return the last step's outcome. Every observation on the way is checked against the space."""
    with find_adapter(EnvConfig(id=env, wrappers=wrappers)).make_env() as wrapped:
        outcomes = [wrapped.reset(seed=0), *(wrapped.step(action) for action in actions)]
        assert all(wrapped.observation_space.contains(outcome[0]) for outcome in outcomes)
    return outcomes[-1]


def test_image_wrappers_change_the_images_of_a_dict_and_nothing_else():
    observation = after([{"resize": [1, 2]}], [0] * 5)[0]
    assert observation["frame"].tolist() == [[[200, 0, 0], [5, 5, 5]]]
    assert observation["health"].tolist() == [0, 7]
    assert after([{"resize": 2}, "grayscale"])[0]["frame"].tolist() == [[42, 0], [42, 0]]
    assert after([{"grayscale": {"keep_channel": True}}])[0]["frame"].shape == (4, 6, 1)
    first = after([{"channel_order": "first"}])[0]["frame"]
    assert (first.shape, first[:, 0, 0].tolist()) == ((3, 4, 6), [200, 0, 0])
    assert after([{"channel_order": "first"}, {"channel_order": "last"}])[0]["frame"].shape == (4, 6, 3)


def test_a_dilated_stack_holds_every_nth_frame_and_the_newest_mask():
    stack = [{"frame_stack": {"size": 3, "dilation": 2}}]
    assert after(stack, [0] * 7)[0]["frame"][:, 0, 5, 0].tolist() == [3, 5, 7]
    assert after(stack, [0] * 3)[0]["frame"][:, 0, 5, 0].tolist() == [0, 1, 3]
    assert after(stack, [0] * 3)[0]["action_mask"].tolist() == [1, 1]
    assert after([{"frame_stack": 3}], [0] * 4, "probe_envs:SameArray-v0")[0].tolist() == [[2], [3], [4]]


def test_scaling_maps_finite_ranges_and_leaves_the_rest():
    observation = after([{"scale_observation": {"low": -1, "high": 1}}])[0]
    assert observation["frame"][0, 0] == pytest.approx([2 * 200 / 255 - 1, -1, -1])
    assert (observation["health"].tolist(), observation["action_mask"].tolist()) == ([-0.5, 7], [1, 0])


def test_actions_rewards_keys_and_time():
    observation, reward, *_ = after([{"action_repeat": 4}], [0])
    assert (observation["frame"][0, 5, 0], reward) == (4, -12)
    assert after([{"last_actions": 3}], [1, 0, 1, 1])[0]["last_actions"].tolist() == [0, 1, 1]
    assert set(after(["last_actions"], env="CartPole-v1")[0]) == {"observation", "last_actions"}
    assert set(after([{"filter_keys": "health"}])[0]) == {"health", "action_mask"}
    assert [
        after([wrapper], [0])[1] for wrapper in ("clip_reward", {"clip_reward": 2}, {"scale_reward": "1e-1"})
    ] == pytest.approx([-1, -2, -0.3])
    assert [after([{"time_limit": 2}], [0] * steps)[3] for steps in (1, 2)] == [False, True]


def test_any_wrapper_by_path_or_as_an_object(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\ndef bonus(env, by):\n    return gymnasium.wrappers.TransformReward(env, lambda r: r + by)"
    )
    wrappers = [
        {"gymnasium.wrappers.ClipReward": {"min_reward": -2}},
        {f"{tmp_path}/mine.py:bonus": {"by": 10}},
        {"gymnasium.wrappers:TimeLimit": 1},
        lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward),
    ]
    assert after(wrappers, [0])[1:4] == (16, False, True)


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        ("[resize]", "resize: needs 'size'"),
        ("[{resize: 8}]", "has no uint8 image"),
        ("[{frame_stack: {sise: 4}}]", "unknown argument 'sise'; it takes size, dilation"),
        ("[{frame_stack: 0}]", "size should be greater than or equal to 1"),
        ("[{frame_stack: 1e9}]", "size should be less than"),
        ("[{frame_stack: null, size: 4}]", "indented under the name"),
        ("[{channel_order: middle}]", "'first' or 'last'"),
        ("[gymnasium.wrappers.NormalizeObservation]", "whose statistics would be lost"),
        ("[atari]", "not an Atari game"),
        ("[gymnasium.wrappers.ClipRewards]", "Did you mean 'ClipReward'"),
        ("['builtins:str']", "not a Gymnasium env"),
    ],
)
def test_a_bad_wrapper_is_named(tmp_path, wrappers, message):
    (tmp_path / "config.yaml").write_text(f"env:\n  id: CartPole-v1\n  wrappers: {wrappers}")
    with pytest.raises(ConfigError, match=message):
        find_adapter(load_config(tmp_path / "config.yaml").env)


def test_the_policy_learns_from_the_wrapped_reward_and_is_scored_by_the_raw_one(tmp_path):
    wrappers = [{"action_repeat": 2}, "clip_reward", {"scale_reward": 0.5}, {"frame_stack": 2}, {"time_limit": 4}]
    env = probe("Constant", reward=100.0) | {"wrappers": wrappers}
    ppo = {"gamma": 0, "normalize_rewards": False}
    (samples,), _ = batches_learned_from(small_config(env=env, ppo=ppo, population={"size": 1}), 1)
    assert samples.returns == pytest.approx(0.5, abs=1e-6)

    result, metrics = train_small(tmp_path, env | {"workers": 1}, **SHORT)
    assert {row["fitness"] for row in metrics} == {800} == {result.score}
    assert play(evopuffer.load_policy(tmp_path), 1) == [2]
    assert (
        "mean return 800 ±0 over 5 "
        in run_command("evaluate", tmp_path, "--episodes", 5, cwd=evopuffer.__path__[0] + "/../tests").stdout
    )


@pytest.mark.parametrize("env", [{"id": "native/cartpole"}, {"id": "CartPole-v1", "backend": "envpool"}], ids=str)
def test_batched_simulators_take_wrappers_too(tmp_path, env):
    result, _ = train_small(
        tmp_path, env | {"wrappers": [{"frame_stack": 2}, {"time_limit": 5}, {"scale_reward": 9}]}, **SHORT
    )
    assert result.score == 5
    assert evopuffer.load_policy(tmp_path).make_env().observation_space.shape == (2, 4)


def test_atari_frames_are_gymnasiums_standard_ones():
    gymnasium.register_envs(ale_py)
    theirs = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    frames = [theirs.reset(seed=0)[0], *(theirs.step(2)[0] for _ in range(20))]
    np.testing.assert_array_equal(after(["atari"], [2] * 20, "ALE/Pong-v5")[0], frames[-4:])


@pytest.mark.parametrize(
    "env",
    [
        {"id": "ALE/SpaceInvaders-v5", "wrappers": [{"atari": {"end_at_lost_life": True}}]},
        {
            "id": "SpaceInvaders-v5",
            "backend": "envpool",
            "num_envs": 1,
            "kwargs": {"episodic_life": True, "reward_clip": True},
        },
    ],
    ids=["ale-py", "envpool"],
)
def test_a_game_of_three_lives_is_three_episodes_to_learn_from_and_one_raw_return(env):
    lives, learned, raw = 0, set(), set()
    with random_play(find_adapter(EnvConfig(**env)), 1, 60) as game:
        while not game.buffers.raw_ended[0] and lives < 4:
            game.run(1)
            lives += game.buffers.terminated[0]
            learned.add(game.buffers.rewards[0])
            raw.add(game.buffers.raw_rewards[0])
    assert (lives, learned) == (3, {0, 1})
    assert {5, 10} <= raw
