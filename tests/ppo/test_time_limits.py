"""A truncation is a real end if the agent can see it coming, and otherwise bootstraps."""

import json

import pytest

import evopuffer

from device_envs import on_device
from helpers import FIXED_SHAPES, small_config, train_on_defaults

VISIBLE = {
    "counter": True,
    "wrapping counter": True,
    "last step": True,
    "sine": True,
    "repeating": False,
    "none": False,
}


@pytest.mark.parametrize(("clock", "is_visible"), VISIBLE.items())
def test_the_run_reads_from_the_steps_whether_the_end_can_be_seen_and_says_so(tmp_path, capsys, clock, is_visible):
    summary = train_on_defaults(tmp_path, "Orchard", 4000, {"clock": clock}, quiet=False)
    assert summary["bootstrap_truncation"] == {"agent": not is_visible}
    said = [line for line in capsys.readouterr().out.splitlines() if "a truncation coming" in line]
    assert ["real end" in line for line in said] == [is_visible]


@pytest.mark.parametrize(
    ("env", "bootstraps"),
    [
        ({"id": "native/pendulum", "kwargs": {"max_episode_steps": 20}}, True),
        ({"id": "FrozenLake-v1", "kwargs": {"max_episode_steps": 5}}, True),
        (
            {
                "id": "Pendulum-v1",
                "kwargs": {"max_episode_steps": 20},
                "wrappers": ["gymnasium.wrappers.TimeAwareObservation"],
            },
            False,
        ),
        (on_device("isaac_like"), True),
    ],
    ids=["native", "grid", "time-aware", "device"],
)
def test_other_envs_get_the_right_answer(tmp_path, env, bootstraps):
    evopuffer.train(small_config(tmp_path, env, evolution=FIXED_SHAPES, train={"total_steps": 3000}), quiet=True)
    assert json.loads((tmp_path / "summary.json").read_text())["bootstrap_truncation"] == {"agent": bootstraps}


@pytest.mark.parametrize("setting", ["auto", True])
def test_nothing_after_a_real_end_is_valued_unless_the_setting_says_so(tmp_path, setting):
    summary = train_on_defaults(
        tmp_path, "Orchard", 20_000, {"clock": "counter"}, ppo={"bootstrap_truncation": setting}
    )
    # Before the last step, with six trees, only one picking is left.
    (value,) = evopuffer.load_policy(tmp_path).values([[6, 11, 0]])
    if setting == "auto":
        assert summary["score"] > 41
        assert value == pytest.approx(6, abs=1.5)
    else:
        # The value bootstraps from a time that no step starts in, so nothing ties it to the rewards.
        assert abs(value - 6) > 5
