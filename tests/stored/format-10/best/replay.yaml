# evopuffer config format 6, xxh64:1090d1ba33e8f2e0
# A single agent on a new seed, whose genes and shape change as they did along the winner's ancestry.
env:
  id: Pendulum-v1
  kwargs:
    max_episode_steps: 8
  backend: gymnasium
  wrappers: []
  action_bounds: rescale
  action_scale: null
  action_mask: auto
  image_layout: auto
  num_envs: 8
  surplus_envs: 0
  workers: 0
  timeout: 600.0
  restarts: 0
  reset_each_generation: false
  evaluation:
    kwargs: {}
    wrappers: null
    num_envs: 8
  validation:
    kwargs: {}
    wrappers: null
    episodes: null
agents:
  sharing: groups
  groups: {}
  central_critic: false
  mode: cooperative
  reduce: sum
  teams: {}
  yardstick: null
  self_play: 1.0
  mixed_play: false
  pool_size: 8
population:
  size: 1
network:
  hidden: [16]
  critic_hidden: [16]
  activation: tanh
  first_layer_init: fan_in
  log_std_init: auto
  convolutions: null
  latent: 256
  recurrent: none
  lstm_size: 64
  frame_stack: 1
  action_repeat: 1
  shared: auto
  encoder: null
  encoder_kwargs: {}
  critic_only: []
ppo:
  learning_rate: [0.001, 0.0]
  critic_lr_scale: 4.0
  gamma: 0.99
  gae_lambda: 0.95
  horizon: 64
  minibatch_size: 64
  epochs: 2
  critic_epochs: 3
  reuse_rollouts: 3
  sequence_length: 16
  clip_range: 0.2
  value_clip_range: null
  entropy_coef: 0.005
  magnet_coef: 0.0
  noise_correlation: 0.95
  novelty_coef: 0.0
  value_coef: 0.5
  bound_coef: 0.02
  max_grad_norm: 0.5
  target_kl: 0.1
  bootstrap_truncation: auto
  normalize_observations: true
  normalize_rewards: true
q_critic:
  alone: false
  updates_per_step: 0.3
  replay_steps: 1000000
evolution:
  strategy: none
  architecture:
    rate: 0.0
    min_width: 16
    max_width: 256
    min_depth: 1
    max_depth: 4
    min_channels: 8
    max_channels: 96
    max_convolutions: 4
    max_kernel: 6
    max_latent: 512
  schedule: []
fitness:
  source: training
  info_key: null
  info_reduce: last
  minimize: false
  episodes: 64
  min_episodes: 2
  evaluation_episodes: 8
  pick_episodes: 0
  target_episodes: 64
  score_episodes: 2
  max_episode_steps: null
constraints: {}
curriculum:
  parameter: null
  via: parameters
  stages: []
  start: null
  step: null
  max: null
  ranges:
    m:
      start: 1.0
      min: 0.5
      max: 2
  threshold: -100.0
  gate: best
  info_key: null
  confidence: 0.95
  patience: 2
  demote_below: null
  max_steps: null
  review_share: auto
imitation:
  expert: null
  dataset: null
  steps: 20000
train:
  total_steps: 13000
  max_seconds: null
  target_fitness: null
  stop_after_plateau: null
  seed: 1
  engine: auto
  device: auto
  precision: auto
  compression: none
  memory_gb: null
  threads: 1
  run_dir: null
  checkpoint_every: 1
  checkpoint_seconds: 300.0
  keep_checkpoints: 2
  warm_start: null
  warm_start_from: population
  extra_loss: null
log:
  info_keys: []
  trackers: []
  project: evopuffer
  options: {}
  timeout: 60.0
