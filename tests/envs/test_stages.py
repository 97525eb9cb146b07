"""What a stage does to an env, and what is refused before training."""

from collections import Counter
from contextlib import closing

import gymnasium
import numpy as np
import pytest

import evopuffer
from evopuffer.config.loading import dump_config, load_settings
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.errors import ConfigError

from helpers import small_config, train_small

LADDER, NATIVE = "stage_envs:buried", "stage_envs:NativeLadder"
GROWING = {"start": 5, "min": 1, "max": 9}


def resolved_stages(**curriculum):
    config = load_settings({"env": {"id": "any"}, "curriculum": {"threshold": 1} | curriculum})
    return config.curriculum.resolved_stages()


def episodes(env, curriculum, stages, count=1, workers=0, odds=(), ranges=()):
    """Play at least `count` episodes on each stage in turn. Return the raw return and the variant of each."""
    sections = {"curriculum": {"threshold": 1} | curriculum, "population": {"size": 1}}
    config = load_settings(small_config(env=env, **sections), {("env", "workers"): workers})
    found = []
    with closing(VecEnv(config, find_adapters(config), RankSlice(range(1), 1), 2)) as vec_env:
        buffers, rows = vec_env.buffers, vec_env.training.rows.ravel()
        for stage in stages:
            vec_env.set_stage(stage, odds, ranges)
            vec_env.reset(vec_env.training, rows, rows + 1)
            totals, ended = np.zeros(buffers.shape.rows), []
            while len(ended) < count:
                for buffer_group in vec_env.training.buffer_groups:
                    vec_env.step(buffer_group)
                    vec_env.wait(buffer_group)
                totals += buffers.raw_rewards
                ended += zip(totals[buffers.raw_ended], buffers.variants[buffers.raw_ended], strict=True)
                totals[buffers.raw_ended] = 0
            found.append(ended)
    return found


def returns(*arguments, **options):
    return [{total for total, _ in stage} for stage in episodes(*arguments, **options)]


@pytest.mark.parametrize(
    ("ladder", "values"),
    [
        ({"start": 1, "step": 2, "max": 6}, [1, 3, 5, 6]),
        ({"start": 0, "step": 0.1, "max": 0.4}, [0.0, 0.1, 0.2, 0.3, 0.4]),
        ({"start": 10, "step": -4, "max": 2}, [10, 6, 2]),
        ({"start": 3, "step": 1, "max": 3}, [3]),
    ],
)
def test_start_step_and_max_end_on_the_max_and_keep_whole_numbers_whole(ladder, values):
    found = [stage.parameters["x"] for stage in resolved_stages(parameter="x", **ladder)]
    assert [(value, type(value)) for value in found] == [(value, type(value)) for value in values]


def test_parameters_move_together_each_to_its_own_max():
    stages = resolved_stages(parameter=["a", "b"], via="kwargs", start=1, step=[1, 5], max=[4, 6])
    assert [stage.kwargs for stage in stages] == [
        {"a": 1, "b": 1},
        {"a": 2, "b": 6},
        {"a": 3, "b": 6},
        {"a": 4, "b": 6},
    ]


def test_a_curriculum_is_saved_as_it_was_given(tmp_path):
    stages = [{"value": 0, "threshold": 0}, {"value": {"min": 1.0, "max": 2.0}, "wrappers": ["clip_reward"]}, {}]
    config = load_settings(small_config(curriculum={"parameter": "x", "stages": stages, "max_steps": 1e3}))
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_settings(tmp_path / "saved.yaml").model_dump()["curriculum"]["stages"] == stages


@pytest.mark.parametrize("workers", [0, 2])
def test_each_kind_of_change_reaches_the_env_under_its_wrappers_and_is_undone_by_the_next_stage(workers):
    stages = [
        {"parameters": {"pay": 20}},
        {"parameters": {"pay": 20, "bonus": 300}},
        {"parameters": {"set_bonus": 500}},
        {"options": {"tip": 4000}},
        {"kwargs": {"base": 50_000}},
        {"id": "stage_envs:Ladder", "parameters": {"pay": 7}},
        {},
    ]
    env = {"id": LADDER, "wrappers": ["clip_reward"]}
    found = returns(env, {"stages": stages}, [0, 1, 2, 3, 4, 5, 6, 1, 0], count=6, workers=workers)
    assert found == [{20}, {320}, {501}, {4001}, {50_001}, {7}, {1}, {320}, {20}]


