"""The Go library, behind ctypes."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

# A collective, a type, an op and a root; then the address and bytes of the output, and of the input.
Call = tuple[int, int, int, int, int, int, int, int]
# An AlltoallV: each rank's bytes in the output and then in the input, a type, and the two buffers as in a Call.
Exchange = tuple[list[int], int, int, int, int, int]

_PATH = str(Path(__file__).with_name("libhiercoll.so"))
_STORE_KEY = "hiercoll"
_MAX_TEXT = 64 << 10
_MAX_POLL_MILLISECONDS = 100
_MAX_TIMEOUT = timedelta(days=100_000)  # Go counts time up to 292 years
_UNDER_WAY, _SUCCEEDED, _FAILED = range(3)  # what hierAwaitMessage returns

# True in a child that was forked once Go ran: it has none of Go's threads, and a call into Go could hang.
forked = False


def _note_fork() -> None:
    global forked
    forked = True


def refuse_fork() -> None:
    if forked:
        raise dist.DistBackendError(
            "hier: this process was forked from one that had a process group, and cannot use the backend: "
            'make the call in the parent, or start processes with "spawn"'
        )


@functools.cache
def _load() -> ctypes.CDLL:
    """Starts Go. That is left until a group is made, so that a program may fork its ranks after the import."""
    library = ctypes.CDLL(_PATH)
    os.register_at_fork(after_in_child=_note_fork)
    number, address, text, flag = ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_bool
    call = [number] * 5 + [address, number] * 2
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (library.hierOpen, number, [number, number, text]),
        (library.hierJoined, flag, [number, number]),
        (library.hierGetRootInfo, number, [number, address, number]),
        (library.hierSetRootInfo, None, [number, text]),
        (library.hierFailure, number, [number, address, number]),
        (library.hierRun, flag, call),
        (library.hierRunAll, flag, [number, address, number]),
        (library.hierExchange, flag, [number, address, number, *[address, number] * 2]),
        (library.hierStartMessage, number, [number, flag, number, number, number, address, number]),
        (library.hierAwaitMessage, number, [number] * 3),
        (library.hierForgetMessage, None, [number]),
        (library.hierCurrent, number, [number]),
        (library.hierAbort, None, [number, text]),
        (library.hierClose, None, [number]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return library


def interrupt_counter() -> Callable[[], int]:
    """Returns the function that counts Ctrl-Cs. It keeps the GIL, and so cannot race with signal.signal."""
    return ctypes.PyDLL(_PATH).hierInterrupts


def interrupt_count() -> ctypes.c_long:
    """Returns the variable that holds that count."""
    return ctypes.c_long.in_dll(_load(), "hierInterruptCount")


def _array(numbers: list[int]) -> object:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _microseconds(timeout: timedelta) -> int:
    return min(timeout, _MAX_TIMEOUT) // timedelta(microseconds=1)


def _timeout_setting(timeout: timedelta) -> str:
    if timeout == dist.default_pg_timeout and os.environ.get("HIER_TIMEOUT"):
        return ""
    return f"{_microseconds(timeout)}us"


class Communicator:
    """One hier.Comm. Threads take turns at its collectives."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        refuse_fork()
        self._go = _load()
        self._awaited: dict[int, int] = {}  # the message that each thread waits for
        self._number = self._go.hierOpen(rank, size, _timeout_setting(timeout).encode())
        try:
            self._rendezvous(store, rank)
            self._raise_failure()
        except BaseException:
            self.close()
            raise

    def _rendezvous(self, store: dist.Store, rank: int) -> None:
        """Passes on where rank 0 listens. The others keep reading, as the store may still hold an old value."""
        pause, published = 1, False
        while not self._go.hierJoined(self._number, pause):
            pause = min(pause + 1, _MAX_POLL_MILLISECONDS)
            if rank != 0:
                if store.check([_STORE_KEY]):
                    self._go.hierSetRootInfo(self._number, store.get(_STORE_KEY))
            elif not published and (info := self._read(self._go.hierGetRootInfo)):
                store.set(_STORE_KEY, info)
                published = True

    def _read(self, source: Callable[..., int]) -> str:
        buffer = ctypes.create_string_buffer(_MAX_TEXT)
        length = source(self._number, buffer, _MAX_TEXT)
        return buffer.raw[:length].decode(errors="replace")

    def _raise_failure(self) -> None:
        if failure := self._read(self._go.hierFailure):
            # The variable has no effect on a group that was given a timeout.
            raise dist.DistBackendError(failure.replace("raise HIER_TIMEOUT", "raise the group's timeout"))

    def run(self, calls: list[Call]) -> None:
        """Enters Go once for all the calls, so that no signal handler runs or raises between two of them."""
        if len(calls) == 1:  # an array would slow a small call
            succeeded = self._go.hierRun(self._number, *calls[0])
        else:
            succeeded = self._go.hierRunAll(self._number, _array(list(itertools.chain(*calls))), len(calls))
        if not succeeded:
            self._raise_failure()

    def exchange(self, exchange: Exchange) -> None:
        counts, *rest = exchange
        if not self._go.hierExchange(self._number, _array(counts), *rest):
            self._raise_failure()

    def start_message(self, sends: bool, peer: int, tag: int, dtype: int, address: int, length: int) -> int:
        """Returns the message's number, which is never 0. Its memory is in use until await_message has seen it end."""
        return int(self._go.hierStartMessage(self._number, sends, peer, tag, dtype, address, length))

    def await_message(self, message: int, timeout: timedelta | None) -> bool:
        """Reports whether a message has ended in time, and raises if it has failed."""
        limit, thread = -1 if timeout is None else max(0, _microseconds(timeout)), threading.get_ident()
        try:
            if limit:
                self._awaited[thread] = message
            state = self._go.hierAwaitMessage(self._number, message, limit)
        finally:
            self._awaited.pop(thread, None)
        if state == _FAILED:
            self._raise_failure()
        return bool(state != _UNDER_WAY)

    def forget_message(self, message: int) -> None:
        self._go.hierForgetMessage(message)

    def waits(self) -> set[int]:
        """Numbers the collective in progress and, below 0, the messages that threads wait for."""
        return {self._go.hierCurrent(self._number), *(-message for message in self._awaited.copy().values())} - {0}

    def abort(self, cause: str) -> None:
        self._go.hierAbort(self._number, cause.encode())

    def close(self) -> None:
        self._go.hierClose(self._number)
