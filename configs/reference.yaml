# This is the workload of scripts/benchmarks/reference.py. It has eight identical members and no evolution,
# so that the work per step is fixed and another library can do the same.
env:
  id: native/cartpole
  num_envs: 16

population:
  size: 8

network:
  hidden: [64, 64]
  activation: tanh
  first_layer_init: orthogonal
  log_std_init: 0

ppo:
  learning_rate: 3e-4
  critic_lr_scale: 1
  entropy_coef: 1e-3
  noise_correlation: 0
  horizon: 128
  epochs: 4
  critic_epochs: 0
  reuse_rollouts: 0     # each update is on the newest rollout alone
  minibatch_size: 256
  bound_coef: 0
  bootstrap_truncation: true
  target_kl: null       # no early stop: every epoch is run

evolution:
  strategy: none

train:
  total_steps: 4e6
