"""Envs with several agents: what is learned from, groups, cooperation and the central critic."""

import importlib
import json

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.test import parallel_api_test

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config.loading import load_settings
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.envs.buffers import IDLE
from evopuffer.envs.check import _BRIEF
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.random_play import random_play
from evopuffer.errors import ConfigError
from evopuffer.networks.forward import Inputs, layer_outputs, mlp_inputs

from game_envs import Comings
from helpers import COPYING, ENGINES, first_generation, play_game, read_rows, small_config, train_small
from learning import collect_and_update, recorded_batches, started_training

COMINGS, SIGNAL = "game_envs:Comings", "game_envs:Signal"
SPREAD = {"id": "mpe2.simple_spread_v4", "kwargs": {"max_cycles": 5}}
# With a learning rate of next to nothing, the networks keep their initial weights.
BY_HAND = {
    "gamma": 1,
    "gae_lambda": 1,
    "learning_rate": 1e-30,
    "normalize_rewards": False,
    "normalize_observations": False,
    **PLAIN_PPO,
}
SHORT = {"total_steps": 3000}


def learned_from(env, horizon, rollouts=1, **sections):
    """Train one member on one env. Return each group's samples by rollout, and a function for its critic's values."""
    ppo, env = BY_HAND | {"horizon": horizon} | sections.pop("ppo", {}), {"id": env, "num_envs": 1}
    with started_training(small_config(env=env, population={"size": 1}, ppo=ppo, **sections)) as training:
        (member,) = training.members
        found = {group: [None] * rollouts for group in member.models}
        # The networks keep their weights, which therefore tell whose batch it is.
        groups = {model.network.weights["actor.0.weight"].tobytes(): group for group, model in member.models.items()}
        for rollout in range(rollouts):
            with recorded_batches() as batches:
                collect_and_update(training)
            for batch, network in batches:
                found[groups[network.weights["actor.0.weight"].tobytes()]][rollout] = batch.samples

    def value(group, *features):
        network = member.models[group].network
        return layer_outputs(network.spec, network.weights, "critic", np.float32([features]))[-1].item()

    return found, value


