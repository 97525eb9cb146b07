"""Action bounds far wider than the useful range do not keep a task from being learned."""

import numpy as np
import pytest
from gymnasium import spaces

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.envs.action_scale import find_action_scale
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.spaces.actions import ActionCodec
from evopuffer.errors import ConfigError

from helpers import play, train_on_defaults


def test_a_scale_narrows_the_range_around_the_action_nearest_to_zero_and_keeps_the_bounds_in_reach():
    space = spaces.Box(np.float32([-900, 0, -50, -1, -np.inf]), np.float32([900, 900, -20, 1, np.inf]))
    decoded = ActionCodec(space, scale=4).decode(np.float32([[-1], [1], [1e4]]).repeat(5, axis=1))
    assert decoded.tolist() == [[-4, 0, -28, -1, -4], [4, 8, -20, 1, 4], [900, 900, -20, 1, 4e4]]


@pytest.mark.parametrize(
    ("kwargs", "scale"),
    [
        ({"low": -1e4, "high": 1e4}, 1),
        ({"low": -1e4, "high": 1e4, "unit": 64}, 64),
        ({"low": -3e38, "high": 3e38}, 1),
        ({"low": -1e4, "high": 1e4, "unit": 1e4}, None),
        ({"low": -1e4, "high": 1e4, "has_target": False}, None),
    ],
    ids=["loose", "larger unit", "no bound", "all of it is useful", "only a cost of effort"],
)
def test_the_scale_is_that_of_the_task(kwargs, scale):
    config = load_settings({"env": {"id": "awkward_envs:Aim", "kwargs": kwargs, "action_scale": 1}})
    assert find_action_scale(find_adapters(config).training, config.env, 0, 0) == scale


def test_a_task_with_loose_bounds_is_learned_and_the_policy_keeps_the_scale(tmp_path):
    kwargs = {"low": -5000, "high": 5000}
    assert train_on_defaults(tmp_path / "first", "Aim", 10_000, kwargs)["score"] > -0.2
    assert play(evopuffer.load_policy(tmp_path / "first"), 20).mean() > -0.2
    assert evopuffer.evaluate(tmp_path / "first", 20).mean > -0.2
    assert evopuffer.resume(tmp_path / "first", {"train.total_steps": 11_000}, quiet=True).score > -0.2

    # By itself, this env would get a scale of 4.
    start = {"warm_start": str(tmp_path / "first")}
    train_on_defaults(tmp_path / "second", "Aim", 2000, kwargs | {"unit": 4}, train=start)
    assert load_settings(tmp_path / "second/config.yaml").env.action_scale == 1
    with pytest.raises(ConfigError, match=r"env\.action_scale"):
        train_on_defaults(tmp_path / "third", "Aim", 2000, kwargs, train=start, env={"action_scale": None})
