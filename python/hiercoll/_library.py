"""The Go library behind ctypes, and the C++ backend over it. Collectives go from PyTorch straight to the C++."""

import atexit
import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from hiercoll._build import build
from hiercoll._header import prototypes, struct_type

PATH = str(Path(__file__).with_name("libhiercoll.so"))
MAX_TEXT = 64 << 10
_MAX_RANKS = 1 << 16
_MAX_POLL_MILLISECONDS = 50
_Error = struct_type("hier_error")

native = torch.ops.hiercoll

# True in a child that was forked once Go ran: it has none of Go's threads, and a call into Go could hang.
forked = False


def _note_fork() -> None:
    global forked
    forked = True


@functools.cache
def _load() -> ctypes.CDLL:
    """Starts Go. That is left until a group is made, so that a program may fork its ranks after the import."""
    binary = build()
    library = ctypes.CDLL(PATH)
    os.register_at_fork(after_in_child=_note_fork)
    for name, (result, arguments) in prototypes().items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    try:
        ctypes.CDLL(str(binary))
    except OSError as error:
        raise RuntimeError(f"hier cannot load its backend: {error}; delete {binary} to have it built here") from None
    atexit.register(native.before_exit)
    return library


def go() -> ctypes.CDLL:
    if forked:
        raise dist.DistBackendError(
            "hier: this process was forked from one that had a process group, and cannot use the backend: "
            'make the call in the parent, or start processes with "spawn"'
        )
    return _load()


def number_of(group: dist.ProcessGroup | None, caller: str) -> int:
    """Returns the library's number for a process group, which is the default one if None."""
    if group is None:
        group = dist.group.WORLD
    is_candidate = isinstance(group, dist.ProcessGroup) and "hier" in dist.get_backend_config(group)
    if not is_candidate or not go() or not (number := native.number_of(group.boxed())):
        raise ValueError(f'hiercoll.{caller} needs a process group that has the backend "hier", and this rank in it')
    return int(number)


def raise_failure(number: int, name: str) -> NoReturn:
    text = ctypes.create_string_buffer(MAX_TEXT)
    error = _Error(text=ctypes.addressof(text), text_limit=len(text), timeout_name=b"the group's timeout")
    go().hierFailure(number, ctypes.byref(error))
    raise dist.DistBackendError(f"hier: {text.value.decode(errors='replace')} [process group {name}; ranks are global]")


def losses(number: int) -> list[int] | None:
    """Returns the global ranks that a group has lost, or None if it has had no such failure."""
    if go().hierLostRanks(number, None, 0) < 0:
        return None
    ranks = (ctypes.c_int64 * _MAX_RANKS)()
    return ranks[: go().hierLostRanks(number, ranks, len(ranks))]


def await_joining(number: int, name: str, meanwhile: Callable[[], None] = lambda: None) -> None:
    """Waits for a group that is being made, and closes it if that fails. Python's signal handlers run meanwhile."""
    try:
        pause = 1
        while not go().hierJoined(number, pause):
            pause = min(pause + 1, _MAX_POLL_MILLISECONDS)
            meanwhile()
        if go().hierFailure(number, None) and not go().hierIsOutsider(number):
            raise_failure(number, name)
    except BaseException:
        go().hierClose(number)
        raise
