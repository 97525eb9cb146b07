# One agent learns Connect Four by self-play, in about a quarter of an hour. The board is small enough to be read flat.
# The game needs many steps more than it needs a search, and a population would take several times as long over them.
# Score it with: evopuffer evaluate RUN --opponent envs/examples/win_or_block.py:play
env:
  id: pettingzoo.classic.connect_four_v3
  num_envs: 128

population:
  size: 1

agents:
  mode: competitive

network:
  hidden: [256, 256]
  activation: relu

ppo:
  # Positions seldom repeat, so more passes over the same games would teach the critic their outcomes by heart.
  reuse_rollouts: 0
  critic_epochs: 0
  epochs: 3
  horizon: 32
  minibatch_size: 256
  learning_rate: [1.5e-3, 0]
  # A mistake is punished within a few moves, and what follows is mostly noise.
  gamma: 0.9
  gae_lambda: 0.6
  entropy_coef: 0.25    # keeps unusual positions in play
  magnet_coef: 0.3

train:
  total_steps: 8e6
