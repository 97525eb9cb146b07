"""A link or a pipe is written through or refused, and never replaced by a regular file."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from evopuffer.cli.main import main
from evopuffer.errors import EvopufferError
from evopuffer.storage.files import write_atomically

from helpers import needs_posix, train_small

# The arguments, the file's name, and bytes that its format has near the start.
OUTPUTS = [
    (["export", "--format", "onnx", "--out"], "policy.onnx", b"observation"),
    (["export", "--format", "agilerl", "--out"], "agent.pt", b"data.pkl"),
    (["evaluate", "--episodes", "1", "--video"], "episode.mp4", b"ftyp"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("run"), {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 3}}
    train_small(folder, env, population={"size": 1}, train={"total_steps": 300})
    return str(folder)


@pytest.mark.parametrize(("arguments", "name", "mark"), OUTPUTS)
@needs_posix
def test_an_output_goes_through_a_link_and_into_a_pipe(run, tmp_path, monkeypatch, arguments, name, mark):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    target, link, pipe = (tmp_path / f"{kind}-{name}" for kind in ("target", "link", "pipe"))
    command = [arguments[0], run, *arguments[1:]]
    target.write_text("older")
    link.symlink_to(target.name)
    assert main([*command, str(link)]) == 0
    assert link.is_symlink()
    assert mark in target.read_bytes()

    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(pipe.read_bytes)
        # Holding the pipe open lets the reader finish even if the command never opens it.
        with pipe.open("wb"):
            assert main([*command, str(pipe)]) == 0
    assert pipe.is_fifo()
    assert mark in received.result()
    assert set(tmp_path.iterdir()) == {target, link, pipe}


@needs_posix
def test_a_file_of_a_run_is_never_written_through_a_link_or_over_a_pipe(tmp_path):
    theirs = tmp_path / "theirs"
    theirs.write_text("kept")
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "file.partial"):
        (tmp_path / name).symlink_to(theirs)
    for name in ("link", "pipe"):
        with pytest.raises(EvopufferError, match=f"{name}: it is a link, a pipe or a device"):
            write_atomically(tmp_path / name, b"new")
    write_atomically(tmp_path / "file", b"new")
    assert (theirs.read_text(), (tmp_path / "file").read_text()) == ("kept", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "pipe").is_fifo()


def test_export_escapes_the_names_in_its_errors(run, tmp_path, capsys):
    (tmp_path / "a\nb").mkdir()
    assert main(["export", run, "--format", "onnx", "--out", str(tmp_path / "a\nb")]) == 2
    assert main(["export", run, "--format", "onnx", "--out", str(tmp_path / "c"), "--group", "\x1b[2J\nd"]) == 2
    folder_error, group_error = capsys.readouterr().err.splitlines()
    assert r"a\nb" in folder_error
    assert r"\x1b[2J\nd" in group_error
