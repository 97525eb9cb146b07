# Members learn Pong from pixels, with the network and PPO settings that are usual for Atari. It is meant for a GPU.
# Needs: pip install ale-py opencv-python-headless
env:
  id: ALE/Pong-v5
  wrappers: [atari]
  num_envs: 2

population:
  size: 4

network:
  latent: 512
  hidden: []            # the actor and the critic read the latent layer directly

ppo:
  learning_rate: [2.5e-4, 0]
  clip_range: [0.1, 0]
  entropy_coef: 0.01
  epochs: 4
  reuse_rollouts: 0
  critic_lr_scale: 1
  minibatch_size: 256

evolution:
  genes:
    reuse_rollouts: frozen
    learning_rate: {min: 1e-4, max: 1e-3}
    gamma: {min: 0.98, max: 0.997}
    epochs: {min: 2, max: 6}
    minibatch_size: {min: 128, max: 512}

fitness:
  pick_episodes: 8
  score_episodes: 16

train:
  total_steps: 2e7
  compression: zstd
