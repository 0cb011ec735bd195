"""Counts the holders of a storage. torch 2.7 offers that only in its CUDA builds, which Ascend clusters do not run."""

import ctypes
from collections.abc import Callable

import torch


def _read_count(address: int) -> int:
    # In 2.7 a storage starts with the pointer to its virtual methods, and its count of references follows.
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


count_holders: Callable[[int], int] = getattr(torch._C, "_storage_Use_Count", _read_count)
