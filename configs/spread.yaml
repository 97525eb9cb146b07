# Three agents learn to cover three landmarks without colliding. They share one network.
# Needs: pip install mpe2
env:
  id: mpe2.simple_spread_v4

train:
  total_steps: 2e5
