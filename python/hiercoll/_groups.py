"""What a process group of hier's offers beyond torch.distributed."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from hiercoll import _library
from hiercoll._header import struct_type
from hiercoll._library import go, native, number_of

_Counters = struct_type("hier_stats")


class Stats(NamedTuple):
    """What one rank has done in a process group. The fields are those of Go's hier.Stats, with times in seconds."""

    calls: int
    bytes_sent: int
    messages: int
    operations: int
    waited: float
    waited_for_arrival: float
    bytes_saved: int


def stats(group: dist.ProcessGroup | None = None) -> Stats:
    """Returns this rank's counters for a process group. Any thread may call it, during a call too."""
    number, s = number_of(group, "stats"), _Counters()
    go().hierStats(number, ctypes.byref(s))
    waits = s.waited_ns / 1e9, s.waited_for_arrival_ns / 1e9
    return Stats(s.calls, s.bytes_sent, s.messages, s.operations, *waits, s.bytes_saved)


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """Returns the global ranks that a process group is known to have lost: they have died, left or timed out.

    After a `shrink_group` that failed because more were lost, it has all of them.
    """
    return sorted(_library.losses(number_of(group, "lost_ranks")) or [])


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Returns a tensor that the other ranks of this node can reach, so that collectives need not copy it.

    It is a collective: all ranks of the group call it, in the same order and for the same number of bytes.
    Each gets a tensor of its own. The memory outlives the group, and is freed with the tensor.
    """
    like = torch.empty(*size, dtype=dtype, device="meta")
    number, length = number_of(group, "empty"), max(like.nbytes, like.itemsize)
    name = native.drain(number)
    address = go().hierAlloc(number, length)
    if not address:
        _library.raise_failure(number, name)
    memory = (ctypes.c_char * length).from_address(address)
    # Not at exit, when a later handler or another thread may still use it.
    weakref.finalize(memory, _free, address).atexit = False  # type: ignore[misc]
    return torch.frombuffer(memory, dtype=like.dtype)[: like.numel()].view(like.shape).detach()


def _free(address: int) -> None:
    if not _library.forked:
        go().hierFree(address)
