import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given
from hypothesis import strategies as st

import evopuffer
from evopuffer.envs.spaces.actions import ActionCodec
from evopuffer.envs.spaces.agents import Codecs
from evopuffer.envs.spaces.observations import ObservationCodec
from evopuffer.envs.spaces.structure import pick
from evopuffer.errors import ConfigError
from evopuffer.storage.encoding import decode_codecs, encode_codecs, tensor_bytes

import space_envs
from helpers import ENGINES, play, probe, small_config, train_small
from learning import batches_learned_from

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


def as_row(codec, observation, rows=0):
    floats = np.full((3, codec.size), 9, np.float32)
    codec.write(observation, floats, np.zeros((3, 0), np.uint8), rows)
    return floats[rows]


def test_discrete_spaces_keep_their_start():
    assert ActionCodec(spaces.Discrete(3, start=-1)).for_env(np.float32([[0], [2]])) == [-1, 1]
    assert as_row(ObservationCodec(spaces.Discrete(3, start=-1)), 1).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 1, (3,)), 0.5, "does not fit"),
        (spaces.Box(0, 1, (3,)), [1, 2], "does not fit"),
        (spaces.Box(0, 1, (3, 2)), np.zeros((2, 3)), "does not fit"),
        (spaces.Discrete(3), -1, "outside"),
        (spaces.Discrete(3), 0.5, "outside"),
        (spaces.MultiDiscrete([2, 3]), [2, 0], "outside"),
        (spaces.Dict({"a": spaces.Discrete(2)}), {"b": 0}, r"observation\['a'\] is missing"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(space, observation, message):
    codec = ObservationCodec(space)
    with pytest.raises(ValueError, match=message):
        as_row(codec, observation)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [("clip", [10, 1e-6, 0.5, 0.5, 0.5, 3, 0.5]), ("tanh", [24.621172, 7.310586e-7, 0.5, 0.5, 0.5, 3, 0.5])],
)
def test_bounds_can_be_kept_by_clipping_alone_or_by_tanh(bounds, expected):
    codec = ActionCodec(AWKWARD, bounds)
    np.testing.assert_allclose(codec.for_env(np.full((1, 7), 0.5, np.float32))[0], expected, rtol=1e-6)
    assert codec.head.squashed == ((0, 1, 5) if bounds == "tanh" else ())


def test_a_box_of_whole_numbers_gives_each_an_equal_interval():
    raw = np.linspace(-1, 1, 3000, dtype=np.float32)[:, None]
    actions = ActionCodec(spaces.Box(-1, 1, (1,), np.int8)).decode(raw)
    assert actions.dtype == np.int8
    np.testing.assert_allclose(np.bincount(actions[:, 0] + 1), 1000, atol=1)


starts = st.integers(-3, 3)
shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
leaf_spaces = st.one_of(
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 4), starts),
    st.builds(
        lambda shape, start: spaces.MultiDiscrete(np.full(shape or 2, 3), start=np.full(shape or 2, start)),
        shapes,
        starts,
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(
        lambda shape, dtype: spaces.Box(0, 1, shape, dtype),
        shapes,
        st.sampled_from([np.float16, np.float64, np.uint8, np.int64, np.bool_]),
    ),
)
any_space = st.recursive(
    leaf_spaces,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("cab"), inner, min_size=1).map(lambda parts: spaces.Dict(list(parts.items())))
    ),
    max_leaves=6,
)


@given(any_space, st.sampled_from(["rescale", "clip", "tanh"]))
def test_any_action_is_in_its_space_alone_or_in_a_batch_and_after_saving(space, bounds):
    stored = decode_codecs(*through_a_file(*encode_codecs(Codecs(space, space, bounds))))
    assert stored.difference(Codecs(space, space, bounds)) is None
    raw = stored.head.most_likely(5 * np.random.default_rng(0).standard_normal((4, stored.head.size)), None)
    assert all(space.contains(action) for action in stored.actions.for_env(raw))
    assert data_equivalence(
        stored.actions.decode(raw), concatenate(space, stored.actions.for_env(raw), create_empty_array(space, 4))
    )


