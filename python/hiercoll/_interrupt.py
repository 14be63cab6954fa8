"""Ctrl-C ends a wait. The waiting thread runs no Python, so another aborts its group."""

import atexit
import ctypes
import functools
import signal
import threading
from collections.abc import Callable

from hiercoll import _library
from hiercoll._library import go, native

# A call that ends within this many seconds of a Ctrl-C is left alone, and so is its group.
_GRACE = 0.2


@functools.cache
def watch() -> None:
    """Starts the process's one watcher."""
    count = ctypes.PyDLL(_library.PATH).hierInterrupts  # it keeps the GIL, and so cannot race with signal.signal
    stopped = threading.Event()
    thread = threading.Thread(target=_watch, args=[count, count(), stopped], name="hier-ctrl-c", daemon=True)
    thread.start()
    atexit.register(thread.join)
    atexit.register(stopped.set)


def _watch(count_presses: Callable[[], int], seen: int, stopped: threading.Event) -> None:
    presses: dict[tuple[int, int], int] = {}  # for each wait at the last look, the Ctrl-Cs since it was first seen
    while not stopped.wait(_GRACE):
        count = count_presses()
        if count == seen and not any(presses.values()):
            continue
        unhandled, numbers = count - native.handled_interrupts(), native.waits()
        presses = {wait: min(presses.get(wait, 0), unhandled) for wait in zip(numbers[::2], numbers[1::2], strict=True)}
        # A program's own handler may only want to stop after this step, so it takes a second press.
        enough = 1 if signal.getsignal(signal.SIGINT) is signal.default_int_handler else 2
        for (group, _), earlier in presses.items():
            if earlier >= enough:
                go().hierAbort(group, b"interrupted by Ctrl-C")
        presses, seen = {wait: earlier + count - seen for wait, earlier in presses.items()}, count
