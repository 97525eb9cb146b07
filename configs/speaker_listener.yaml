# One agent sees the goal and cannot move; the other moves and only hears. Their spaces differ, so each gets a network.
# Needs: pip install mpe2
env:
  id: mpe2.simple_speaker_listener_v4

train:
  total_steps: 2e5
