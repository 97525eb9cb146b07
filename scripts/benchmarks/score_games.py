"""Train on an env with several agents, and score each seed's winner in a plain PettingZoo loop.

Arguments other than --seeds and --episodes are those of `evopuffer train`. Seconds cover the whole command.
"""

import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from training_command import scoring_options, train

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.networks.spec import templates_for
from evopuffer.storage.store import CheckpointStore

Player = Callable[[dict[str, Any]], Mapping[str, Any]]
"""A player maps each agent's observation to its action."""

FIRST_SEED = 10_000
ANCESTOR_GAMES = 200


def random_player(env: Any) -> Player:
    rng = np.random.default_rng(0)

    def choose(agent: str, observation: Any) -> int:
        is_masked = isinstance(observation, dict)
        return rng.choice(np.flatnonzero(observation["action_mask"]) if is_masked else env.action_space(agent).n)

    return lambda observations: {agent: choose(agent, observation) for agent, observation in observations.items()}


def team_return(env: Any, player: Player, episodes: int) -> str:
    returns = []
    for seed in range(FIRST_SEED, FIRST_SEED + episodes):
        observations, total = env.reset(seed=seed)[0], 0.0
        while env.agents:
            observations, rewards, *_ = env.step(player({agent: observations[agent] for agent in env.agents}))
            total += sum(rewards.values())
        returns.append(total)
    return f"{statistics.fmean(returns):.1f} ±{statistics.stdev(returns) / episodes**0.5:.1f}"


def record(env: Any, player: Player, opponent: Player, games: int) -> str:
    """Return the wins, draws and losses in a turn-based game for two, taking each side in turn."""
    outcomes = Counter[float]()
    for game in range(games):
        env.reset(seed=FIRST_SEED + game)
        own_agent, total = env.possible_agents[game % 2], 0.0
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            total += reward * (agent == own_agent)
            mover = player if agent == own_agent else opponent
            env.step(None if terminated or truncated else mover({agent: observation})[agent])
        outcomes[np.sign(total)] += 1
    return f"{outcomes[1]}-{outcomes[0]}-{outcomes[-1]}"


def against_ancestors(folder: Path, env: Any, policy: evopuffer.Policy) -> list[str]:
    """Both sides sample their moves, or there would be only two games to play."""
    config, checkpoint = load_settings(folder / "config.yaml"), CheckpointStore(folder / "checkpoints").newest()
    assert checkpoint is not None
    templates, records = templates_for(config.network, checkpoint.agent_spec), []
    for entry, member in zip(checkpoint.run_state.pool, checkpoint.pool, strict=True):
        ancestor = evopuffer.Policy(member.models, checkpoint.agent_spec, config.env, templates, None)
        policy.reset(0)
        ancestor.reset(1)
        players = (partial(side.act, deterministic=False) for side in (policy, ancestor))
        records.append(f"generation {entry.generation}: {record(env, next(players), next(players), ANCESTOR_GAMES)}")
    return records


def main() -> None:
    options, arguments = scoring_options(__doc__)
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            seconds = train(arguments, seed, folder)
            policy = evopuffer.load_policy(folder)
            env = policy.make_env()
            if hasattr(env, "agent_iter"):
                result = f"{record(env, policy.act, random_player(env), options.episodes)} against random; "
                result += ", ".join(against_ancestors(Path(folder), env, policy))
            else:
                result = team_return(env, policy.act, options.episodes)
                result += f"; random play {team_return(env, random_player(env), options.episodes)}" * (seed == 0)
            print(f"seed {seed}, {seconds:.0f} s: {result}", flush=True)


if __name__ == "__main__":
    main()
