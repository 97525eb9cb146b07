import os

from hypothesis import settings

# Tests run side by side, and PyTorch threads that spin for a busy core slow each other a hundredfold.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