@pytest.mark.parametrize(
    "env",
    [
        NATIVE,
        {"id": NATIVE, "wrappers": ["clip_reward"]},
        "stage_envs:vector",
        {"id": "stage_envs:vector", "kwargs": {"processes": True}},
    ],
)
def test_parameters_reach_native_and_vector_envs(env):
    stages = [{"parameters": {"pay": 20}}, {"parameters": {"pay": 30, "bonus": 0.5}}, {}]
    found = returns(env, {"stages": stages}, [0, 1, 2, 0], count=6)
    assert found == [{20}, {30.5}, {1}, {20}]


def test_kwargs_and_ids_rebuild_native_and_envpool_envs():
    limits = {"parameter": "max_episode_steps", "via": "kwargs", "stages": [{"value": 3}, {"value": 6}]}
    for env in ("native/cartpole", {"id": "CartPole-v1", "backend": "envpool"}):
        assert returns(env, limits, [0, 1, 0], count=8) == [{3}, {6}, {3}]
    mixed = {"stages": [{"parameters": {"pay": 4}}, {"id": LADDER, "kwargs": {"base": 8}}]}
    assert returns(NATIVE, mixed, [0, 1]) == [{4}, {9}]


@pytest.mark.parametrize("env", [LADDER, NATIVE])
def test_a_range_is_drawn_for_each_episode_and_repeats_with_the_seed(env):
    stages = [{"parameters": {"pay": {"min": 2, "max": 5}}}, {"parameters": {"bonus": {"min": 1, "max": 3}}}]
    whole, real, again = episodes(env, {"stages": stages}, [0, 1, 0], count=800)
    counts = Counter(total for total, _ in whole)
    assert sorted(counts) == [2, 3, 4, 5]
    assert all(160 < count < 240 for count in counts.values())
    np.testing.assert_allclose(np.quantile([total for total, _ in real], [0, 0.25, 0.5, 1]), [2, 2.5, 3, 4], atol=0.1)
    assert again == whole


@pytest.mark.parametrize("env", [LADDER, NATIVE])
def test_a_range_on_a_log_scale_is_drawn_as_often_from_each_power_of_ten(env):
    wide = {"min": 1, "max": 1000, "scale": "log"}
    stages = [{"parameters": {"pay": 0, "bonus": wide}}, {"parameters": {"pay": wide}}]
    for found, is_whole in zip(episodes(env, {"stages": stages}, [0, 1], count=1200), (False, True), strict=True):
        totals = np.array([total for total, _ in found])
        np.testing.assert_allclose(np.histogram(totals, [1, 10, 100, 1000])[0] / len(totals), 1 / 3, atol=0.05)
        assert (totals % 1 == 0).all() == is_whole


@pytest.mark.parametrize(
    ("env", "first"),
    [
        (LADDER, {"value": 10}),
        (NATIVE, {"value": 10}),
        ({"id": LADDER, "wrappers": ["stage_envs:Lives"]}, {"value": 10}),
        ({"id": LADDER, "wrappers": ["stage_envs:Lives"]}, {"kwargs": {"base": 9}}),
    ],
)
def test_a_fraction_of_whole_episodes_comes_from_earlier_stages_and_is_marked(env, first):
    curriculum = {"parameter": "pay", "stages": [first, {"value": 20}, {"value": 30}, {"value": 40}]}
    (found,) = episodes(env, curriculum, [2], count=1000, odds=[0.1, 0.3])
    counts = Counter(found)
    assert counts.keys() == {(10, 1), (20, 2), (30, 0)}
    np.testing.assert_allclose([counts[key] / len(found) for key in sorted(counts)], [0.1, 0.3, 0.6], atol=0.03)


