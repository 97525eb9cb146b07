"""The entry point of the `evopuffer` command: it runs a subcommand, and turns errors and signals into exit codes."""

import atexit
import gc
import io
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import FrameType
from typing import Any, TextIO, cast

from evopuffer.cli import commands
from evopuffer.cli.arguments import FLAGS, parser, split_overrides
from evopuffer.config.secrets import redacted
from evopuffer.errors import ConfigError, EvopufferError, Stopped, terminal_message
from evopuffer.text import shell_quote


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit code: 0 on success, 2 for bad input, 1 for a run that failed, and 128 + N on signal N."""
    signal.signal(signal.SIGTERM, _stop)
    # Looking for garbage among the libraries' objects at exit would take half a second.
    atexit.register(gc.freeze)
    with _safe_streams():
        return _run(list(sys.argv[1:] if arguments is None else arguments))


def _run(arguments: list[str]) -> int:
    try:
        rest, overrides = arguments, list[tuple[str, str]]()
        if arguments[:1] not in (["plot"], ["export"]):
            # The settings that `evaluate` takes all have a dot, so a mistyped flag is left for argparse to name.
            undotted = [word.partition("=")[0] for word in arguments if "." not in word.partition("=")[0]]
            rest, overrides = split_overrides(arguments, undotted if arguments[:1] == ["evaluate"] else FLAGS)
        options = parser().parse_args(rest)
        getattr(commands, options.command)(options, overrides)
    except (EvopufferError, OSError, MemoryError) as error:
        process = f" in process {os.environ.get('RANK')}" if os.environ.get("WORLD_SIZE", "1") != "1" else ""
        message = redacted(terminal_message(error)) or "out of memory"
        print(f"error{process}: {message}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except Stopped as stop:
        if stop.folder:
            print(f"{stop}; continue with:\n  {_resume_command(stop.folder)}", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _resume_command(folder: Path) -> str:
    # These imports are late so that `--help` starts fast.
    from evopuffer.config.changes import keys_to_give_again
    from evopuffer.storage.seed_folders import runs_in
    from evopuffer.storage.stored_run import stored_config

    program = "evopuffer" if shutil.which("evopuffer") else f"{shell_quote(sys.executable)} -m evopuffer"
    secrets = [f"--{key} VALUE" for key in keys_to_give_again(stored_config(runs_in(folder)[0]))]
    return " ".join([program, "train --resume", shell_quote(str(folder)), *secrets])


def _stop(number: int, frame: FrameType | None) -> None:
    """Handle SIGTERM during start-up. In training, the run installs its own handler, which saves before it stops."""
    raise Stopped(number)


@contextmanager
def _safe_streams() -> Iterator[None]:
    """Keep a closed pipe or an unencodable character on stdout or stderr from ending the run."""
    with redirect_stdout(cast(TextIO, _SafeStream(sys.stdout))), redirect_stderr(cast(TextIO, _SafeStream(sys.stderr))):
        yield
        sys.stdout.flush()


class _SafeStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, method: Callable[..., Any], *arguments: str) -> None:
        try:
            method(*arguments)
        except BrokenPipeError:
            # The reader has gone, as with `| head`. The run goes on, and its further output is discarded.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
