# Connect Four by self-play. The board is small enough to be read flat.
env:
  id: pettingzoo.classic.connect_four_v3
  num_envs: 16

agents:
  mode: competitive
  self_play: 0.3
  pool_size: 3          # the untrained founder is then met often, and brings up positions that good play never does

network:
  hidden: [128, 128]
  activation: relu

ppo:
  entropy_coef: 0.02

evolution:
  genes:
    entropy_coef: frozen  # ratings come from sampled moves, which would favour less of it

train:
  total_steps: 6e5
