"""Puts a copy of the library in a store: whole or not at all, by one process at a time."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pydantic

from seedsched.envs.engines.procgen_files import download, places, wheels
from seedsched.errors import ConfigError, MissingDependencyError
from seedsched.storage import atomic, locks

FETCH_SETTING = "SEEDSCHED_PROCGEN_FETCH"
_SCRATCH = ".procgen-draft-"


def fetching_allowed() -> bool:
    value = os.environ.get(FETCH_SETTING) or "1"
    try:
        return pydantic.TypeAdapter(bool).validate_python(value)
    except pydantic.ValidationError:
        raise ConfigError(f"{FETCH_SETTING} should be 0 or 1, got {value!r}") from None


def check_fetchable() -> None:
    """Raise, with the cure, if a first use would not try to fetch the library."""
    wheels.for_this_machine()
    if not fetching_allowed():
        raise MissingDependencyError(
            f"Procgen's library is not on this machine, and {FETCH_SETTING} turns fetching off. "
            "Run `seedsched install-procgen`, which can also take a wheel file, or set "
            f"{places.FOLDER_SETTING} to a folder that holds it"
        )


def find_or_fetch() -> places.Files:
    if found := places.find():
        return found
    check_fetchable()
    return install(places.cache_store())


def verify_or_install(found: places.Files | None, store: Path, wheel: Path | None) -> places.Files:
    """Check the library that was `found`, and repair a copy of ours where it is."""
    if found is not None and wheel is None:
        stores = (store, places.environment_store())
        holder = next((each for each in stores if places.whole_copy(each) == found), None)
        if holder is None:  # an installed package, or the user's own build
            places.check_package(found)
            return found
        if places.verified_copy(holder):
            return found
        print(f"The copy in {holder} is damaged, and will be replaced", file=sys.stderr)
        store = holder
    return install(store, wheel)


def install(store: Path, wheel: Path | None = None) -> places.Files:
    """Unpack `wheel` into `store`, or else a fetched wheel, unless a true copy is there."""
    wheels.for_this_machine()
    try:
        store.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            locks.hold_if_possible(store / ".procgen.lock", stack, wait=True)
            # Another process may have finished while this one waited.
            if wheel is not None or not places.verified_copy(store):
                _add_copy(store, wheel)
    except OSError as error:
        raise MissingDependencyError(
            f"cannot store Procgen's library in {store}: {error.strerror}. Set "
            f"{places.FOLDER_SETTING} to a folder that you can write to, and run "
            "`seedsched install-procgen`"
        ) from None
    found = places.whole_copy(store)
    assert found is not None
    return found


def _add_copy(store: Path, wheel: Path | None) -> None:
    for abandoned in store.glob(f"{_SCRATCH}*"):  # by a process that was killed
        shutil.rmtree(abandoned, ignore_errors=True)
    copy = places.copy_in(store)
    with tempfile.TemporaryDirectory(
        prefix=_SCRATCH, dir=store, ignore_cleanup_errors=True
    ) as name:
        scratch = Path(name)
        unpacked, draft = scratch / "unpacked", scratch / "draft"
        if wheel is None:
            print(
                f"Fetching Procgen {wheels.VERSION} from your package index, once, into {store}",
                file=sys.stderr,
            )
            download.download(unpacked, scratch)
        elif not download.unpack(wheel, unpacked):
            command = wheels.for_this_machine().download_command
            raise wheels.wrong_checksum(str(wheel), f"Get it with `{command}`")
        draft.mkdir()
        (unpacked / "procgen" / "data").rename(draft / "data")
        (unpacked / f"procgen-{wheels.VERSION}.dist-info" / "LICENSE").rename(draft / "LICENSE")
        if places.verified_copy(store):
            return  # running jobs may be reading it
        places.record_sizes(draft)
        if copy.exists():
            copy.rename(scratch / "damaged")
        atomic.publish(draft, copy)