@pytest.mark.parametrize(("env", "workers"), [(LADDER, 0), (LADDER, 2), (NATIVE, 0)])
def test_an_episode_at_one_end_of_a_range_draws_the_other_parameters_from_theirs(env, workers):
    limits = {"pay": {"start": 5, "min": 1, "max": 9}, "bonus": {"start": 0.5, "min": 0, "max": 0.99}}
    mix = {"odds": [0.1, 0.2, 0, 0.2], "ranges": [(3, 6), (0.25, 0.75)]}
    (found,) = episodes(env, {"ranges": limits}, [0], count=1500, workers=workers, **mix)
    totals, variants = np.array(found).T
    pays, bonuses = np.divmod(totals, 1)
    np.testing.assert_allclose(np.bincount(variants.astype(int)) / len(found), [0.5, 0.1, 0.2, 0, 0.2], atol=0.03)
    assert [set(pays[variants == variant]) for variant in (0, 1, 2, 4)] == [{3, 4, 5, 6}, {3}, {6}, {3, 4, 5, 6}]
    assert set(bonuses[variants == 4]) == {0.75}
    np.testing.assert_allclose(np.quantile(bonuses[variants < 4], [0, 0.5, 1]), [0.25, 0.5, 0.75], atol=0.03)


def test_a_stages_wrapper_teaches_its_skill_and_counts_for_fitness_only_if_asked(tmp_path):
    stage = {"wrappers": ["stage_envs:Praise"], "parameters": {"pay": 70}}
    raw, metrics = train_small(tmp_path / "raw", LADDER, curriculum={"stages": [stage]})
    assert {row["fitness"] for row in metrics} == {70}
    assert evopuffer.load_policy(raw.run_dir).act(np.zeros(1, np.float32)) == 1
    shaped, _ = train_small(tmp_path / "shaped", LADDER, curriculum={"stages": [stage | {"shaped_fitness": True}]})
    assert shaped.score == 5


def test_a_native_parameter_is_a_kwarg_too_and_an_attribute_of_the_single_env():
    env = find_adapters(load_settings(small_config(env={"id": NATIVE, "kwargs": {"pay": 6}}))).training.make_env()
    for pay in (6, 9):
        env.reset()
        env.unwrapped.pay = 9
        assert sum(env.step(0)[1] for _ in range(5)) == pay
    assert isinstance(env, gymnasium.Env)


def two(second, **curriculum):
    return {"stages": [{"threshold": 1e9}, second]} | curriculum


