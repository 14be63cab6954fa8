"""Times a Gloo collective as mpi.c does, with its arguments and output. `hiercoll run` starts it."""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def bind(collective: str, whole: torch.Tensor, own: torch.Tensor) -> Callable[[], object]:
    calls: dict[str, Callable[[], object]] = {
        "allreduce": lambda: dist.all_reduce(whole),
        "reduce": lambda: dist.reduce(whole, 0),
        "bcast": lambda: dist.broadcast(whole, 0),
        "allgather": lambda: dist.all_gather_into_tensor(whole, own),
        "reducescatter": lambda: dist.reduce_scatter_tensor(own, whole),
        "barrier": dist.barrier,
    }
    return calls[collective]


def is_right(collective: str, whole: torch.Tensor, own: torch.Tensor) -> bool:
    inputs = torch.arange(dist.get_world_size()) % 4 + 1
    if collective == "allgather":
        return bool((whole == inputs.repeat_interleave(len(own))).all())
    if collective == "reduce" and dist.get_rank() != 0:
        return True
    result = own if collective == "reducescatter" else whole
    return bool((result == (1 if collective == "bcast" else inputs.sum())).all())


def measure(collective: str, dtype: torch.dtype, size: int, warmups: int, calls: int) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = size // dtype.itemsize
    if collective in ("allgather", "reducescatter"):
        count -= count % ranks
    whole, own = torch.zeros(count, dtype=dtype), torch.zeros(count // ranks, dtype=dtype)
    run = bind(collective, whole, own)
    times = []
    for _ in range(warmups + calls):
        (own if collective == "allgather" else whole).fill_(rank % 4 + 1)
        dist.barrier()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    dist.barrier()
    if not is_right(collective, whole, own):
        sys.exit(f"rank {rank}: wrong result at {size} bytes")
    median = torch.tensor([statistics.median(times[warmups:])], dtype=torch.float64)
    dist.all_reduce(median)
    return float(median) / ranks * 1e6


def main() -> None:
    collective, dtype, warmups, *sizes = sys.argv[1:]
    torch.set_num_threads(1)
    rank, ranks = int(os.environ["HIER_RANK"]), int(os.environ["HIER_SIZE"])
    dist.init_process_group("gloo", init_method="file://" + os.environ["GLOO_STORE"], rank=rank, world_size=ranks)
    for entry in sizes:
        size, calls = map(int, entry.split(":"))
        # Its calls take milliseconds, so fewer of them give as steady a median.
        microseconds = measure(collective, getattr(torch, dtype), size, int(warmups), max(min(calls, 5), calls // 8))
        if rank == 0:
            print(f"time {size} {microseconds:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
