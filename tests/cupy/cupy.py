"""Stands in for what the examples use of CuPy. The emulator's device memory is the host's."""

import ctypes
from typing import Any

import numpy
from numpy import arange, diff, searchsorted

__all__ = ["arange", "cuda", "diff", "ndarray", "searchsorted"]


class cuda:
    @staticmethod
    def UnownedMemory(address: int, size: int, owner: object) -> Any:
        return (ctypes.c_char * size).from_address(address)

    @staticmethod
    def MemoryPointer(memory: Any, offset: int) -> memoryview:
        return memoryview(memory)[offset:]


def ndarray(count: int, dtype: str, memory: memoryview) -> Any:
    return numpy.frombuffer(memory, dtype, count)
