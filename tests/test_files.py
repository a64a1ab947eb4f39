import errno
import fcntl
import os
import stat

import pytest

import seedsched
from seedsched import files
from seedsched.logs.run_folder import RunFolder


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_an_atomic_write_keeps_a_link_and_the_files_mode(tmp_path, mode):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(mode)
    link.symlink_to(target)
    files.write_atomically(link, b"new")
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", mode)
    assert sorted(os.listdir(tmp_path)) == ["link", "target"]


def test_a_second_trainer_is_kept_out_of_a_run_folder(tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(seedsched.RunExistsError):
        RunFolder(tmp_path).locked().__enter__()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_only_warns(tmp_path, monkeypatch, number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(seedsched.SeedschedWarning, match="no locks"), RunFolder(tmp_path).locked():
        pass
