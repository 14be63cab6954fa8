"""Races Gloo where the cost of a call counts most: an asynchronous all_reduce of 8 bytes, and DDP with 50 buckets.

torchrun --standalone --nproc-per-node 2 python/benchmarks/overheads.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import hiercoll  # noqa: F401

ROUNDS, BUCKETS, WIDTH = 9, 50, 64


def asynchronous(group: dist.ProcessGroup) -> Callable[[], object]:
    tensor = torch.zeros(2)
    return lambda: dist.all_reduce(tensor, group=group, async_op=True).wait()


def step(group: dist.ProcessGroup) -> Callable[[], object]:
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(BUCKETS)))
    model = nn.parallel.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=WIDTH * WIDTH * 4 / 2**20)
    return lambda: model(torch.zeros(8, WIDTH)).sum().backward()


def microseconds(call: Callable[[], object], times: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(times):
        call()
    return (time.perf_counter() - start) / times * 1e6


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("hier")
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    for case, times in (asynchronous, 300), (step, 10):
        calls = [case(group) for group in groups]
        rounds = [[microseconds(call, times) for call in calls] for _ in range(1 + ROUNDS)][1:]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        if dist.get_rank() == 0:
            ratio = statistics.median(b / a for a, b in rounds)
            print(f"{case.__name__}: hier {ours:.1f} µs, Gloo {theirs:.1f} µs, ratio {ratio:.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
