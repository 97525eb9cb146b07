"""Action masks, and actions that the env forces."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import evopuffer
from evopuffer.envs.spaces.actions import flat_mask, forced_action
from evopuffer.errors import ConfigError, EnvError

import space_envs
from helpers import ENGINES, play, small_config, train_small
from learning import batches_learned_from

ALONE = {"population": {"size": 1}, "ppo": {"learning_rate": [0.02, 0], "minibatch_size": 64}}
PAIR = spaces.MultiDiscrete([2, 3])
MIXTURE = spaces.Dict([("turn", spaces.Discrete(2)), ("speed", spaces.Box(0, 1)), ("fire", spaces.MultiBinary(1))])


def legal(origin, **kwargs):
    return {"id": "space_envs:Legal", "kwargs": {"origin": origin, **kwargs}}


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (PAIR, [1, 0, 0, 1, 1], [1, 0, 0, 1, 1]),
        (PAIR, (np.int8([1, 0]), np.int8([0, 1, 1])), [1, 0, 0, 1, 1]),
        (spaces.MultiBinary(2), np.array([[True, False], [True, True]]), [1, 0, 1, 1]),
        (spaces.Tuple([spaces.Box(0, 1), PAIR]), (None, [[0, 1], [1, 0, 0]]), [0, 1, 1, 0, 0]),
        (MIXTURE, {"turn": [0, 1]}, [1, 1, 0, 1]),
        (MIXTURE, None, [1, 1, 1, 1]),
    ],
)
def test_a_mask_is_flat_or_has_the_structure_of_the_space(space, mask, expected):
    assert flat_mask(mask, space).tolist() == expected


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.MultiBinary(2), [1, 0], "2 entries, but there are 4"),
        (MIXTURE, [1, 1, 0, 1], "should be a dict"),
        (MIXTURE, {"trun": [0, 1]}, "'trun'"),
    ],
)
def test_a_mask_that_could_be_misread_is_refused(space, mask, message):
    with pytest.raises(ValueError, match=message):
        flat_mask(mask, space)


@pytest.mark.parametrize(
    ("origin", "engine"), [("observation", "fused"), ("info", "fused"), ("method", "fused"), ("info", "stacked")]
)
def test_a_mask_is_found_and_used_in_training_evaluation_and_the_saved_policy(tmp_path, origin, engine):
    result, _ = train_small(tmp_path, legal(origin), train={"engine": engine}, **ALONE)
    assert result.score == 4
    assert play(evopuffer.load_policy(tmp_path), 20).min() == 4


@pytest.mark.parametrize("engine", ENGINES)
def test_the_update_counts_only_the_legal_ones_of_1400_actions(tmp_path, engine):
    env, train = legal("info", actions=1400) | {"workers": 1}, {"engine": engine, "total_steps": 2000}
    _, metrics = train_small(tmp_path, env, population={"size": 1}, ppo={"learning_rate": 1e-6}, train=train)
    assert [row["entropy"] for row in metrics] == pytest.approx([np.log(3)] * len(metrics), abs=1e-3)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("origin", ["observation", "info", "method"])
def test_masks_reach_the_policy_from_a_vector_env(tmp_path, origin, mode):
    vector = SyncVectorEnv([lambda: space_envs.Legal(origin)] * 4, autoreset_mode=mode)
    assert train_small(tmp_path, {"id": vector}, train={"total_steps": 6000}, **ALONE)[0].score == 4
    assert play(evopuffer.load_policy(tmp_path), 5).min() == 4


def test_no_legal_action_is_an_error(tmp_path):
    with pytest.raises(EnvError, match="env 0 returned an action mask that allows no action"):
        train_small(tmp_path, legal("info", dead_end=2))


def test_a_mask_that_the_first_reset_lacks_is_not_silently_ignored(tmp_path):
    with pytest.raises(EnvError, match=r"set env\.action_mask to info"):
        train_small(tmp_path / "auto", legal("late"))
    assert train_small(tmp_path / "told", legal("late") | {"action_mask": "info"}, **ALONE)[0].score == 4
    with pytest.raises(EnvError, match="is illegal"):
        train_small(tmp_path / "off", legal("info") | {"action_mask": "none"})
    with pytest.raises(ConfigError, match=r"has no action_masks\(\) method"):
        train_small(tmp_path / "wrong", legal("info") | {"action_mask": "method"})


def test_a_policy_that_needs_a_mask_says_so_and_samples_only_legal_actions(tmp_path):
    train_small(tmp_path, legal("info"), train={"total_steps": 1000}, population={"size": 1})
    policy, blank = evopuffer.load_policy(tmp_path), np.zeros(1)
    with pytest.warns(UserWarning, match="pass info=info"):
        policy.act(blank)
    policy.reset(seed=0)
    info = {"action_mask": [0, 1, 0, 0, 1, 0]}
    assert {policy.act(blank, deterministic=False, info=info) for _ in range(200)} == {1, 4}


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_forced_action_is_taken_and_teaches_only_the_critic(tmp_path, is_vector):
    env = {"id": SyncVectorEnv([space_envs.Dictating] * 4) if is_vector else space_envs.Dictating}
    (samples,), _ = batches_learned_from(small_config(env=env, population={"size": 1}), 1)
    assert (samples.chosen == (samples.features[:, 1] == 0)).all()
    assert not samples.chosen.all()
    assert samples.advantages[samples.chosen].mean() == pytest.approx(0, abs=1e-5)

    assert train_small(tmp_path, env, train={"total_steps": 3000}, **ALONE)[0].score == 7
    assert play(evopuffer.load_policy(tmp_path), 2).tolist() == [7, 7]


def test_nan_leaves_a_nested_action_to_the_policy_and_half_of_one_is_refused():
    assert forced_action({"env_defined_actions": {"a": np.array([np.nan]), "b": (np.nan, None)}}) is None
    assert forced_action({"env_defined_actions": {"a": [0.5], "b": (1, [0, 1])}}) == {"a": [0.5], "b": (1, [0, 1])}
    with pytest.raises(ValueError, match="partly NaN"):
        forced_action({"env_defined_actions": np.array([0.5, np.nan])})
