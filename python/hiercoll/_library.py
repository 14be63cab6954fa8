"""The Go library, behind ctypes."""

import ctypes
import functools
import itertools
import os
import struct
import threading
import uuid
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from hiercoll._header import NUMBERS, prototypes, struct_type

# A collective, a type, an op and a root; the address and bytes of the output, and of the input; and the address of
# the counts, where they vary. These are the fields of a struct hier_call.
Call = tuple[int, int, int, int, int, int, int, int, int]

_PATH = str(Path(__file__).with_name("libhiercoll.so"))
_STORE_KEY = "hiercoll"
_JOB_KEY = "hiercoll-job"
_MAX_TEXT = 64 << 10
_MAX_POLL_MILLISECONDS = 100
_MAX_TIMEOUT = timedelta(days=100_000)  # Go counts time up to 292 years
_Options, _Error, _Stats = (struct_type(f"hier_{name}") for name in ("options", "error", "stats"))
ANY_SOURCE = -1

# Packs a struct hier_request for a single call: the group, the timeout, the number 1, and a Call.
pack_one_call = struct.Struct("12q").pack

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
    for name, (result, arguments) in prototypes().items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    # It takes bytes, which ctypes passes fastest unchecked.
    library.hierRun.argtypes = None  # type: ignore[assignment]
    return library


def interrupt_counter() -> Callable[[], int]:
    """Returns the function that counts Ctrl-Cs. It keeps the GIL, and so cannot race with signal.signal."""
    return ctypes.PyDLL(_PATH).hierInterrupts


def interrupt_count() -> ctypes.c_long:
    """Returns the variable that holds that count."""
    return ctypes.c_long.in_dll(_load(), "hierInterruptCount")


