"""Every interpreter that the tests start runs this. Collecting garbage is 40% of importing and unloading PyTorch."""

import atexit
import gc
import os
import signal

gc.set_threshold(100_000)
atexit.register(gc.freeze)

# No test cuts the power, and thousands of checkpoints would wait for the disk. The descriptor still has to be valid.
os.fsync = os.fstat

# With this variable, the product takes the paths that it has for systems without these calls.
if os.environ.get("TEST_WITHOUT_POSIX_CALLS"):
    for module, name in ((os, "killpg"), (os, "memfd_create"), (os, "sched_yield"), (signal, "pthread_kill")):
        vars(module).pop(name, None)
