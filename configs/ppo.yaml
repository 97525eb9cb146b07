# This is the main example: it evolves a population of PPO agents on Acrobot-v1.
# Only env.id is required. The rest are the settings most often changed;
# docs/config.md lists them all.
env:
  id: Acrobot-v1
  num_envs: 2           # per member; every member learns from the steps of all
  workers: auto

population:
  size: 4

network:
  hidden: [64, 64]      # where the search starts; mutation changes width and depth
  activation: tanh

evolution:
  strategy: tournament
  genes:
    learning_rate: {min: 1e-4, max: 4e-3}

train:
  total_steps: 6e5      # summed over the population
  seed: 0
