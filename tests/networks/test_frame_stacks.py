"""A policy with a frame stack or held actions acts on the user's own env, in the same way everywhere."""

import numpy as np
import onnxruntime
import pytest

import evopuffer
from evopuffer.cli.main import main
from evopuffer.errors import ConfigError

from helpers import FIXED_SHAPES, NO_RECIPES, play, play_game, train_small

HISTORIES = [{"frame_stack": 3}, {"action_repeat": 3}, {"frame_stack": 2, "action_repeat": 4}]
BRIEF = {"evolution": FIXED_SHAPES | NO_RECIPES, "train": {"total_steps": 4000}}


@pytest.fixture(scope="module", params=[(env, i) for env in ("CartPole-v1", "Pendulum-v1") for i in range(3)], ids=str)
def run(request, tmp_path_factory):
    env, history = request.param[0], HISTORIES[request.param[1]]
    return train_small(tmp_path_factory.mktemp("run"), env, network=history, **BRIEF)[0].run_dir, history


def test_act_act_batch_and_onnx_agree_across_episodes(run, tmp_path):
    folder, history = run
    assert main(["export", str(folder), "--format", "onnx", "--greedy", "--out", str(tmp_path / "p.onnx")]) == 0
    session, policy = onnxruntime.InferenceSession(tmp_path / "p.onnx"), evopuffer.load_policy(folder)
    env, repeat = policy.make_env(), history.get("action_repeat", 1)
    assert policy.has_state
    batched = evopuffer.load_policy(folder)
    for seed in range(3):
        observation, actions = env.reset(seed=seed)[0], []
        memory = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
        policy.reset()
        for time in range(7):
            actions.append(policy.act(observation, deterministic=True))
            exported, memory = session.run(None, {"observation": observation[None], "memory": memory})
            # The second row starts anew at every step, and must not disturb the first.
            pair = np.stack([observation, -observation])
            in_batch = batched.act_batch(pair, deterministic=True, episode_starts=[time == 0, True])
            np.testing.assert_allclose([exported[0], in_batch[0]], [actions[-1]] * 2, atol=1e-4)
            observation = env.step(actions[-1])[0]
        np.testing.assert_array_equal(actions, np.repeat(actions[::repeat], repeat, axis=0)[:7])


def test_the_trainers_evaluation_gives_the_return_of_a_plain_loop(tmp_path):
    env = {"id": "recipe_envs:Drift"}
    result, _ = train_small(tmp_path, env, network=HISTORIES[2], **BRIEF | {"train": {"total_steps": 30_000}})
    # The first decision cannot see the direction, and is held for 4 of the 20 steps.
    assert set(play(evopuffer.load_policy(tmp_path), 20)) == {16, 20}
    assert set(evopuffer.evaluate(tmp_path, 20).returns) == {16, 20}
    assert result.score >= 16


def test_several_agents_each_have_their_own_history(tmp_path):
    env = {"id": "mpe2.simple_speaker_listener_v4", "kwargs": {"max_cycles": 10}}
    train_small(tmp_path, env, network=HISTORIES[2], **BRIEF)
    returns = evopuffer.evaluate(tmp_path, 300).returns
    plain = play_game(evopuffer.load_policy(tmp_path), 300)
    assert np.mean(returns) == pytest.approx(np.mean(plain), abs=4 * np.std(plain) * (2 / 300) ** 0.5)


@pytest.mark.parametrize(
    ("env", "network", "message"),
    [
        ("native/cartpole", {"frame_stack": 2, "recurrent": "lstm"}, "no CNN, LSTM"),
        ("Taxi-v4", {"action_repeat": 2}, "mask has ruled it out"),
        ("tensor/cartpole", {"frame_stack": 2}, "remove network.frame_stack"),
    ],
)
def test_a_history_that_cannot_work_is_refused(tmp_path, env, network, message):
    with pytest.raises(ConfigError, match=message):
        train_small(tmp_path / "run", env, network=network)
