# Members play themselves, one another and past winners, and are ranked by a rating.
env:
  id: pettingzoo.classic.tictactoe_v3

agents:
  mode: competitive

train:
  total_steps: 5e5
