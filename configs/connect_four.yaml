# Connect Four by self-play. The board is small enough to be read flat.
env:
  id: pettingzoo.classic.connect_four_v3
  num_envs: 16

agents:
  mode: competitive
  self_play: 0.25       # more games against others, which play other lines

ppo:
  entropy_coef: 0.05    # keeps unusual positions in play
  gamma: 0.9            # a quick win counts for more

evolution:
  genes:
    gamma: {min: 0.8, max: 0.97}
    entropy_coef: frozen  # ratings come from sampled moves, which would favour less of it

train:
  total_steps: 6e5
