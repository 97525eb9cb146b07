# A task that needs memory: name a cue that was shown several steps ago. With `--network.recurrent none` it fails.
env:
  id: native/cue_recall
  num_envs: 16

network:
  recurrent: lstm

train:
  total_steps: 3e5
