"""Giving the heap's free pages back to the system, where the C library is glibc.

PyTorch asks for aligned memory, and glibc often cannot reuse a freed tensor's place for the next one of that size. The
holes stay resident, and can take more memory than the activations do.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable

# How far the process may grow beyond the most that it has needed. With less, pages would be fetched again more often.
_SLACK_BYTES = 32 << 20


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


def _find_malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    if sys.platform != "linux":
        return None
    try:
        _resident_bytes()
    except OSError:
        return None
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


_malloc_trim = _find_malloc_trim()
_most_needed = 0


def trim_near_peak() -> None:
    """Releases free pages if they are raising the process's peak. Below the peak they cost nothing, and save time."""
    global _most_needed
    if _malloc_trim is not None and _resident_bytes() > _most_needed + _SLACK_BYTES:
        _malloc_trim(ctypes.c_size_t(0))
        _most_needed = max(_most_needed, _resident_bytes())
