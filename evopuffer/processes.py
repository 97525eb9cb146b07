"""Starts, signals and ends the helper processes of a run, with the calls that each operating system has."""

import _thread
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import psutil


def start_module(
    module: str,
    arguments: Sequence[object],
    environment: Mapping[str, str],
    import_path: Sequence[str],
    handles: Sequence[int] = (),
    connection: socket.socket | None = None,
    **streams: Any,
) -> subprocess.Popen[bytes]:
    """Run one of our modules in a fresh interpreter, which inherits the files `handles` and a socket.

    It does not get the terminal's Ctrl-C, so that the trainer can save and then end it in order.
    """
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    environment = {**environment, "PYTHONPATH": os.pathsep.join(map(str, import_path))}
    if sys.platform != "win32":
        inherited = [*handles, *([connection.fileno()] if connection else [])]
        return subprocess.Popen(command, env=environment, pass_fds=inherited, start_new_session=True, **streams)
    # A virtual environment's python.exe only launches the interpreter, whose own process id is needed.
    command[0], environment["__PYVENV_LAUNCHER__"] = vars(sys)["_base_executable"], sys.executable
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    if connection:
        streams["stdin"] = subprocess.PIPE
    process = subprocess.Popen(
        command,
        env=environment,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)}),
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        **streams,
    )
    if connection and process.stdin:
        with process.stdin as stdin:
            stdin.write(connection.share(process.pid))
    return process


def inherited_socket(descriptor: int) -> socket.socket:
    """Return the socket from `start_module`. `descriptor` is the number that it had there."""
    if sys.platform == "win32":
        return socket.fromshare(sys.stdin.buffer.read())
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def handle_of(file: IO[bytes]) -> int:
    """Return the number by which another process can inherit an open file."""
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(file.fileno())
    return file.fileno()


def inherited_file(handle: int) -> IO[bytes]:
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.open_osfhandle(handle, 0)
    os.set_inheritable(handle, False)
    return os.fdopen(handle, "r+b")


def nameless_file() -> IO[bytes]:
    """Open a file that no kill can leave behind. On Linux it is in memory, and not limited by the size of /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("evopuffer"), "r+b")
    return tempfile.TemporaryFile()


def kill_with_descendants(pid: int) -> None:
    """Kill a process that `start_module` started, which may be this one, and all that it has started in turn."""
    if hasattr(os, "killpg"):
        # Only a process group still reaches the children of a process that has crashed.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        return
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.Error):
                process.kill()


def liveness_of(pid: int) -> Callable[[], bool]:
    """Return a function that says whether that process is still running, even if its id has been reused."""
    try:
        process = psutil.Process(pid)
    except psutil.NoSuchProcess:
        return lambda: False

    def is_alive() -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return is_alive


def signal_main_thread(number: int) -> None:
    """Have the main thread run its handler of a signal."""
    if hasattr(signal, "pthread_kill"):
        # Only a real signal also wakes it from a sleep, or from a wait on a socket.
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        _thread.interrupt_main(signal.Signals(number))
