# The agent sees a 56x56 image of what is before it, and must fetch a key, open a door and reach the goal.
# Needs: pip install minigrid
env:
  id: MiniGrid-DoorKey-5x5-v0
  wrappers:
    - minigrid.wrappers.RGBImgPartialObsWrapper
    - filter_keys: [image]

train:
  total_steps: 2e5
