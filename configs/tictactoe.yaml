# Members learn by self-play, and are ranked by an Elo rating against one another and past winners.
env:
  id: pettingzoo.classic.tictactoe_v3

agents:
  mode: competitive

network:
  hidden: [128, 128]
  activation: relu

ppo:
  # Self-play soon draws every game. This keeps it visiting the positions that another opponent would lead to.
  entropy_coef: 0.25
  # A mistake is punished within a few moves, and what follows is mostly noise.
  gamma: 0.9
  gae_lambda: 0.6
  reuse_rollouts: 0
  critic_epochs: 0

evolution:
  genes:
    reuse_rollouts: frozen
    critic_epochs: frozen

train:
  total_steps: 6e5
