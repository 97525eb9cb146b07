# This trains on 200 easy levels of Procgen's CoinRun, and scores the winner on unseen levels. It is meant for a GPU.
# Needs: pip install envpool, and the system's Qt 5 (on Debian, apt install libqt5gui5)
env:
  id: CoinrunEasy-v0
  backend: envpool
  num_envs: 4
  kwargs: {num_levels: 200}
  evaluation:
    kwargs: {start_level: 200, num_levels: 0}

population:
  size: 4

network:
  hidden: []

ppo:
  learning_rate: [5e-4, 0]
  gamma: 0.999
  entropy_coef: 0.01
  epochs: 3
  reuse_rollouts: 0
  critic_lr_scale: 1
  minibatch_size: 512

evolution:
  genes:
    reuse_rollouts: frozen
    learning_rate: {min: 1e-4, max: 1e-3}
    gamma: {min: 0.98, max: 0.999}
    epochs: {min: 1, max: 4}
    minibatch_size: {min: 256, max: 1024}

train:
  total_steps: 5e7
