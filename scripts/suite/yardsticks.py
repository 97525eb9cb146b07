"""How well a policy plays a game for two, by measures that training against itself cannot flatter."""

from collections import Counter
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import evopuffer
from evopuffer.envs.importing import Reference

_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
_WIN_OR_BLOCK = "envs/examples/win_or_block.py:play"
_FIRST_SEED = 10_000

Squares = frozenset[int]


def action_odds(policy: evopuffer.Policy, agent: str, observation: dict[str, Any], greedy: bool) -> NDArray[np.float64]:
    (odds,) = policy.probabilities({agent: {key: value[None] for key, value in observation.items()}})[agent]
    return np.eye(len(odds))[odds.argmax()] if greedy else odds


def exploitability(policy: evopuffer.Policy, name: str, greedy: bool) -> float:
    """Return what a best response wins in a game of OpenSpiel's, as the mean over both seats, by its own measure."""
    import pyspiel
    from open_spiel.python import policy as policies
    from open_spiel.python.algorithms import exploitability as measure

    from .envs.open_spiel_game import observation_of

    game = pyspiel.load_game(name)
    table = policies.TabularPolicy(game)
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        player = state.current_player()
        row[:] = action_odds(policy, f"player_{player}", observation_of(state, player), greedy)
    return measure.exploitability(game, table)


def tictactoe_loss_rate(policy: evopuffer.Policy, greedy: bool) -> float:
    """Return the exact chance of a loss, over both sides, to the opponent that makes it the highest."""

    def has_line(squares: Squares) -> bool:
        return any(squares.issuperset(line) for line in _LINES)

    @cache
    def loss_rate(own: Squares, other: Squares, is_own_turn: bool) -> float:
        free = [square for square in range(9) if square not in own | other]
        if has_line(other) or has_line(own) or not free:
            return has_line(other)
        if not is_own_turn:
            return max(loss_rate(own, other | {square}, True) for square in free)
        board = np.array([[square in own, square in other] for square in range(9)], np.int8)
        observation = {"observation": board.reshape(3, 3, 2), "action_mask": 1 - board.sum(axis=1, dtype=np.int8)}
        odds = action_odds(policy, "player_1" if len(own) == len(other) else "player_2", observation, greedy)
        return sum(odds[square] * loss_rate(own | {square}, other, False) for square in free if odds[square])

    return sum(loss_rate(frozenset(), frozenset(), begins) for begins in (True, False)) / 2


def connect_four_win_rate(policy: evopuffer.Policy, greedy: bool, games: int = 1000) -> float:
    """Return the fraction of games won against the player that takes a win and blocks a loss, on each side in turn."""
    env, opponent, rng = policy.make_env(), Reference(_WIN_OR_BLOCK).load(), np.random.default_rng(0)
    outcomes = Counter[float]()
    for game in range(games):
        env.reset()
        policy.reset(seed=_FIRST_SEED + game)
        for agent in env.agent_iter():
            observation, reward, terminated, _, _ = env.last()
            is_own = agent == env.possible_agents[game % 2]
            if terminated:
                outcomes[reward] += is_own
                env.step(None)
            elif is_own:
                env.step(policy.act({agent: observation}, deterministic=greedy)[agent])
            else:
                env.step(opponent(observation, observation["action_mask"], rng))
    return outcomes[1] / games
