# DIAMBRA Arena's fighting games observe a stack of 128x128 frames, health bars and the last actions,
# and take a move and an attack at each step. This config runs on a toy env with those spaces. For DIAMBRA itself, point
# env.id at a function that takes `env_index` and passes it on as the `rank`; docs/envs.md has one. DIAMBRA needs an
# engine for each of the 4 x 2 training envs.
env:
  id: envs/examples/sparring.py:Sparring
  num_envs: 2
  evaluation:
    num_envs: 0   # evaluate on the training envs
  wrappers:
    - frame_stack: 4
    - last_actions: 12

population:
  size: 4

ppo:
  learning_rate: [2.5e-4, 2.5e-6]
  clip_range: [0.15, 0.025]
  gamma: 0.94
  horizon: 128
  epochs: 4
  reuse_rollouts: 0
  critic_lr_scale: 1
  minibatch_size: 256

evolution:
  genes:
    reuse_rollouts: frozen
    learning_rate: {min: 1e-4, max: 1e-3}
    gamma: {min: 0.9}
    epochs: {min: 2, max: 6}

fitness:
  max_episode_steps: 100

train:
  total_steps: 2e5
