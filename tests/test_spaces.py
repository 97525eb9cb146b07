import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import evopuffer
from evopuffer.errors import ConfigError
from evopuffer.spaces.actions import ActionCodec
from evopuffer.spaces.observations import ObservationCodec

from helpers import ENGINES, play, probe, train_small

INF, HUGE = np.inf, np.finfo(np.float32).max
AWKWARD = spaces.Box(np.float32([10, 0, 0, -INF, -INF, 3, -HUGE]), np.float32([30, 1e-6, INF, 2, INF, 3, HUGE]))


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (0, [20, 5e-7, 0, 0, 0, 3, 0]),
        (0.5, [25, 7.5e-7, 0.5, 0.5, 0.5, 3, 0.5]),
        (7, [30, 1e-6, 7, 2, 7, 3, 7]),
        (-7, [10, 0, 0, -7, -7, 3, -7]),
    ],
)
def test_finite_ranges_are_rescaled_half_open_ones_clipped_and_infinite_ones_passed_on(raw, expected):
    np.testing.assert_allclose(ActionCodec(AWKWARD).for_env(np.full((1, 7), raw, np.float32))[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "space",
    [AWKWARD, spaces.Box(-0.1, 0.7, ()), spaces.Box(-0.1, 0.7, (2, 3), np.float64), spaces.Box(0, 1, (1,), np.float16)],
    ids=str,
)
@given(raw=st.floats(-1e6, 1e6, width=32))
def test_the_env_gets_actions_that_its_space_contains(space, raw):
    codec = ActionCodec(space)
    (action,) = codec.for_env(np.full((1, codec.head.size), raw, np.float32))
    assert isinstance(action, np.ndarray)
    assert space.contains(action)


def test_discrete_spaces_keep_their_start():
    assert ActionCodec(spaces.Discrete(3, start=-1)).for_env(np.float32([[0], [2]])) == [-1, 1]
    row = np.ones(3, np.float32)
    ObservationCodec(spaces.Discrete(3, start=-1)).write(1, row)
    assert row.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 1, (3,)), 0.5, "does not fit"),
        (spaces.Box(0, 1, (3,)), [1, 2], "does not fit"),
        (spaces.Box(0, 1, (3, 2)), np.zeros((2, 3)), "does not fit"),
        (spaces.Discrete(3), -1, "outside"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(space, observation, message):
    codec = ObservationCodec(space)
    with pytest.raises(ValueError, match=message):
        codec.write(observation, np.empty(codec.size, np.float32))


@pytest.mark.parametrize("space", [spaces.MultiBinary(2), spaces.Box(0, 5, (2,), np.int64)], ids=str)
def test_an_unsupported_action_space_is_named(space):
    with pytest.raises(ConfigError, match=type(space).__name__):
        ActionCodec(space)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "least"), [("FarSign", 1), ("Aim", -0.08)])
def test_each_kind_of_space_is_learned(tmp_path, engine, name, least):
    ppo, train = {"learning_rate": [0.01, 0], "minibatch_size": 64}, {"engine": engine, "total_steps": 12_000}
    train_small(tmp_path, probe(name), population={"size": 1}, ppo=ppo, train=train)
    assert play(evopuffer.load_policy(tmp_path), 30).min() >= least
