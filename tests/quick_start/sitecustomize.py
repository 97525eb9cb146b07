"""Every interpreter that the tests start runs this. Collecting garbage is 40% of importing and unloading PyTorch."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
