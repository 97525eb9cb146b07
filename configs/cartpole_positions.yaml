# CartPole's velocities are hidden, so the policy needs an LSTM. With `--network.recurrent none` it fails.
env:
  id: CartPole-v1
  num_envs: 4
  wrappers: ["envs/examples/positions_only.py:hide_velocities"]

network:
  recurrent: lstm

train:
  total_steps: 6e5