def assert_returns(samples, expected):
    """`expected` holds each sample's observed time and its return."""
    np.testing.assert_allclose(np.column_stack([samples.features[:, -1], samples.returns]), expected, atol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_life_is_a_trajectory_of_its_own_and_nothing_else_is_learned_from(engine):
    found, value = learned_from(COMINGS, 6, agents={"sharing": "none"}, train={"engine": engine})
    assert_returns(found["a_0"][0], [[0, 3], [1, 2]])
    assert_returns(found["a_1"][0], np.add([[0, 15], [1, 14], [2, 12], [3, 9], [4, 5]], [0, value("a_1", 5)]))
    assert_returns(found["a_2"][0], [[3, 15], [4, 11], [5, 6]])
    assert_returns(found["a_3"][0], [[0, 1], [4, 11 + value("a_3", 6)], [5, 6 + value("a_3", 6)]])


def test_a_life_that_outlasts_a_rollout_is_bootstrapped_and_an_absent_agent_gives_no_batch():
    found, value = learned_from(COMINGS, 2, 2, agents={"sharing": "none"})
    assert_returns(found["a_1"][0], np.add([[0, 3], [1, 2]], [0, value("a_1", 2)]))
    assert_returns(found["a_2"][1], [[3, 4 + value("a_2", 4)]])
    assert found["a_2"][0] is found["a_0"][1] is found["a_3"][1] is None


def test_absent_agents_reach_no_normalizer(tmp_path):
    ppo = {"horizon": 6, "minibatch_size": 8}
    train_small(tmp_path, COMINGS, population={"size": 1}, ppo=ppo, train={"total_steps": 500})
    stored = evopuffer.load_policy(tmp_path)._actors["a_0"]._scaler
    times = [0, 1, 0, 1, 2, 3, 4, 3, 4, 5, 0, 4, 5]
    np.testing.assert_allclose([stored.shift[0], 1 / stored.scale[0]], [np.mean(times), np.std(times)], rtol=1e-5)


def test_a_loss_that_arrives_on_the_winners_move_is_credited_to_the_losers_last_move():
    found, _ = learned_from("game_envs:FifthWins", 5, agents={"sharing": "none"}, ppo={"gamma": 0.5})
    assert_returns(found["player_0"][0], [[0, 0.25 + 0.25], [2, 0.5], [4, 1]])
    assert_returns(found["player_1"][0], [[1, -0.5], [3, -1]])


def test_a_move_whose_outcome_lies_beyond_the_rollout_is_learned_from_in_the_next():
    found, value = learned_from("game_envs:FifthWins", 4, 2, agents={"sharing": "none"})
    assert_returns(found["player_1"][0], [[1, value("player_1", 3)]])
    assert_returns(found["player_1"][1], [[3, -1], [1, value("player_1", 3)]])
    # The 0.25 comes after the first of these rollouts, in which the move was made.
    found, value = learned_from("game_envs:FifthWins", 1, 2, agents={"sharing": "none"})
    assert found["player_0"][0] is None
    assert_returns(found["player_0"][1], [[0, 0.25 + value("player_0", 2)]])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_central_critic_reads_the_state_of_each_step_and_of_a_truncation(engine):
    found, value = learned_from(
        COMINGS, 6, agents={"sharing": "none", "central_critic": True}, train={"engine": engine}
    )
    samples = found["a_3"][0]
    assert samples.features.tolist() == [[100, 7, 0], [104, 7, 4], [105, 7, 5]]
    np.testing.assert_allclose(samples.values, [value("a_3", *row) for row in samples.features], atol=1e-4)
    assert samples.returns[-1] == pytest.approx(6 + value("a_3", 106, 7, 6), abs=1e-4)


@pytest.mark.parametrize(("engine", "network"), [("fused", {}), ("stacked", {}), ("stacked", {"recurrent": "lstm"})])
def test_an_actor_never_reads_the_state_and_the_first_ratio_is_one(engine, network):
    sections = {"agents": {"central_critic": True}, "network": network, "train": {"engine": engine}}
    (samples,) = learned_from(COMINGS, 6, **sections)[0]["a"]
    config = load_settings(small_config(env=COMINGS, population={"size": 1}, **sections))
    actor = first_generation(config)[0][0].models["a"].network
    first = samples.features[:, -1] == 0
    blind = samples.features[first] * np.float32([0, 0, 1])
    inputs = Inputs(blind, np.zeros((len(blind), 0), np.uint8), np.zeros((len(blind), 2, 2, 64), np.float32))
    logits = layer_outputs(actor.spec, actor.weights, "actor", mlp_inputs(actor, "actor", inputs, None))[-1]
    log_probs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(
        samples.log_probs[first], log_probs[range(len(blind)), samples.actions[first, 0].astype(int)], atol=1e-6
    )


def test_the_engines_agree_on_an_update_with_a_central_critic(tmp_path):
    weights = []
    for engine in ENGINES:
        train = {"engine": engine, "total_steps": 300}
        train_small(tmp_path / engine, SPREAD, agents={"central_critic": True}, population={"size": 1}, train=train)
        weights.append(evopuffer.load_policy(tmp_path / engine)._actors["agent_0"]._network.weights)
    for name, tensor in weights[0].items():
        np.testing.assert_allclose(tensor, weights[1][name], atol=2e-4, err_msg=name)
    assert (weights[0]["actor.0.weight"].shape, weights[0]["critic.0.weight"].shape) == ((16, 18), (16, 54 + 18))


@pytest.mark.parametrize(
    ("agents", "fitness", "expected", "groups"),
    [
        ({}, {}, 45, {"a": 45}),
        ({"reduce": "mean", "groups": {"early": "a_[01]"}}, {}, 11.25, {"early": 9, "a": 13.5}),
        (
            {"reduce": "min", "sharing": "none"},
            {"source": "evaluation"},
            3,
            {"a_0": 3, "a_1": 15, "a_2": 15, "a_3": 12},
        ),
        ({"reduce": "max", "sharing": "all"}, {}, 15, {"agents": 15}),
        ({}, {"info_key": "won", "max_episode_steps": 6}, 0.5, {"a": 45}),
    ],
)
def test_fitness_is_the_teams_raw_return_and_each_groups_is_logged(tmp_path, agents, fitness, expected, groups):
    env = {"id": COMINGS, "wrappers": ["game_envs:Doubled"]}
    result, metrics = train_small(tmp_path, env, agents=agents, fitness=fitness, train=SHORT)
    assert {row["fitness"] for row in metrics} == {result.score} == {expected}
    assert all({name: group["return"] for name, group in row["groups"].items()} == groups for row in metrics)
    assert evopuffer.evaluate(tmp_path, 2).group_returns == groups


@pytest.mark.parametrize("engine", ENGINES)
def test_groups_with_unlike_spaces_and_a_mask_each_learn_their_part(tmp_path, engine):
    result, _ = train_small(tmp_path, SIGNAL, ppo={"learning_rate": [0.01, 0]}, train={"engine": engine})
    assert result.score > 0.9
    assert np.mean(play_game(evopuffer.load_policy(tmp_path), 30)) > 0.9


def test_an_action_that_the_env_forces_for_one_agent_is_taken_and_not_learned(tmp_path):
    _, metrics = train_small(tmp_path, {"id": SIGNAL, "kwargs": {"force": True}}, train=SHORT)
    assert {row["groups"]["mover"]["return"] for row in metrics} == {0}
    assert set(play_game(evopuffer.load_policy(tmp_path), 5)) <= {0, 1}


@pytest.mark.parametrize(
    ("module", "kwargs"),
    [
        ("mpe2.simple_speaker_listener_v4", {"max_cycles": 4}),
        ("pettingzoo.butterfly.knights_archers_zombies_v10", {"spawn_rate": 2, "max_cycles": 150, "line_death": True}),
    ],
)
def test_a_batch_gives_what_the_raw_env_gives(module, kwargs):
    adapter = find_adapters(load_settings({"env": {"id": module, "kwargs": kwargs}})).training
    env, names, deaths = importlib.import_module(module).parallel_env(**kwargs), list(adapter.agent_spec.agents), 0
    with random_play(adapter, 1, 60) as play:
        buffers = play.buffers
        observations, _ = env.reset(seed=int(buffers.seeds[0]))
        for _ in range(160):
            assert [name for name, kind in zip(names, buffers.kinds, strict=True) if kind < IDLE] == env.agents
            for agent in env.agents:
                seen = observations[agent].astype(np.float32).ravel()
                np.testing.assert_array_equal(buffers.observations[names.index(agent), : len(seen)], seen)
            play.run(1)
            observations, *outcome, _ = env.step(
                {agent: int(buffers.actions[names.index(agent), 0]) for agent in env.agents}
            )
            rewards, terminated, truncated = (
                np.array([by_agent.get(name, 0) for name in names]) for by_agent in outcome
            )
            np.testing.assert_array_equal(buffers.raw_rewards, rewards)
            np.testing.assert_array_equal(buffers.terminated, terminated)
            np.testing.assert_array_equal(buffers.truncated, truncated > terminated)
            assert buffers.raw_ended.all() == (not env.agents)
            deaths += bool(terminated.any() and env.agents)
            observations = observations if env.agents else env.reset()[0]
    assert deaths or "zombies" not in module


def test_groups_are_inferred_from_names_and_split_where_spaces_differ():
    def groups(env_id, **agents):
        return list(
            find_adapters(load_settings({"env": {"id": env_id}, "agents": agents})).training.agent_spec.agents.values()
        )

    assert groups("mpe2.simple_adversary_v3") == ["adversary", "agent", "agent"]
    assert groups("mpe2.simple_adversary_v3:env", groups={"scout": ["agent_1"]}) == ["adversary", "agent", "scout"]
    assert groups(importlib.import_module("mpe2.simple_crypto_v3")) == ["eve", "bob", "alice"]

    class Unlike(Comings):
        def action_space(self, agent):
            return spaces.Discrete(2 + (agent in ("a_1", "a_3")))

    assert groups(Unlike) == ["a", "a_1", "a", "a_1"]


def test_workers_give_the_same_run_and_every_group_mutates_and_replays(tmp_path):
    env = {"id": "mpe2.simple_speaker_listener_v4:env", "kwargs": {"max_cycles": 5}}
    sections = {"evolution": COPYING | {"architecture": {"rate": 1}}, "agents": {"central_critic": True}}
    (_, metrics), (_, again) = (train_small(tmp_path / str(n), env | {"workers": n}, **sections) for n in (0, 2))
    assert metrics == again
    changes = [
        mutation
        for mutation in read_rows(tmp_path / "0/lineage.jsonl")[0]["mutations"]
        if mutation["kind"] == "architecture"
    ]
    assert {mutation["group"] for mutation in changes} == {"speaker", "listener"}
    shape = [{key: mutation[key] for key in ("operation", "network", "to", "group")} for mutation in changes]
    schedule = {"strategy": "none", "schedule": [{"at": 0.5, "shape": shape}]}
    train_small(tmp_path / "replay", env, evolution=schedule, population={"size": 1}, train=SHORT)
    assert read_rows(tmp_path / "replay/lineage.jsonl")[0]["mutations"] == changes


def test_lstms_and_a_central_critic_go_through_mutations_of_the_trunk(tmp_path):
    sections = {"agents": {"central_critic": True}, "network": {"recurrent": "lstm", "lstm_size": 8, "hidden": []}}
    evolution = COPYING | {"patience": 1, "architecture": {"rate": 1, "min_width": 4}}
    result, _ = train_small(tmp_path, "game_envs:Comings", evolution=evolution, train=SHORT, **sections)
    assert any(
        "lstm" in mutation.get("operation", "")
        for birth in read_rows(tmp_path / "lineage.jsonl")
        for mutation in birth["mutations"]
    )
    assert play_game(evopuffer.load_policy(tmp_path), 2) == [result.score] * 2 == [45, 45]


def test_a_curriculum_sets_parameters_and_options_and_reviews_count_for_nothing(tmp_path):
    stages = [{"parameters": {"pay": 2}}, {"options": {"tip": 1}, "wrappers": ["game_envs:Doubled"]}, {}]
    curriculum = {"stages": stages, "threshold": 60, "review_share": 0.5}
    _, metrics = train_small(tmp_path, COMINGS, curriculum=curriculum, evolution={"generations": 10})
    assert {(row["stage"], row["fitness"]) for row in metrics} == {(0, 90), (1, 45 + 13)}
    assert play_game(evopuffer.load_policy(tmp_path), 1) == [2 * (45 + 13)]


def test_a_stage_may_lengthen_the_time_limit(tmp_path):
    curriculum = {"parameter": "max_cycles", "stages": [{"value": 2, "threshold": 1}, {"value": 20}]}
    result, _ = train_small(tmp_path, "game_envs:Long", curriculum=curriculum)
    assert (result.stage, result.score, evopuffer.evaluate(tmp_path, 2).capped) == (1, 2, 0)


def test_the_native_example_is_learned_and_is_a_pettingzoo_env_too(tmp_path):
    train = {"total_steps": 60_000}
    result, _ = train_small(tmp_path, {"id": "native/cover", "num_envs": 16}, population={"size": 1}, train=train)
    policy = evopuffer.load_policy(tmp_path)
    # Random play returns about -52.
    assert np.mean(play_game(policy, 30)) > -38
    parallel_api_test(policy.make_env(), 60)
    assert json.loads((tmp_path / "summary.json").read_text())["score_steps"] == 4 * 25
    assert result.steps <= 60_000


@pytest.mark.parametrize(
    ("env", "sections", "message"),
    [
        ("game_envs:Nameless", {}, "'game_envs:Nameless' has no fixed list of possible_agents"),
        (SIGNAL, {"agents": {"sharing": "all"}}, "'seer' and 'mover' cannot share a network.* observation space"),
        (SIGNAL, {"agents": {"groups": {"both": ["*"]}}}, "agents.groups.both has both"),
        (SIGNAL, {"agents": {"groups": {"x": ["sear"]}}}, "groups.x: 'sear' names no agent. Did you mean 'seer'"),
        (SIGNAL, {"agents": {"groups": {"x": []}}}, "agents.groups.x names no agent"),
        (COMINGS, {"agents": {"groups": {"x": ["a_0"], "y": ["a_*"]}}}, "puts 'a_0' in both x and y"),
        (SIGNAL, {"agents": {"central_critic": True}}, r"central_critic needs a state\(\)"),
        (SIGNAL, {"agents": {"yardstick": "random"}}, "yardstick does nothing unless mode is competitive"),
        ({"id": SIGNAL, "wrappers": ["clip_reward"]}, {}, "clip_reward is for one agent"),
        ({"id": SIGNAL, "surplus_envs": 1, "workers": 2}, {}, "env.surplus_envs is only for envs with one agent"),
        (COMINGS, {"curriculum": {"stages": [{"parameters": {"pey": 2}}]}}, "no parameter 'pey'. Did you mean 'pay'"),
        (
            "game_envs:Long",
            {"curriculum": {"stages": [{"parameters": {"choices": 7}}]}},
            "changes an agent or its spaces",
        ),
        ("CartPole-v1", {"agents": {"mode": "competitive"}}, "agents.mode is only for PettingZoo envs"),
        ("mpe2.simple_spread_v1", {}, "Did you mean 'mpe2.simple_spread_v4'"),
    ],
)
def test_bad_agents_are_refused_by_name_before_anything_is_written(tmp_path, env, sections, message):
    with pytest.raises(ConfigError, match=message):
        train_small(tmp_path / "run", env, **sections)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Gatecrasher", "the agent 'a_2' is not one of possible_agents"),
        ("Misfiled", r"none of its agents \(\['a_0', 'a_1', 'a_3'\]\) has an observation"),
        ("OldStyle", r"reset should return \(observations, infos\)"),
        ("Stuck", "allows no action, for agent 'seer'"),
    ],
)
def test_a_fault_of_one_agent_names_it(tmp_path, env, message):
    with pytest.raises(evopuffer.EvopufferError, match=message):
        train_small(tmp_path, f"game_envs:{env}")


