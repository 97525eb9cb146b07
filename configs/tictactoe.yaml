# Members play themselves, one another and past winners, and are ranked by an Elo rating.
env:
  id: pettingzoo.classic.tictactoe_v3
  num_envs: 16

population:
  size: 4               # competitors do not pool their steps, so each member gets a quarter of the budget

agents:
  mode: competitive

ppo:
  entropy_coef: 0.05    # keeps unusual positions in play

evolution:
  genes:
    entropy_coef: frozen  # ratings come from sampled moves, which would favour low entropy

train:
  total_steps: 4e5
