"""Self-play in games that need mixed play, and the yardsticks that measure it."""

import json

import numpy as np
import pytest
from pettingzoo.classic import connect_four_v3
from suite import yardsticks

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.envs.importing import Reference
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.perfect_information import has_perfect_information

from helpers import FIXED_SHAPES, ROOT, assert_resumes_exactly, small_config, train_small

KUHN = {"id": "suite.envs.open_spiel_game:Game", "kwargs": {"name": "kuhn_poker"}}
COMPETITIVE = {"mode": "competitive"}


class Uniform:
    """It stands for a policy that takes every legal action equally often."""

    def probabilities(self, observations):
        return {agent: own["action_mask"] / own["action_mask"].sum() for agent, own in observations.items()}


@pytest.mark.parametrize(
    ("env", "is_perfect"),
    [
        ("game_envs:Nim", True),
        ("pettingzoo.classic.tictactoe_v3", True),
        ("pettingzoo.classic.connect_four_v3", True),
        ("pettingzoo.classic.rps_v2", False),
        ("pettingzoo.classic.rps_v2:env", False),
        (KUHN, False),
        (KUHN | {"kwargs": {"name": "leduc_poker"}}, False),
    ],
)
def test_hidden_cards_and_moves_are_found_from_random_games(env, is_perfect):
    adapter = find_adapters(load_settings(small_config(env=env, agents=COMPETITIVE))).training
    assert has_perfect_information(adapter, 60) == is_perfect


def test_the_defaults_learn_to_bluff_and_the_policy_samples_and_a_resume_equals_the_unbroken_run(tmp_path):
    train = {"total_steps": 150_000, "threads": 1, "run_dir": str(tmp_path / "run"), "keep_checkpoints": 4}
    env = KUHN | {"workers": 0, "reset_each_generation": True}
    result = evopuffer.train({"env": env, "agents": COMPETITIVE, "evolution": FIXED_SHAPES, "train": train}, quiet=True)
    policy = evopuffer.load_policy(result.run_dir)
    # No fixed choice of moves does better than 1/6.
    assert yardsticks.exploitability(policy, "kuhn_poker", greedy=False) < 0.12
    assert yardsticks.exploitability(policy, "kuhn_poker", greedy=True) > 0.166
    first_move_with_a_king = {"observation": np.float32([1, 0, 0, 0, 1] + [0] * 6), "action_mask": np.int8([1, 1])}
    policy.reset(seed=0)
    assert {policy.act({"player_0": first_move_with_a_king})["player_0"] for _ in range(200)} == {0, 1}
    assert_resumes_exactly(result.run_dir, tmp_path / "resumed", 2)


@pytest.mark.parametrize(
    ("env", "agents", "is_greedy"),
    [("game_envs:Nim", {}, True), ("game_envs:Nim", {"mixed_play": True}, False), (KUHN, {"mixed_play": False}, True)],
)
def test_a_policy_is_greedy_with_perfect_information_unless_the_config_says_otherwise(tmp_path, env, agents, is_greedy):
    train_small(tmp_path, env, agents=COMPETITIVE | agents, evolution=FIXED_SHAPES, train={"total_steps": 4000})
    assert json.loads((tmp_path / "summary.json").read_text())["deterministic"] == is_greedy


def test_the_yardsticks_give_the_known_values_of_uniform_play():
    assert yardsticks.exploitability(Uniform(), "kuhn_poker", greedy=False) == pytest.approx(11 / 24)
    # The best replies to random play win 191 games of 192 as the first player, and 887 of 945 as the second.
    assert yardsticks.tictactoe_loss_rate(Uniform(), greedy=False) == pytest.approx((191 / 192 + 887 / 945) / 2)


def test_the_connect_four_player_wins_or_blocks_whenever_the_env_shows_that_one_move_would():
    play, rng = Reference(f"{ROOT}/envs/examples/win_or_block.py:play").load(), np.random.default_rng(0)
    env, urgent_turns = connect_four_v3.raw_env(), 0

    def winning_columns(player):
        board, selected, columns = list(env.board), env.agent_selection, []
        for column in env._legal_moves():
            env.board[max(cell for cell in range(column, 42, 7) if not board[cell])] = player + 1
            env.agent_selection = env.possible_agents[player]
            columns += [column] * bool(env.check_for_winner())
            env.board, env.agent_selection = list(board), selected
        return columns

    for _ in range(30):
        env.reset()
        while not any(env.terminations.values()):
            player, observation = env.possible_agents.index(env.agent_selection), env.observe(env.agent_selection)
            urgent = winning_columns(player) or winning_columns(1 - player)
            column = play(observation, observation["action_mask"], rng)
            assert column in (urgent or env._legal_moves())
            urgent_turns += bool(urgent)
            env.step(column)
    assert urgent_turns > 60
