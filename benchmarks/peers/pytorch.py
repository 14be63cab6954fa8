"""Times a collective as mpi.c does. A backend and the path of a store come before the arguments of that program."""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def partner() -> int:
    return (dist.get_rank() + dist.get_world_size() // 2) % dist.get_world_size()


def ping_pong(dst: torch.Tensor, src: torch.Tensor) -> None:
    if dist.get_rank() < partner():
        dist.send(src, partner())
    dist.recv(dst, partner())
    if dist.get_rank() > partner():
        dist.send(src, partner())


def bind(collective: str, whole: torch.Tensor, own: torch.Tensor) -> Callable[[], object]:
    source = torch.full_like(whole, dist.get_rank() % 4 + 1) if collective in ("alltoall", "pingpong") else own
    blocks = (
        list(whole.view(dist.get_world_size(), len(own))) if collective == "gather" and dist.get_rank() == 0 else None
    )
    calls: dict[str, Callable[[], object]] = {
        "allreduce": lambda: dist.all_reduce(whole),
        "reduce": lambda: dist.reduce(whole, 0),
        "bcast": lambda: dist.broadcast(whole, 0),
        "allgather": lambda: dist.all_gather_into_tensor(whole, own),
        "reducescatter": lambda: dist.reduce_scatter_tensor(own, whole),
        "barrier": dist.barrier,
        "gather": lambda: dist.gather(own, blocks, 0),
        "alltoall": lambda: dist.all_to_all_single(whole, source),
        "pingpong": lambda: ping_pong(whole, source),
    }
    return calls[collective]


def is_right(collective: str, whole: torch.Tensor, own: torch.Tensor) -> bool:
    inputs = torch.arange(dist.get_world_size()) % 4 + 1
    if collective in ("reduce", "gather") and dist.get_rank() != 0:
        return True
    if collective in ("allgather", "gather", "alltoall"):
        return bool((whole == inputs.repeat_interleave(len(own))).all())
    if collective == "pingpong":
        return bool((whole == inputs[partner()]).all())
    result = own if collective == "reducescatter" else whole
    return bool((result == (1 if collective == "bcast" else inputs.sum())).all())


def measure(collective: str, dtype: torch.dtype, size: int, warmups: int, calls: int) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = size // dtype.itemsize
    if collective in ("allgather", "reducescatter", "gather", "alltoall"):
        count -= count % ranks
    whole, own = torch.zeros(count, dtype=dtype), torch.zeros(count // ranks, dtype=dtype)
    run = bind(collective, whole, own)
    times = []
    for _ in range(warmups + calls):
        (own if collective in ("allgather", "gather") else whole).fill_(rank % 4 + 1)
        dist.barrier()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    dist.barrier()
    if not is_right(collective, whole, own):
        sys.exit(f"rank {rank}: wrong result at {size} bytes")
    median = torch.tensor([statistics.median(times[warmups:])], dtype=torch.float64)
    if collective in ("reduce", "bcast", "gather"):  # such a call is over when its slowest rank is done
        dist.all_reduce(median, dist.ReduceOp.MAX)
        return float(median) * 1e6
    dist.all_reduce(median)
    return float(median) / ranks * 1e6


def main() -> None:
    backend, store, collective, dtype, warmups, *sizes = sys.argv[1:]
    torch.set_num_threads(1)
    rank, ranks = int(os.environ["HIER_RANK"]), int(os.environ["HIER_SIZE"])
    if backend == "hier":
        importlib.import_module("hiercoll")
    dist.init_process_group(backend, init_method="file://" + store, rank=rank, world_size=ranks)
    for entry in sizes:
        size, calls = map(int, entry.split(":"))
        microseconds = measure(collective, getattr(torch, dtype), size, int(warmups), calls)
        if rank == 0:
            print(f"time {size} {microseconds:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
