"""Train on an env with several agents, and score each seed's winner in a plain PettingZoo loop.

A game for two is scored by the strongest yardstick that the suite has for it.
Arguments other than --seeds and --episodes are those of `evopuffer train`. Seconds cover the whole command.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from training_command import scoring_options, train

import evopuffer

sys.path.append(str(Path(__file__).resolve().parents[1]))
from suite import yardsticks

Player = Callable[[dict[str, Any]], Mapping[str, Any]]
"""A player maps each agent's observation to its action."""

FIRST_SEED = 10_000


def random_player(env: Any) -> Player:
    rng = np.random.default_rng(0)

    return lambda observations: {agent: rng.choice(env.action_space(agent).n) for agent in observations}


def team_return(env: Any, player: Player, episodes: int) -> str:
    returns = []
    for seed in range(FIRST_SEED, FIRST_SEED + episodes):
        observations, total = env.reset(seed=seed)[0], 0.0
        while env.agents:
            observations, rewards, *_ = env.step(player({agent: observations[agent] for agent in env.agents}))
            total += sum(rewards.values())
        returns.append(total)
    return f"{statistics.fmean(returns):.1f} ±{statistics.stdev(returns) / episodes**0.5:.1f}"


def strength(policy: evopuffer.Policy, game: str, episodes: int) -> str:
    greedy = policy.deterministic
    if game.startswith("tictactoe"):
        return f"loses {yardsticks.tictactoe_loss_rate(policy, greedy):.1%} of its games to the best reply"
    if game.startswith("connect_four"):
        return f"wins {yardsticks.connect_four_win_rate(policy, greedy, episodes):.1%} against win_or_block.py"
    return f"exploitability {yardsticks.exploitability(policy, game, greedy):.3f}"


def main() -> None:
    options, arguments = scoring_options(__doc__)
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            seconds = train(arguments, seed, folder)
            policy = evopuffer.load_policy(folder)
            env = policy.make_env()
            if hasattr(env, "agent_iter"):
                result = strength(policy, env.metadata["name"], options.episodes)
            else:
                result = team_return(env, policy.act, options.episodes)
                result += f"; random play {team_return(env, random_player(env), options.episodes)}" * (seed == 0)
            print(f"seed {seed}, {seconds:.0f} s: {result}", flush=True)


if __name__ == "__main__":
    main()
