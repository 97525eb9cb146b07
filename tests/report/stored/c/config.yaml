# evopuffer run format 6, xxh64:871ce45d8fcbf8bd
# trained in "/"
env:
  id: native/cartpole
  kwargs: {}
  backend: gymnasium
  wrappers: []
  action_bounds: rescale
  action_scale: null
  action_mask: auto
  image_layout: auto
  num_envs: 4
  surplus_envs: 0
  workers: 0
  timeout: 600.0
  restarts: 0
  reset_each_generation: false
  evaluation:
    kwargs: {}
    wrappers: null
    num_envs: null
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
  size: 4
  island_size: 4
network:
  hidden: [16, 16]
  critic_hidden: null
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
  horizon: 32
  minibatch_size: 128
  epochs: 3
  critic_epochs: auto
  reuse_rollouts: auto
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
  target_kl: null
  bootstrap_truncation: auto
  normalize_observations: true
  normalize_rewards: true
q_critic:
  alone: false
  updates_per_step: 0.3
  replay_steps: 1000000
evolution:
  strategy: tournament
  pooling: true
  generations: 10
  tournament_size: 2
  elites: 1
  replace_share: 0.25
  noise_gate: 0.0
  patience: null
  gene_rate: 0.4
  restart_after: 0
  share_across_processes: true
  max_cost: 3.0
  schedule: []
  env_genes: {}
  genes:
    learning_rate:
      min: 0.0001
      max: 0.004
      scale: log
    gamma:
      min: 0.95
      max: 0.9999
      scale: 1-x
    gae_lambda:
      min: 0.8
      max: 0.99
      scale: 1-x
    entropy_coef:
      min: 0.001
      max: 0.03
      scale: log
    magnet_coef: frozen
    epochs:
      min: 1
      max: 10
      scale: log
    reuse_rollouts:
      min: 0
      max: 5
      scale: linear
    critic_epochs:
      min: 0
      max: 4
      scale: linear
    critic_lr_scale: frozen
    horizon: frozen
    minibatch_size: frozen
    sequence_length: frozen
    clip_range: frozen
    value_clip_range: frozen
    noise_correlation: frozen
    novelty_coef: frozen
    value_coef: frozen
    max_grad_norm: frozen
    target_kl: frozen
    width: frozen
    depth: frozen
    activation: frozen
    return_horizon:
      choices: [episode, immediate, long, short]
    memory:
      choices: [frames, lstm]
    action_repeat:
      choices: [4, 8, 16]
    exploration:
      choices: [less_noise, noise, novelty]
    q_critic: frozen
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
  weights:
    noise: 0.0
    dormant: 0.0
fitness:
  source: training
  info_key: null
  info_reduce: last
  minimize: false
  episodes: 64
  min_episodes: 2
  evaluation_episodes: 8
  pick_episodes: 2
  target_episodes: 64
  score_episodes: 4
  max_episode_steps: null
constraints: {}
curriculum:
  parameter: null
  via: parameters
  stages: []
  start: null
  step: null
  max: null
  ranges: {}
  threshold: null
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
  total_steps: 10000
  max_seconds: null
  target_fitness: null
  stop_after_plateau: null
  seed: 0
  engine: auto
  device: auto
  precision: auto
  compression: none
  memory_gb: null
  threads: 1
  run_dir: tmp/runs/c
  checkpoint_every: 1
  checkpoint_seconds: 300.0
  keep_checkpoints: 3
  warm_start: null
  warm_start_from: population
  extra_loss: null
log:
  info_keys: []
  trackers: []
  project: evopuffer
  options: {}
  timeout: 60.0
