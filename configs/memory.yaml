# The agent must name a cue shown several steps ago, so it needs an LSTM. With `--network.recurrent none` it fails.
env:
  id: native/cue_recall
  num_envs: 4

network:
  recurrent: lstm

train:
  total_steps: 3e5
