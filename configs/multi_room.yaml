# Random play never gets through six rooms in a row, so a curriculum starts from two.
# The last stage is the env as it is registered: six rooms, despite its name.
# Needs: pip install minigrid
env:
  id: MiniGrid-MultiRoom-N4-S5-v0
  wrappers:
    - filter_keys: [image]
    - one_hot: [11, 6, 3]   # each cell's object, colour and state

curriculum:
  parameter: [minNumRooms, maxNumRooms]
  via: kwargs               # the env works out its time limit as it is built
  stages:
    - {value: 2, kwargs: {maxRoomSize: 4}}
    - {value: 2}
    - {value: 3}
    - {value: 4}
    - {value: 5}
    - {}

fitness:
  max_episode_steps: 120    # the env's own limit, which it does not declare

train:
  total_steps: 6e5
