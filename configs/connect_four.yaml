# Members learn Connect Four by self-play. The board is small enough to be read flat.
env:
  id: pettingzoo.classic.connect_four_v3
  num_envs: 16

population:
  size: 4               # competitors do not pool their steps, so each member gets a quarter of the budget

agents:
  mode: competitive
  self_play: 0.1
  yardstick: random     # members are selected by their return against it
  pool_size: 2          # about a fifth of the games are then against an untrained, almost random member

network:
  hidden: [128, 128]
  activation: relu

ppo:
  entropy_coef: 0.01

evolution:
  genes:
    entropy_coef: frozen

train:
  total_steps: 6e5
