"""Sends and receives of CUDA tensors. The library's call waits for the peer's, so each has a thread of its own."""

import threading

from torch import Tensor

from hiercoll._batch import Batch, describe
from hiercoll._gpu import GPU, OnGPU, Queue
from hiercoll._library import ANY_SOURCE, Communicator
from hiercoll._work import Runner, Started

Route = tuple[bool, int, int]  # whether it sends, the peer and the tag


class _Message(Batch):
    def __init__(self, tensor: Tensor, route: Route) -> None:
        super().__init__("message", [tensor])
        buffer = self.input(tensor) if route[0] else self.output(tensor)
        self._route, self._data = route, describe(buffer)
        self.tensors.append(buffer)

    def run(self, communicator: Communicator) -> None:
        assert self.stream is not None
        communicator.message_on_gpu(*self._route, self._data, *self.stream)
        self.finish()


class GPUEndpoint:
    def __init__(self, runner: Runner, gpu: GPU) -> None:
        self._runner, self._gpu = runner, gpu
        self._queues: dict[tuple[bool, int], Queue] = {}  # so that a slow peer holds up no other's messages
        self._starting = threading.RLock()  # a signal handler may make a call while its thread holds it
        self._newest: dict[Route, threading.Event] = {}  # of those under way; the next one waits until it is set
        self._threads: list[threading.Thread] = []

    def start(self, tensor: Tensor, route: Route) -> Started:
        message, device = _Message(tensor, route), tensor.get_device()
        self._check(device, route[1])
        message.hold_memory()
        settled = threading.Event()

        def let_next_begin(_: object = None) -> None:
            settled.set()
            with self._starting:
                if self._newest.get(route) is settled:
                    del self._newest[route]

        def carry_out() -> None:
            if earlier is not None:
                earlier.wait()
            work.carry_out(message, self._runner.communicator)
            let_next_begin()  # after a kernel's fault, a future may run no callback

        thread = threading.Thread(target=carry_out, name="hier-message", daemon=True)
        with self._starting:
            work = OnGPU(self._queues.setdefault(route[:2], Queue(device))).defer(message, thread)
            work.get_future().add_done_callback(let_next_begin)  # before the program's, which may wait for the next
            earlier = self._newest.get(route)
            thread.start()
            self._newest[route] = settled
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return work

    def _check(self, device: int, peer: int) -> None:
        self._gpu.check(device)
        if peer == ANY_SOURCE:
            raise NotImplementedError("hier cannot receive a CUDA tensor from any rank: give src")
        if self._gpu.collectives and self._gpu.collectives.newest is None:
            # The first collective may still be setting up. The peer may make the next only after this message.
            self._runner.drain_up_to(self._gpu.collectives.first_done)
        if not self._gpu.collectives or self._gpu.collectives.newest is None:
            self._runner.communicator.raise_failure()
            raise NotImplementedError(
                "hier: it takes all ranks of a group to connect their GPUs: before the first send or receive of a "
                "CUDA tensor, have all make a collective on one, such as an all_reduce of one element"
            )

    def join(self) -> None:
        """Waits for the threads, which end once the communicator is closed."""
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