def _pack(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _free(address: int) -> None:
    if not forked:
        _load().hierFree(address)


def _job_of(store: dist.Store) -> bytes:
    """Returns a name that all of a job's process groups get, so that they write one trace."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if store.add(f"{_JOB_KEY}-askers", 1) == 1:  # a program's own store may lack compare_set
        store.set(_JOB_KEY, uuid.uuid4().hex.encode())
    return bytes(store.get(_JOB_KEY))


def _microseconds(timeout: timedelta) -> int:
    return min(timeout, _MAX_TIMEOUT) // timedelta(microseconds=1)


def _timeout_setting(timeout: timedelta) -> str:
    if timeout == dist.default_pg_timeout and os.environ.get("HIER_TIMEOUT"):
        return ""
    return f"{_microseconds(timeout)}us"


class Setup(NamedTuple):
    """What PyTorch tells of a new process group."""

    store: dist.Store
    rank: int
    global_ranks: list[int]
    name: str
    timeout: timedelta
    device_types: tuple[str, ...]  # those that hier serves in it
    # For a group that takes another's place: that one's communicator, and which of its ranks are kept.
    parent: "Communicator | None" = None
    kept: tuple[int, ...] = ()


class Stats(NamedTuple):
    """What one rank has done in a process group. The fields are those of Go's hier.Stats, with times in seconds."""

    calls: int
    bytes_sent: int
    messages: int
    operations: int
    waited: float
    waited_for_arrival: float


class Failure(NamedTuple):
    """A struct hier_error."""

    kind: int
    ranks: list[int]
    text: str


class Communicator:
    """One hier.Comm. Threads take turns at its collectives."""

    def __init__(self, setup: Setup) -> None:
        refuse_fork()
        self._go = _load()
        self._awaited: dict[int, int] = {}  # the message that each thread waits for
        self.rank, self.size = setup.rank, len(setup.global_ranks)
        self.name, self.global_ranks = setup.name, setup.global_ranks
        self._most_ranks: int = setup.parent._most_ranks if setup.parent else self.size
        self.number: int = self._start(setup)
        self.run_packed: Callable[[bytes], bool] = self._go.hierRun
        try:
            if setup.parent is None:
                self._rendezvous(setup.store, self.rank)
            while not self._go.hierJoined(self.number, _MAX_POLL_MILLISECONDS):
                pass  # Python runs its signal handlers here
            self.raise_failure()
        except BaseException:
            self.close()
            raise

    def _start(self, setup: Setup) -> int:
        global_ranks = (ctypes.c_int64 * self.size)(*setup.global_ranks)
        if setup.parent is not None:
            return int(self._go.hierShrink(setup.parent.number, self.size, _pack(*setup.kept), global_ranks))
        options = _Options(rank=self.rank, size=self.size, world_ranks=ctypes.addressof(global_ranks))
        options.job, options.name = _job_of(setup.store), setup.name.encode()
        options.timeout = _timeout_setting(setup.timeout).encode()
        return int(self._go.hierOpen(ctypes.byref(options)))

    def _rendezvous(self, store: dist.Store, rank: int) -> None:
        """Passes on where rank 0 listens. The others keep reading, as the store may still hold an old value."""
        pause, published = 1, False
        while not self._go.hierJoined(self.number, pause):
            pause = min(pause + 1, _MAX_POLL_MILLISECONDS)
            if rank != 0:
                if store.check([_STORE_KEY]):
                    self._go.hierSetRootInfo(self.number, store.get(_STORE_KEY))
            elif not published and (info := self._root_info()):
                store.set(_STORE_KEY, info)
                published = True

    def _root_info(self) -> str:
        buffer = ctypes.create_string_buffer(_MAX_TEXT)
        self._go.hierGetRootInfo(self.number, buffer, _MAX_TEXT - 1)
        return buffer.value.decode()

    def failure(self, whose_timeout: str = "group") -> Failure | None:
        text, ranks = ctypes.create_string_buffer(_MAX_TEXT), (ctypes.c_int64 * self._most_ranks)()
        error = _Error(text=ctypes.addressof(text), text_limit=len(text))
        error.ranks, error.ranks_limit = ctypes.addressof(ranks), len(ranks)
        error.timeout_name = f"the {whose_timeout}'s timeout".encode()  # HIER_TIMEOUT has no effect beside that
        if not self._go.hierFailure(self.number, ctypes.byref(error)):
            return None
        return Failure(error.kind, ranks[: error.rank_count], text.value.decode(errors="replace"))

    def raise_failure(self, whose_timeout: str = "group") -> None:
        if failure := self.failure(whose_timeout):
            raise dist.DistBackendError(f"hier: {failure.text} [process group {self.name}; ranks are global]")

    def run(self, calls: list[Call], timeout: timedelta | None, stream: tuple[int, int] | None = None) -> None:
        """Enters Go once for all the calls, so that no signal handler runs or raises between two of them.

        Calls on a GPU's memory are only queued, on a stream: that is the GPU's ordinal and the stream's handle.
        """
        limit = 0 if timeout is None else max(1, _microseconds(timeout))
        request = _pack(self.number, limit, len(calls), *itertools.chain(*calls))
        if not (self.run_packed(request) if stream is None else self._go.hierRunOnGPU(request, *stream)):
            self.raise_failure("call" if limit else "group")

    def alloc(self, length: int) -> object:
        """Returns a buffer of shared memory, which is freed with the last reference to it."""
        address = self._go.hierAlloc(self.number, length)
        if not address:
            self.raise_failure()
        buffer = (ctypes.c_char * length).from_address(address)
        # Not at exit, when a later handler or another thread may still use it.
        weakref.finalize(buffer, _free, address).atexit = False  # type: ignore[misc]
        return buffer

    def stats(self) -> Stats:
        s = _Stats()
        self._go.hierStats(self.number, ctypes.byref(s))
        return Stats(s.calls, s.bytes_sent, s.messages, s.operations, s.waited_ns / 1e9, s.waited_for_arrival_ns / 1e9)

    def set_timeout(self, timeout: timedelta) -> None:
        self._go.hierSetTimeout(self.number, _microseconds(timeout))

    def start_message(self, sends: bool, peer: int, tag: int, dtype: int, address: int, length: int) -> int:
        """Returns the message's number, which is never 0. Its memory is in use until await_message has seen it end."""
        return int(self._go.hierStartMessage(self.number, sends, peer, tag, dtype, address, length))

    def message_on_gpu(self, sends: bool, peer: int, tag: int, data: tuple[int, int, int], *stream: int) -> None:
        """Waits for the peer's call, and queues a message on a stream. Data is a type, an address and bytes."""
        if not self._go.hierMessageOnGPU(self.number, sends, peer, tag, *data, *stream):
            self.raise_failure()

    def await_message(self, message: int, timeout: timedelta | None) -> bool:
        """Reports whether a message has ended in time, and raises if it has failed."""
        limit, thread = -1 if timeout is None else max(0, _microseconds(timeout)), threading.get_ident()
        try:
            if limit:
                self._awaited[thread] = message
            state = self._go.hierAwaitMessage(self.number, message, limit)
        finally:
            self._awaited.pop(thread, None)
        if state == NUMBERS["FAILED"]:
            self.raise_failure()
        return bool(state != NUMBERS["UNDER_WAY"])

    def forget_message(self, message: int) -> int:
        """Returns the sender of a receive that has succeeded, or else ANY_SOURCE."""
        return int(self._go.hierForgetMessage(message))

    def waits(self) -> set[int]:
        """Numbers the collective in progress and, below 0, the messages that threads wait for."""
        return {self._go.hierCurrent(self.number), *(-message for message in self._awaited.copy().values())} - {0}

    def abort(self, cause: str) -> None:
        self._go.hierAbort(self.number, cause.encode())

    def close(self) -> None:
        self._go.hierClose(self.number)
