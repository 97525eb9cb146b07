# evopuffer run format 1
env:
  id: pixel_envs:Catch
  kwargs: {}
  backend: gymnasium
  wrappers: [last_actions]
  action_bounds: rescale
  action_mask: auto
  image_layout: auto
  num_envs: 16
  surplus_envs: 0
  workers: 0
  timeout: 600.0
  restarts: 0
  reset_each_generation: false
  evaluation:
    kwargs: {}
    wrappers: null
    num_envs: null
population:
  size: 1
  final_size: 1
network:
  hidden: [16]
  critic_hidden: null
  activation: tanh
  convolutions: [[4, 2, 2], [8, 3, 1]]
  latent: 32
  recurrent: lstm
  lstm_size: 16
  shared: auto
  encoder: null
  encoder_kwargs: {}
ppo:
  learning_rate: [0.006, 0.0]
  gamma: 0.9
  gae_lambda: 0.95
  horizon: 20
  minibatch_size: 160
  epochs: 4
  sequence_length: 5
  clip_range: 0.2
  value_clip_range: null
  entropy_coef: 0.001
  value_coef: 0.5
  max_grad_norm: 0.5
  target_kl: null
  normalize_observations: true
  normalize_rewards: true
evolution:
  strategy: tournament
  generations: 5
  tournament_size: 2
  elites: 1
  replace_share: 0.25
  noise_gate: 2.0
  gene_rate: 0.4
  genes:
    learning_rate:
      min: 0.0003
      max: 0.01
    gamma:
      min: 0.9
      max: 0.999
    gae_lambda:
      min: 0.8
      max: 0.99
    entropy_coef:
      min: 0.0001
      max: 0.03
    clip_range:
      min: 0.1
      max: 0.4
    value_coef:
      min: 0.25
      max: 1.0
    epochs:
      min: 2
      max: 12
    minibatch_size:
      min: 64
      max: 512
  architecture:
    rate: 0.5
    min_width: 16
    max_width: 256
    min_depth: 1
    max_depth: 4
    min_channels: 8
    max_channels: 96
    max_convolutions: 4
    max_kernel: 6
    max_latent: 512
fitness:
  episodes: 16
  min_episodes: 2
  pick_episodes: 2
  score_episodes: 50
  max_episode_steps: 5
train:
  total_steps: 60000
  seed: 0
  engine: auto
  device: auto
  precision: auto
  compression: none
  memory_gb: null
  threads: 1
  run_dir: fx2
  checkpoint_every: 1
  checkpoint_seconds: 300.0
  keep_checkpoints: 3
  warm_start: null
  warm_start_from: population
