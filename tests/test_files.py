import errno
import fcntl
import os
import stat

import pytest

import seedsched
from seedsched import files
from seedsched.logs.run_folder import RunFolder


@pytest.fixture
def linked_file(tmp_path):
    """A file, and a symbolic link to it."""
    target = tmp_path / "target"
    target.write_text("old")
    link = tmp_path / "link"
    link.symlink_to(target)
    return target, link


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_an_atomic_write_keeps_the_files_mode(linked_file, mode):
    target, link = linked_file
    target.chmod(mode)
    files.write_atomically(link, b"new")
    assert target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == mode


def test_an_atomic_write_keeps_a_symbolic_link(linked_file):
    _, link = linked_file
    files.write_atomically(link, b"new")
    assert link.is_symlink()


def test_an_atomic_write_leaves_no_draft_behind(linked_file, tmp_path):
    _, link = linked_file
    files.write_atomically(link, b"new")
    assert sorted(os.listdir(tmp_path)) == ["link", "target"]


def test_a_second_trainer_is_kept_out_of_a_run_folder(tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(seedsched.RunExistsError):
        RunFolder(tmp_path).locked().__enter__()


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_only_warns(tmp_path, monkeypatch, error_code):
    def flock(*arguments):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(seedsched.SeedschedWarning, match="no locks"), RunFolder(tmp_path).locked():
        pass