@pytest.mark.parametrize(
    ("env", "curriculum", "message"),
    [
        (LADDER, two({"parameters": {"pey": 2}}), "stage 1: the env has no parameter 'pey'. Did you mean 'pay'"),
        (LADDER, two({"parameters": {"bonnus": 2}}), "Did you mean 'bonus'"),
        (NATIVE, two({"parameters": {"pey": 2}}), "stage 1: the env has no parameter 'pey'. Did you mean 'pay'"),
        ("stage_envs:vector", two({"parameters": {"pey": 2}}), "stage 1: the env has no parameter 'pey'"),
        (LADDER, two({"parameters": {"pay": [1, 3]}}), r"'pay' is a number, and cannot be \[1, 3\]; a range is"),
        (LADDER, two({"parameters": {"picky": {"min": 0, "max": 4}}}), "(?s)stage 1: .*too hard"),
        (LADDER, two({"kwargs": {"features": 2}}), "stage 1: it changes the observation space from"),
        (LADDER, two({"parameters": {"features": 2}}), "stage 1: it changes the env's space from"),
        (LADDER, two({"id": "Pendulum-v1"}), "stage 1: it changes the observation space"),
        (LADDER, two({"kwargs": {"bass": 2}}), "stage 1: cannot build env .*'bass'"),
        (LADDER, two({"wrappers": ["clip_rewards"]}), "stage 1: wrappers: unknown wrapper"),
        (LADDER, two({}, info_key="wno"), "stage 0: curriculum.info_key is 'wno', but no step's info had it"),
        (LADDER, two({"id": "stage_envs:Silent"}, info_key="won"), "stage 1: curriculum.info_key is 'won'"),
        (NATIVE, two({}, info_key="won"), "curriculum.info_key is 'won', but a native env gives no info"),
        (NATIVE, two({"parameters": {"pay": 1001}}), "stage 1: 'pay' should be a whole number from 0 to 1000"),
        (NATIVE, two({"parameters": {"pay": {"min": 0.5, "max": 2}}}), "should be a whole number"),
        (NATIVE, two({"options": {"tip": 1}, "wrappers": ["clip_reward"]}), "stage 1: .* takes no reset options"),
        (NATIVE, two({"options": {"tip": 1}}), "a native env takes no reset options"),
        ({"id": NATIVE, "kwargs": {"pay": -1}}, {}, "'pay' should be a whole number from 0 to 1000, not -1"),
        ({"id": NATIVE, "kwargs": {"pey": 1}}, {}, "unknown argument 'pey'; it takes max_episode_steps, pay, bonus"),
        ("stage_envs:vector", two({}, review_share=0.1), "rules out curriculum.review_share"),
        ({"id": "CartPole-v1", "backend": "envpool"}, two({"parameters": {"g": 1}}), "set curriculum.via to kwargs"),
        (LADDER, {"ranges": {"pey": GROWING}, "info_key": "won"}, "no parameter 'pey'.*'pay'"),
        (NATIVE, {"ranges": {"pay": GROWING | {"max": 2000}}, "threshold": 1}, "a whole number from 0 to 1000"),
        (LADDER, {"ranges": {"pay": GROWING | {"start": 10}}}, r"start \(10\) lies outside its range, from 1 to 9"),
        (LADDER, {"ranges": {"pay": {"min": 1, "max": 9}}}, r"curriculum\.ranges\.pay\.start"),
        (LADDER, {"ranges": {"pay": GROWING}}, "need to tell success from failure, .* the return was from 5 to 5"),
        (LADDER, two({}, ranges={"pay": GROWING}), "stages is for stages, and ranges take their place"),
        (LADDER, {"ranges": {"base": GROWING}, "via": "kwargs"}, "via should be parameters or options"),
        ("stage_envs:vector", {"ranges": {"pay": GROWING}, "threshold": 1}, "rules out a range"),
        (LADDER, two({"parameters": {"pay": {"min": 0, "max": 1, "scale": "log"}}}), "needs a min above 0"),
        (LADDER, two({"value": 1}), "stage 1 has a value, but there is no curriculum.parameter"),
        (LADDER, two({"treshold": 1}), "in stage 1, unknown key .* Did you mean 'threshold'"),
        (LADDER, two({"value": {"min": 2, "max": 1}}, parameter="pay"), r"min \(2\) is larger than its max"),
        (LADDER, two({"value": {"min": 1, "max": 2}}, parameter="base", via="kwargs"), "which kwargs cannot take"),
        (LADDER, two({"kwargs": {"base": {"min": 1, "max": 2}}}), "which kwargs cannot take"),
        (LADDER, two({"options": {"tip": [{"min": 1, "max": 2}]}}), "a range inside 'tip'"),
        (LADDER, two({"value": [1]}, parameter=["pay", "bonus"]), "has 1 entries for 2 parameters"),
        (LADDER, {"parameter": "pay", "start": 1, "max": 3}, "start needs step too"),
        (LADDER, {"parameter": "pay", "start": 1, "step": -1, "max": 3}, "never lead from 1 to 3"),
        (LADDER, {"parameter": "pay", "start": 0, "step": 1e-300, "max": 1e9}, "more than 1,000 stages"),
        (LADDER, {"parameter": "pay"}, "parameter needs stages, or start, step and max"),
    ],
)
def test_a_bad_curriculum_is_refused_before_anything_is_written(tmp_path, env, curriculum, message):
    with pytest.raises(ConfigError, match=message):
        train_small(tmp_path / "run", env, curriculum=curriculum)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("side", [2, 5, 16])
def test_a_hand_on_the_wall_gets_through_any_maze_in_time_and_a_random_walk_through_no_large_one(side):
    config = load_settings(small_config(env={"id": "native/maze", "kwargs": {"difficulty": side}}))
    env, rng = find_adapters(config).training.make_env(), np.random.default_rng(0)

    def walk(seed, choose):
        observation, length, ended = env.reset(seed=seed)[0], 0, False
        while not ended:
            observation, reward, arrived, late, _ = env.step(choose(observation))
            length, ended = length + 1, arrived or late
            assert reward == arrived
        return length if arrived else None

    lengths = [walk(seed, lambda seen: next(turn for turn in (1, 0, 3, 2) if seen[turn])) for seed in range(30)]
    # No path is shorter than two sides of the maze, and no edge of a tree is walked more than twice.
    assert 2 * (side - 1) <= min(lengths) <= max(lengths) <= 2 * (side**2 - 1)
    assert len(set(lengths)) > 5 or side == 2
    assert any(walk(seed, lambda _: rng.integers(4)) for seed in range(20)) == (side < 16)
