# evopuffer run format 1
env:
  id: Pendulum-v1
  kwargs: {}
  num_envs: 16
  workers: auto
  timeout: 600.0
  reset_each_generation: false
population:
  size: 2
  final_size: 2
network:
  hidden: [16, 16]
  critic_hidden: null
  activation: tanh
ppo:
  learning_rate: [0.002, 0.0]
  gamma: 0.95
  gae_lambda: 0.95
  horizon: 128
  minibatch_size: 128
  epochs: 6
  clip_range: 0.2
  value_clip_range: null
  entropy_coef: 0.001
  value_coef: 0.5
  max_grad_norm: 0.5
  target_kl: 0.05
  normalize_observations: true
  normalize_rewards: true
evolution:
  strategy: tournament
  generations: 4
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
fitness:
  episodes: 16
  min_episodes: 4
  pick_episodes: 16
  score_episodes: 100
  max_episode_steps: null
train:
  total_steps: 400000
  seed: 0
  engine: auto
  device: auto
  threads: auto
  run_dir: st
  checkpoint_every: 1
  checkpoint_seconds: 300.0
  keep_checkpoints: 3
  warm_start: null
  warm_start_from: population
