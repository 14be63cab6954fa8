"""PyTorch's collectives, in terms of the library's."""

import operator
from collections.abc import Sequence

from torch import Tensor
from torch.distributed import ReduceOp

from hiercoll._batch import Batch, Kind, blank, overlap
from hiercoll._sparse import SparseAllReduce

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


def _overlaps_badly(whole: Tensor, block: Tensor, index: int) -> bool:
    """Reports whether two plain tensors overlap, other than in place: with block as the index-th block of whole."""
    return overlap(whole, block) and block.data_ptr() != whole.data_ptr() + index * block.nbytes


def _gathering(batch: Batch, whole: Tensor, block: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    dst, src = batch.output(whole), batch.input(block)
    return dst, batch.stage(src) if _overlaps_badly(dst, src, rank) else src


def _temporary_for(batch: Batch, output: Tensor) -> Tensor:
    """Returns a tensor that finish copies to output."""
    buffer = blank(output, output.numel())
    batch.unpack(output, buffer)
    return buffer


def _packs(tensors: list[Tensor]) -> bool:
    return all(tensor.numel() == tensors[0].numel() <= _MAX_PACKED_BYTES // tensor.itemsize for tensor in tensors)


def _pack(batch: Batch, name: str, tensors: list[Tensor], own: Tensor) -> Tensor:
    packed = blank(own, len(tensors), own.numel())
    for block, tensor in zip(packed, tensors, strict=True):
        _check_block(name, tensor, own, 1)
        batch.pack(block, tensor)
    return packed


def _unpack(batch: Batch, name: str, tensors: list[Tensor], own: Tensor) -> Tensor:
    packed = blank(own, len(tensors), own.numel())
    for block, tensor in zip(packed, tensors, strict=True):
        _check_block(name, tensor, own, 1)
        batch.unpack(tensor, block)
    return packed


def all_reduce(tensors: list[Tensor], op: ReduceOp) -> Batch:
    if len(tensors) == 1 and tensors[0].is_sparse:
        return SparseAllReduce(tensors[0], op)
    batch = Batch("all_reduce", tensors)
    for tensor in tensors:
        buffer = batch.output(tensor)
        batch.reduce(Kind.ALLREDUCE, buffer, buffer, op)
    return batch


def reduce(tensor: Tensor, op: ReduceOp, root: int, rank: int) -> Batch:
    batch = Batch("reduce", [tensor])
    buffer = batch.output(tensor) if rank == root else batch.input(tensor)
    batch.reduce(Kind.REDUCE, buffer if rank == root else None, buffer, op, root)
    return batch


def broadcast(tensor: Tensor, root: int, rank: int) -> Batch:
    batch = Batch("broadcast", [tensor])
    buffer = batch.input(tensor) if rank == root else batch.output(tensor)
    batch.move(Kind.BCAST, buffer, buffer, root)
    return batch


def barrier() -> Batch:
    batch = Batch("barrier", [])
    batch.calls.append((Kind.BARRIER, 0, 0, 0, 0, 0, 0, 0, 0))
    return batch


def all_gather_tensors(wholes: list[Tensor], blocks: list[Tensor], rank: int, size: int) -> Batch:
    batch = Batch("all_gather", wholes)
    for whole, block in zip(wholes, blocks, strict=True):
        _check_block("all_gather_into_tensor", whole, block, size)
        batch.move(Kind.ALLGATHER, *_gathering(batch, whole, block, rank))
    return batch


def reduce_scatter_tensors(blocks: list[Tensor], wholes: list[Tensor], op: ReduceOp, rank: int, size: int) -> Batch:
    batch = Batch("reduce_scatter", blocks)
    for block, whole in zip(blocks, wholes, strict=True):
        _check_block("reduce_scatter_tensor", whole, block, size)
        dst, src = batch.output(block), batch.input(whole)
        batch.reduce(
            Kind.REDUCE_SCATTER, _temporary_for(batch, block) if _overlaps_badly(src, dst, rank) else dst, src, op
        )
    return batch


def _add_all_gather(batch: Batch, outputs: list[Tensor], own: Tensor, rank: int, size: int) -> None:
    _check_list("all_gather", outputs, own, rank, size)
    if _packs(outputs):
        batch.move(Kind.ALLGATHER, _unpack(batch, "all_gather", outputs, own), batch.input(own))
        return
    own, buffers = batch.input(own), [batch.output(tensor) for tensor in outputs]
    batch.pack(buffers[rank], own)
    for root, buffer in enumerate(buffers):
        batch.move(Kind.BCAST, buffer, buffer, root)


def all_gather(outputs: list[Tensor], own: Tensor, rank: int, size: int) -> Batch:
    batch = Batch("all_gather", outputs)
    _add_all_gather(batch, outputs, own, rank, size)
    return batch


def all_gather_coalesced(outputs: list[list[Tensor]], inputs: list[Tensor], rank: int, size: int) -> Batch:
    """Outputs has a list for each rank, to hold that rank's inputs."""
    if len(outputs) != size or any(len(tensors) != len(inputs) for tensors in outputs):
        raise ValueError(f"hier: all_gather_coalesced needs {size} lists, one for each rank, of {len(inputs)} tensors")
    batch = Batch("all_gather", [tensor for tensors in outputs for tensor in tensors])
    for index, own in enumerate(inputs):
        _add_all_gather(batch, [tensors[index] for tensors in outputs], own, rank, size)
    return batch


def reduce_scatter(output: Tensor, inputs: list[Tensor], op: ReduceOp, rank: int, size: int) -> Batch:
    _check_list("reduce_scatter", inputs, output, rank, size)
    batch = Batch("reduce_scatter", [output])
    buffer, inputs = batch.output(output), [batch.input(tensor) for tensor in inputs]
    if _packs(inputs):
        batch.reduce(Kind.REDUCE_SCATTER, buffer, _pack(batch, "reduce_scatter", inputs, output), op)
        return batch
    if _overlaps_badly(inputs[rank], buffer, 0) or any(
        overlap(buffer, other) for other in inputs[:rank] + inputs[rank + 1 :]
    ):
        buffer = _temporary_for(batch, output)
    for root, tensor in enumerate(inputs):
        batch.reduce(Kind.REDUCE, buffer if rank == root else None, tensor, op, root)
    return batch


def gather(outputs: list[Tensor], own: Tensor, root: int, rank: int, size: int) -> Batch:
    if rank == root:
        _check_list("gather", outputs, own, rank, size)
    batch = Batch("gather", outputs)
    batch.move(Kind.GATHER, _unpack(batch, "gather", outputs, own), batch.input(own), root)
    return batch


def gather_tensor(whole: Tensor, own: Tensor, root: int, rank: int, size: int) -> Batch:
    if rank != root:
        return gather([], own, root, rank, size)
    _check_block("gather", whole, own, size)
    batch = Batch("gather", [whole])
    batch.move(Kind.GATHER, *_gathering(batch, whole, own, rank), root)
    return batch


def scatter(output: Tensor, inputs: list[Tensor], root: int, rank: int, size: int) -> Batch:
    if rank == root:
        _check_list("scatter", inputs, output, rank, size)
    batch = Batch("scatter", [output])
    batch.move(Kind.SCATTER, batch.output(output), _pack(batch, "scatter", inputs, output), root)
    return batch


def _split_counts(tensor: Tensor, splits: Sequence[int], size: int) -> list[int]:
    rows = len(tensor) if tensor.dim() else 1
    shares = [operator.index(split) for split in splits] or [rows // size] * size
    if len(shares) != size or sum(shares) != rows or min(shares) < 0:
        how = f"as {shares}" if len(splits) else "equally"
        raise ValueError(f"hier: all_to_all_single cannot divide {rows} rows among {size} ranks {how}")
    return [share * tensor.numel() // max(1, rows) for share in shares]


def all_to_all_single(output: Tensor, input: Tensor, got: Sequence[int], given: Sequence[int], size: int) -> Batch:
    """Is always an AlltoallV, since a rank with equal splits cannot know that the others' are equal too."""
    if output.dtype != input.dtype:
        raise ValueError(f"hier: all_to_all_single needs tensors of one type, and got {output.dtype} and {input.dtype}")
    batch = Batch("all_to_all", [output])
    dst, src = batch.output(output), batch.input(input)
    if overlap(dst, src):
        src = batch.stage(src)
    batch.move_varying(Kind.ALLTOALL_V, dst, _split_counts(dst, got, size), src, _split_counts(src, given, size))
    return batch


def all_to_all(outputs: list[Tensor], inputs: list[Tensor], size: int) -> Batch:
    if len(outputs) != size or len(inputs) != size or len({tensor.dtype for tensor in outputs + inputs}) != 1:
        raise ValueError(f"hier: all_to_all needs two lists of {size} tensors of one type, one for each rank")
    got, given = [tensor.numel() for tensor in outputs], [tensor.numel() for tensor in inputs]
    dst, src = blank(outputs[0], sum(got)), blank(inputs[0], sum(given))
    batch = all_to_all_single(dst, src, got, given, size)
    batch.results = outputs
    for block, tensor in zip(src.split(given), inputs, strict=True):
        batch.pack(block, tensor)
    for block, tensor in zip(dst.split(got), outputs, strict=True):
        batch.unpack(tensor, block)
    return batch
