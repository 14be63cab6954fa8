"""PyTorch's collectives, in terms of the library's."""

from torch import Tensor
from torch.distributed import ReduceOp

from hiercoll._batch import Batch, Kind, blank, overlap

# A list of tensors up to this size is packed for one call. Larger ones get a call each, and are not copied.
_MAX_PACKED_BYTES = 32 << 10


def _check_block(name: str, whole: Tensor, block: Tensor, blocks: int) -> None:
    if whole.dtype != block.dtype or whole.numel() != blocks * block.numel():
        raise ValueError(
            f"hier: {name} needs a tensor of {blocks * block.numel()} {block.dtype} elements here, "
            f"and got one of {whole.numel()} {whole.dtype}"
        )


def _check_list(name: str, tensors: list[Tensor], own: Tensor, rank: int, size: int) -> None:
    if len(tensors) != size:
        raise ValueError(f"hier: {name} needs a list of {size} tensors, one for each rank, and got {len(tensors)}")
    _check_block(name, tensors[rank], own, 1)


def _packs(tensors: list[Tensor]) -> bool:
    return all(tensor.nbytes == tensors[0].nbytes <= _MAX_PACKED_BYTES for tensor in tensors)


def _pack(batch: Batch, name: str, tensors: list[Tensor], own: Tensor) -> Tensor:
    packed = blank(own, len(tensors), own.numel())
    for block, tensor in zip(packed, tensors, strict=True):
        _check_block(name, tensor, own, 1)
        batch.stages.append((block, batch.input(tensor)))
    return packed


def all_reduce(tensors: list[Tensor], op: ReduceOp) -> Batch:
    batch = Batch(tensors)
    for tensor in tensors:
        buffer = batch.output(tensor)
        batch.reduce(Kind.ALLREDUCE, buffer, buffer, op)
    return batch


def reduce(tensor: Tensor, op: ReduceOp, root: int) -> Batch:
    batch = Batch([tensor])
    buffer = batch.output(tensor)
    batch.reduce(Kind.REDUCE, buffer, buffer, op, root)
    return batch


def broadcast(tensor: Tensor, root: int, rank: int) -> Batch:
    batch = Batch([tensor])
    buffer = batch.input(tensor) if rank == root else batch.output(tensor)
    batch.move(Kind.BCAST, buffer, buffer, root)
    return batch


def barrier() -> Batch:
    batch = Batch([])
    batch.calls.append((Kind.BARRIER, 0, 0, 0, 0, 0, 0, 0))
    return batch


def all_gather_tensors(wholes: list[Tensor], blocks: list[Tensor], size: int) -> Batch:
    batch = Batch(wholes)
    for whole, block in zip(wholes, blocks, strict=True):
        _check_block("all_gather_into_tensor", whole, block, size)
        batch.move(Kind.ALLGATHER, batch.output(whole), batch.input(block))
    return batch


def reduce_scatter_tensors(blocks: list[Tensor], wholes: list[Tensor], op: ReduceOp, size: int) -> Batch:
    batch = Batch(blocks)
    for block, whole in zip(blocks, wholes, strict=True):
        _check_block("reduce_scatter_tensor", whole, block, size)
        batch.reduce(Kind.REDUCE_SCATTER, batch.output(block), batch.input(whole), op)
    return batch


def all_gather(outputs: list[Tensor], own: Tensor, rank: int, size: int) -> Batch:
    _check_list("all_gather", outputs, own, rank, size)
    batch = Batch(outputs)
    buffers = [batch.output(tensor) for tensor in outputs]
    if _packs(buffers):
        return gather(outputs, own, size)
    batch.stages.append((buffers[rank], batch.input(own)))
    for root, buffer in enumerate(buffers):
        batch.move(Kind.BCAST, buffer, buffer, root)
    return batch


def reduce_scatter(output: Tensor, inputs: list[Tensor], op: ReduceOp, rank: int, size: int) -> Batch:
    _check_list("reduce_scatter", inputs, output, rank, size)
    batch = Batch([output])
    buffer, inputs = batch.output(output), [batch.input(tensor) for tensor in inputs]
    if _packs(inputs):
        batch.reduce(Kind.REDUCE_SCATTER, buffer, _pack(batch, "reduce_scatter", inputs, output), op)
        return batch
    if any(overlap(buffer, tensor) for root, tensor in enumerate(inputs) if root != rank):
        buffer = blank(output, output.numel())
        batch.copies.append((output, buffer))
    for root, tensor in enumerate(inputs):
        batch.reduce(Kind.REDUCE, buffer, tensor, op, root)
    return batch


def gather(outputs: list[Tensor], own: Tensor, size: int) -> Batch:
    """Is an Allgather whose result goes to the ranks that have outputs."""
    batch = Batch(outputs)
    packed = blank(own, size, own.numel())
    batch.move(Kind.ALLGATHER, packed, batch.input(own))
    if outputs:
        _check_list("gather", outputs, own, 0, size)
        for output, block in zip(outputs, packed, strict=True):
            _check_block("gather", output, own, 1)
            batch.copies.append((output, block))
    return batch


def gather_tensor(whole: Tensor | None, own: Tensor, size: int) -> Batch:
    return gather([], own, size) if whole is None else all_gather_tensors([whole], [own], size)


def scatter(output: Tensor, inputs: list[Tensor], root: int, rank: int, size: int) -> Batch:
    """Is a Bcast of which each rank keeps its block."""
    if rank == root:
        _check_list("scatter", inputs, output, rank, size)
    batch = Batch([output])
    packed = _pack(batch, "scatter", inputs, output) if rank == root else blank(output, size, output.numel())
    batch.move(Kind.BCAST, packed, packed, root)
    batch.copies.append((output, packed[rank]))
    return batch
