# A Discrete observation on slippery ice, on the default settings.
env:
  id: FrozenLake-v1

train:
  total_steps: 1e6
