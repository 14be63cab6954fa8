"""Races all_reduce against Gloo's: an in-place float32 sum, with the buffer rewritten before each call.

torchrun --standalone --nproc-per-node 2 python/benchmarks/all_reduce.py
"""

import statistics
import time

import torch
import torch.distributed as dist

import hiercoll  # noqa: F401

ROUNDS = 5
CALLS_BY_BYTES = {
    8: 150,
    1 << 10: 150,
    16 << 10: 150,
    256 << 10: 150,
    1 << 20: 60,
    4 << 20: 30,
    25 << 20: 10,
    160_000_000: 5,
}


def microseconds(tensor: torch.Tensor, calls: int, group: dist.ProcessGroup) -> float:
    """Returns each rank's median, averaged over ranks."""
    ranks, times = dist.get_world_size(), []
    for _ in range(1 + calls):
        tensor.fill_(dist.get_rank() + 1)
        dist.barrier()  # one barrier for both, so that both start alike
        start = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        times.append(time.perf_counter() - start)
    assert tensor.min() == tensor.max() == ranks * (ranks + 1) // 2, "the sum is wrong"
    median = torch.tensor(statistics.median(times[1:]) * 1e6)
    dist.all_reduce(median, dist.ReduceOp.AVG)
    return float(median)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("hier")
    gloo, ratios = dist.new_group(backend="gloo"), []
    report(f"{'bytes':>10} {'hier µs':>10} {'Gloo µs':>10} {'ratio':>6}")
    for size, calls in CALLS_BY_BYTES.items():
        tensor = torch.empty(size // 4)
        rounds = [[microseconds(tensor, calls, group) for group in (dist.group.WORLD, gloo)] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(statistics.median(b / a for a, b in rounds))
        report(f"{size:10} {ours:10.1f} {theirs:10.1f} {ratios[-1]:6.1f}")
    report(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
