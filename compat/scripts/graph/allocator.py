"""Having the C library keep freed memory for the next step, as TensorFlow's own allocator does.

glibc hands a large block back to the system at once. The next step then pays a page fault for each
4 kB, which costs five times as much as the arithmetic of an activation.
"""

import ctypes
import functools
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_GIGABYTE, _OLD_GLIBC_LIMIT = 2**30, 2**25


@functools.cache
def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_TRIM_THRESHOLD, 2 * _GIGABYTE - 1)
        if not set_option(_MMAP_THRESHOLD, _GIGABYTE):
            set_option(_MMAP_THRESHOLD, _OLD_GLIBC_LIMIT)
