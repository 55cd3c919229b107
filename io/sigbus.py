"""Surviving a mapped file that is cut, or whose disk fails.

Reading such a page raises SIGBUS, perhaps in the middle of a kernel. The handler maps zeros in the
file's place and marks the file, so the step runs to its end and `OpenFile.check` then refuses it.
Python's own handlers run only between bytecodes, which the faulting thread would never reach.
"""

import ctypes
import mmap
import signal
from typing import Any

from spmd.io.open_file import OpenFile

SA_SIGINFO, MAP_FIXED = 4, 0x10

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _SigAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint8 * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SigInfo(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),  # positive for a fault, and not if a process sent the signal
        ("address", ctypes.c_size_t),
    )


_mappings: dict[int, tuple[int, OpenFile]] = {}  # by address: the length and the file
_previous = _SigAction()


def guard(address: int, length: int, file: OpenFile) -> None:
    """Guards a mapping until `unmap`. The handler is set anew, in case a driver has set its own."""
    _mappings[address] = length, file
    ours = _SigAction(handler=ctypes.cast(_handler, ctypes.c_void_p), flags=SA_SIGINFO)
    replaced = _SigAction()
    libc.sigaction(signal.SIGBUS, ctypes.byref(ours), ctypes.byref(replaced))
    if replaced.handler != ours.handler:
        ctypes.pointer(_previous)[0] = replaced


def unmap(address: int) -> None:
    length, _ = _mappings.pop(address)
    libc.munmap(address, length)


def _handle(number: int, pointer: Any, context: int) -> None:
    info = pointer.contents
    for address, (length, file) in _mappings.copy().items():
        if info.code > 0 and address <= info.address < address + length:
            file.problem = "was cut, or could not be read from its disk,"
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
            if libc.mmap(address, length, mmap.PROT_READ, flags, -1, 0) == address:
                return
    # It is not ours. A fault happens again on return, and then reaches the earlier handler.
    libc.sigaction(number, ctypes.byref(_previous), None)
    if info.code <= 0:
        signal.raise_signal(number)


_handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SigInfo), ctypes.c_void_p)(_handle)
