"""Times rejax's compiled training loop on gymnax's CartPole. peers.py runs this with the Python that has rejax.

It compiles, prints a line, waits for a line, and then prints its steps per second.
"""

import json
import sys
import time
from typing import Any

import jax
from rejax import PPO


def main(members: int, updates: int, settings: dict[str, Any]) -> None:
    ppo = PPO.create(env="CartPole-v1", **settings)
    states = jax.vmap(ppo.init_state)(jax.random.split(jax.random.PRNGKey(0), members))

    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, updates, lambda _, carry: ppo.train_iteration(carry), state)

    # One member is faster without vmap.
    states = states if members > 1 else jax.tree.map(lambda leaf: leaf[0], states)
    compiled = jax.jit(jax.vmap(train) if members > 1 else train).lower(states).compile()
    print("ready", flush=True)
    input()
    start = time.perf_counter()
    jax.block_until_ready(compiled(states))
    print(members * updates * ppo.num_envs * ppo.num_steps / (time.perf_counter() - start))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
