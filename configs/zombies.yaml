# Two knights and two archers hold off zombies, and may die on the way. Each kind of agent shares a network.
env:
  id: pettingzoo.butterfly.knights_archers_zombies_v10

train:
  total_steps: 3.5e5
