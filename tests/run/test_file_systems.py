"""Runs on file systems that lack flock, or that refuse to sync a folder."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import evopuffer
from evopuffer.errors import ConfigError, EvopufferError
from evopuffer.storage import run_folder
from evopuffer.storage.files import write_atomically

from helpers import FIXED_SHAPES, needs_posix, train_small

pytestmark = needs_posix


def refuse_flock(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(run_folder, "_LEASE_SECONDS", 2)


def refuse_folder_sync(monkeypatch, number, fsync=os.fsync):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)


def test_a_job_that_was_killed_on_another_machine_goes_on(tmp_path, monkeypatch):
    refuse_flock(monkeypatch, errno.ENOSYS)
    refuse_folder_sync(monkeypatch, errno.EINVAL)
    train_small(tmp_path, train={"total_steps": 3000}, evolution=FIXED_SHAPES)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another-node")
        with run_folder.hold(tmp_path):
            left_behind = {path: path.read_bytes() for path in tmp_path.glob(".l*")}
    assert any(b"another-node" in content for content in left_behind.values())
    for path, content in left_behind.items():
        path.write_bytes(content)
    assert evopuffer.resume(tmp_path, {"train.total_steps": 5000}, quiet=True).steps > 3000


def test_a_live_trainer_still_keeps_another_out(tmp_path, monkeypatch):
    refuse_flock(monkeypatch, errno.ENOLCK)
    with run_folder.hold(tmp_path), ThreadPoolExecutor() as other, pytest.raises(ConfigError, match="in use"):
        other.submit(run_folder.hold(tmp_path).__enter__).result()


def test_a_disk_error_in_a_folders_sync_is_still_an_error(tmp_path, monkeypatch):
    refuse_folder_sync(monkeypatch, errno.EIO)
    with pytest.raises(EvopufferError, match="cannot write"):
        write_atomically(tmp_path / "file", b"")
