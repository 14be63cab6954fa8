"""The process group. Its methods' names and arguments are PyTorch's, which calls them from Python and from C++."""

import atexit
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from hiercoll import _collectives as collectives
from hiercoll import _library
from hiercoll._batch import Batch
from hiercoll._message import Endpoint
from hiercoll._work import Runner

Tensors = list[Tensor]
_SUM = c10d.AllreduceOptions()  # it has all that is read from the other reductions' options


def _one(items: list[Tensor]) -> Tensor:
    if isinstance(items, Tensor) or len(items) != 1:
        raise ValueError("hier: give a list of one tensor, or use the functions of torch.distributed")
    return items[0]


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._rank, self._size = rank, size
        self._name = self._description = ""
        self._runner = Runner(_library.Communicator(store, rank, size, timeout))
        self._endpoint = Endpoint(self._runner.communicator, self._runner.watcher, size)
        atexit.register(self._close)  # before Python frees tensors that a call still uses

    def _submit(self, batch: Batch, opts: object) -> dist.Work:
        return self._runner.submit(batch, getattr(opts, "asyncOp", True))

    def allreduce(self, tensors: Tensors, opts: c10d.AllreduceOptions = _SUM) -> dist.Work:
        return self._submit(collectives.all_reduce([_one(tensors)], opts.reduceOp), opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: c10d.AllreduceCoalescedOptions = _SUM) -> dist.Work:
        return self._submit(collectives.all_reduce(tensors, opts.reduceOp), opts)

    def reduce(self, tensors: Tensors, opts: c10d.ReduceOptions) -> dist.Work:
        return self._submit(collectives.reduce(_one(tensors), opts.reduceOp, opts.rootRank), opts)

    def broadcast(self, tensors: Tensors, opts: c10d.BroadcastOptions | None = None) -> dist.Work:
        return self._submit(collectives.broadcast(_one(tensors), opts.rootRank if opts else 0, self._rank), opts)

    def barrier(self, opts: object = None) -> dist.Work:
        return self._submit(collectives.barrier(), opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: object = None) -> dist.Work:
        return self._submit(collectives.all_gather(outputs[0], _one(inputs), self._rank, self._size), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: object = None) -> dist.Work:
        return self._submit(collectives.all_gather_tensors(outputs, inputs, self._rank, self._size), opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ReduceScatterOptions = _SUM
    ) -> dist.Work:
        return self._submit(
            collectives.reduce_scatter(_one(outputs), inputs[0], opts.reduceOp, self._rank, self._size), opts
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: c10d.ReduceScatterOptions = _SUM) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: c10d.ReduceScatterOptions = _SUM
    ) -> dist.Work:
        batch = collectives.reduce_scatter_tensors(outputs, inputs, opts.reduceOp, self._rank, self._size)
        return self._submit(batch, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: c10d.GatherOptions) -> dist.Work:
        blocks = outputs[0] if outputs else []
        return self._submit(collectives.gather(blocks, _one(inputs), opts.rootRank, self._rank, self._size), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: c10d.GatherOptions) -> dist.Work:
        return self._submit(collectives.gather_tensor(output, input, opts.rootRank, self._rank, self._size), opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ScatterOptions) -> dist.Work:
        blocks = inputs[0] if inputs else []
        return self._submit(collectives.scatter(_one(outputs), blocks, opts.rootRank, self._rank, self._size), opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: object = None) -> dist.Work:
        return self._submit(collectives.all_to_all(outputs, inputs, self._size), opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], opts: object = None
    ) -> dist.Work:
        return self._submit(collectives.all_to_all_single(output, input, output_splits, input_splits, self._size), opts)

    def send(self, tensors: Tensors, to: int, tag: int = 0) -> dist.Work:
        return self._endpoint.start(True, _one(tensors), to, tag)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> dist.Work:
        return self._endpoint.start(False, _one(tensors), source, tag)

    # The names that PyTorch 2.10 uses.
    alltoall_base = all_to_all_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def recv_anysource(self, *arguments: object) -> NoReturn:
        raise NotImplementedError('hier has no recv from any rank: give src, or use new_group(backend="gloo")')

    def allgather_coalesced(self, *arguments: object) -> NoReturn:
        raise NotImplementedError('hier has no all_gather_coalesced: use all_gather, or new_group(backend="gloo")')

    def set_timeout(self, timeout: timedelta) -> NoReturn:
        raise NotImplementedError("hier cannot change a group's timeout: give it to init_process_group or new_group")

    recvAnysource = recv_anysource

    def getBackendName(self) -> str:
        return "hier"

    # PyTorch keeps these two in a group's C++ backend, and this group has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def abort(self) -> None:
        _library.refuse_fork()
        self._runner.communicator.abort("the process group was aborted")
        self._close()

    def shutdown(self) -> None:
        try:
            if not _library.forked:
                self._runner.drain()
        finally:
            self._close()

    def _close(self) -> None:
        atexit.unregister(self._close)
        if not _library.forked:
            self._runner.close()
            self._endpoint.reap()