def through_a_file(description, tensors):
    return json.loads(json.dumps(description)), safetensors.numpy.load(tensor_bytes(tensors))


@given(any_space)
def test_any_observation_has_the_numbers_of_gymnasiums_flatten_alone_or_in_a_batch(space):
    space.seed(0)
    codec, observations = ObservationCodec(space), [space.sample() for _ in range(3)]
    alone = [as_row(codec, observation) for observation in observations]
    together = as_row(codec, concatenate(space, observations, create_empty_array(space, 3)), slice(3))
    for observation, row in zip(observations, alone, strict=True):
        for field in codec.fields:
            np.testing.assert_allclose(
                row[field.columns], spaces.flatten(field.space, pick(observation, field.path, ""))
            )
    assert codec.size == spaces.flatdim(space)
    np.testing.assert_array_equal(alone, together)


def test_the_order_of_keys_changes_nothing():
    parts = [("b", spaces.Discrete(2)), ("a", spaces.Discrete(3)), ("c", spaces.Box(0, 9, ()))]
    for order in itertools.permutations(parts):
        observation = {key: {"a": 2, "b": 0, "c": 7}[key] for key, _ in order[::-1]}
        assert as_row(ObservationCodec(spaces.Dict(list(order))), observation).tolist() == [7, 0, 0, 1, 1, 0]


@pytest.mark.parametrize(("codec", "root"), [(ObservationCodec, "observation"), (ActionCodec, "action")])
def test_an_unsupported_leaf_is_named_with_its_path(codec, root):
    with pytest.raises(ConfigError, match=rf"{root}\['notes'\]\[1\] is a Text"):
        codec(spaces.Dict({"notes": spaces.Tuple([spaces.Discrete(2), spaces.Text(5)])}))


def test_a_key_that_could_not_be_saved_is_refused():
    with pytest.raises(ConfigError, match=r"has the key \(0, 1\)"):
        ObservationCodec(spaces.Dict({(0, 1): spaces.Discrete(2)}))


def test_only_box_columns_are_standardized():
    env = {"id": "space_envs:Echo", "kwargs": {"case": "nested"}}
    (_, samples), model = batches_learned_from(small_config(env=env, population={"size": 1}), 2)
    assert model.observation_moments.mean == pytest.approx([1000.5], abs=0.2)
    assert np.abs(samples.features[:, 0]) == pytest.approx(1, abs=0.3)
    assert set(samples.features[:, 1:].ravel()) == {0, 1}


def learn_alone(folder, env, engine):
    ppo, train = {"learning_rate": [0.01, 0], "minibatch_size": 64}, {"engine": engine, "total_steps": 12_000}
    # The critic's own epochs would take most of the stacked engine's time.
    ppo |= {"critic_epochs": 0} if engine == "stacked" else {}
    train_small(folder, env, population={"size": 1}, ppo=ppo, train=train)
    return play(evopuffer.load_policy(folder), 30)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "least"), [("FarSign", 1), ("Aim", -0.08)])
def test_awkward_boxes_are_learned(tmp_path, engine, name, least):
    assert learn_alone(tmp_path, probe(name), engine).min() >= least


@pytest.mark.parametrize(
    ("case", "bounds", "engine"),
    [
        *((case, "rescale", "fused") for case in space_envs.CASES),
        ("box", "clip", "fused"),
        ("box", "tanh", "fused"),
        ("nested", "tanh", "stacked"),
    ],
)
def test_each_kind_of_space_is_learned(tmp_path, case, bounds, engine):
    env = {"id": "space_envs:Echo", "kwargs": {"case": case}, "action_bounds": bounds}
    assert learn_alone(tmp_path, env, engine).min() > -0.15
