"""Trains rejax on one of its own config files until it has a score. time_to_score.py runs this with rejax's Python.

It prints the seconds, with imports and compilation but without evaluation, and whether it got there. The score is the
better of the sampled and the greedy policy's, over 128 episodes.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import yaml

STEPS_BETWEEN_SCORES = 10_000


def main(file: str, target: float, most_steps: int, seed: int) -> None:
    start = time.perf_counter()
    import jax
    from rejax import PPO
    from rejax.evaluate import evaluate

    ppo = PPO.create(**yaml.safe_load(Path(file).read_text())["ppo"])
    state = ppo.init_state(jax.random.PRNGKey(seed))
    updates = max(STEPS_BETWEEN_SCORES // (ppo.num_envs * ppo.num_steps), 1)
    train = jax.jit(lambda state: jax.lax.fori_loop(0, updates, lambda _, carry: ppo.train_iteration(carry), state))

    @jax.jit
    def score(state: Any) -> Any:
        def greedy(observation: Any, key: Any) -> Any:
            if ppo.normalize_observations:
                observation = ppo.normalize_obs(state.obs_rms_state, observation)
            return ppo.actor.apply(state.actor_ts.params, observation[None], method="_action_dist").mode().squeeze()

        returns = [evaluate(act, state.rng, ppo.env, ppo.env_params)[1] for act in (ppo.make_act(state), greedy)]
        return jax.numpy.maximum(*(own.mean() for own in returns))

    seconds, has_reached = 0.0, False
    while not has_reached and state.global_step < most_steps:
        state = jax.block_until_ready(train(state))
        seconds += time.perf_counter() - start
        has_reached = bool(score(state) >= target)
        start = time.perf_counter()
    print(json.dumps([seconds, has_reached]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
