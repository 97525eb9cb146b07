# An action mask, which is found in the env's info, on the default settings.
env:
  id: Taxi-v4

train:
  total_steps: 1e6
