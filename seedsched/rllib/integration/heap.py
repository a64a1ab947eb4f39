"""Has the C library keep a minibatch's memory for the next one."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_KEPT, _LARGEST_BLOCK = 256 << 20, 32 << 20  # bytes; glibc allows no larger block


def keep_freed_memory() -> None:
    """By default it goes back to the kernel, which must then map and zero each page again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _KEPT)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
