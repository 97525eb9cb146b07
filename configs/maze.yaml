# A curriculum grows the mazes from 2 by 2 to 16 by 16. Without it, the same run learns nothing.
env:
  id: native/maze

curriculum:
  parameter: difficulty
  start: 2
  step: 2
  max: 16

train:
  total_steps: 1.5e6
