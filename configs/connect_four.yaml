# Connect Four by self-play. The board is small enough to be read flat.
env:
  id: pettingzoo.classic.connect_four_v3
  num_envs: 16

agents:
  mode: competitive

ppo:
  entropy_coef: 0.02    # keeps unusual positions in play

evolution:
  genes:
    entropy_coef: frozen  # ratings come from sampled moves, which would favour less of it

train:
  total_steps: 8e5
