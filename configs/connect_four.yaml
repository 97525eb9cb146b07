# Connect Four by self-play. The board is small enough to be read flat.
env:
  id: pettingzoo.classic.connect_four_v3

agents:
  mode: competitive

train:
  total_steps: 1e6