def test_check_shows_each_group_and_warns_of_a_zero_sum_game(capsys, monkeypatch):
    monkeypatch.setattr("evopuffer.report.env_check._MEASURE_SECONDS", 0.01)
    monkeypatch.setattr("evopuffer.envs.check._LONG", _BRIEF)
    assert main(["check", SIGNAL]) == main(["check", "pettingzoo.classic.tictactoe_v3"]) == 0
    signal, board = capsys.readouterr().out.split("pettingzoo.classic")
    assert all(text in signal for text in ("Observations of seer", "Actions of mover", "info['action_mask']"))
    assert ("summed to 0" in signal, "summed to 0" in board) == (False, True)


@pytest.mark.parametrize("network", [{}, {"recurrent": "lstm", "lstm_size": 4}], ids=["MLP", "LSTM"])
def test_an_unchanged_policy_reuses_the_lives_of_a_rollout_as_it_first_learned_them(network):
    def tables(rollouts, reuse):
        found, _ = learned_from(COMINGS, 9, rollouts, ppo={"reuse_rollouts": reuse}, network=network)
        return [np.column_stack([own[-1].features, own[-1].log_probs, own[-1].returns]) for own in found.values()]

    for first, second, both in zip(tables(1, 0), tables(2, 0), tables(2, 1), strict=True):
        in_order = (rows[np.lexsort(rows.round(4).T)] for rows in (both, np.vstack([second, first])))
        np.testing.assert_allclose(*in_order, atol=1e-5)
