"""The `evopuffer` command."""

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from evopuffer.cli import commands
from evopuffer.cli.arguments import FLAGS, parser
from evopuffer.cli.overrides import split_overrides
from evopuffer.errors import ConfigError, EvopufferError, Stopped


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 2 for bad input, 1 for a run that failed, and 128 + N on signal N."""
    signal.signal(signal.SIGTERM, _stop)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # As under `python -m`, so that `module:Id` finds a module in the current folder.
    sys.path.append(str(Path.cwd()))
    try:
        takes_settings = arguments[:1] not in (["evaluate"], ["plot"], ["export"])
        rest, overrides = split_overrides(arguments, FLAGS) if takes_settings else (arguments, [])
        options = parser().parse_args(rest)
        getattr(commands, options.command)(options, overrides)
    except (EvopufferError, OSError, MemoryError) as error:
        process = f" in process {os.environ.get('RANK')}" if os.environ.get("WORLD_SIZE", "1") != "1" else ""
        print(f"error{process}: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except Stopped as stop:
        if stop.folder:
            program = "evopuffer" if shutil.which("evopuffer") else f"{shlex.quote(sys.executable)} -m evopuffer"
            print(
                f"{stop}; continue with:\n  {program} train --resume {shlex.quote(str(stop.folder))}", file=sys.stderr
            )
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _stop(number: int, frame: FrameType | None) -> None:
    """For start-up. Once it trains, the run takes the signal itself, to save first."""
    raise Stopped(number)
