"""Ctrl-C ends a wait. The waiting thread runs no Python, so another aborts its communicator."""

import signal
import threading

from hiercoll._library import Communicator, interrupt_count, interrupt_counter

# A call that ends within this many seconds of a Ctrl-C is left alone, and so is its group.
_GRACE = 0.2


class InterruptWatcher:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._count = interrupt_counter()
        self._total, self._handled = interrupt_count(), 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=[self._count()], name="hier-ctrl-c", daemon=True)
        self._thread.start()

    def note_call(self) -> None:
        """A main thread that makes a call has run its handlers, so earlier Ctrl-Cs were not meant for this wait."""
        if self._total.value != self._handled and threading.current_thread() is threading.main_thread():
            self._handled = self._total.value

    def _watch(self, seen: int) -> None:
        presses: dict[int, int] = {}  # for each wait at the last look, the Ctrl-Cs since it was first seen
        while not self._stopped.wait(_GRACE):
            count = self._count()
            presses = {wait: min(presses.get(wait, 0), count - self._handled) for wait in self._communicator.waits()}
            # A program's own handler may only want to stop after this step, so it takes a second press.
            enough = 1 if signal.getsignal(signal.SIGINT) is signal.default_int_handler else 2
            if max(presses.values(), default=0) >= enough:
                self._communicator.abort("interrupted by Ctrl-C")
            presses, seen = {wait: earlier + count - seen for wait, earlier in presses.items()}, count

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
