"""Trains an MLP for one epoch under DistributedDataParallel: on hier, on Gloo, with a barrier alone, and with nothing.

The four take turns, so that a slow phase of the machine falls on all.

    torchrun --standalone --nproc-per-node 2 python/benchmarks/fashion_mnist.py
"""

import argparse
import gzip
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import hiercoll  # noqa: F401

BATCH = 64
STEPS_A_TURN = 6


def load(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 784), read("labels-idx1", 8).long()


def do_nothing(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def barrier_only(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Costs what no backend can save: the wait for the slowest rank."""
    if bucket.is_last():
        dist.barrier()
    return do_nothing(None, bucket)


class Contender:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        torch.manual_seed(0)
        layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
        self.model = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.turns: list[float] = []  # the median step of each, in milliseconds

    def train(self, images: Tensor, labels: Tensor, batches: Tensor) -> None:
        times = []
        dist.barrier()
        for batch in batches:
            start = time.perf_counter()
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(images[batch] / 255), labels[batch]).backward()
            self.optimizer.step()
            times.append(time.perf_counter() - start)
        median = torch.tensor(statistics.median(times) * 1e3)
        dist.all_reduce(median, dist.ReduceOp.AVG)
        self.turns.append(float(median))

    @torch.no_grad()
    def accuracy(self, images: Tensor, labels: Tensor) -> float:
        return float((self.model.module(images / 255).argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, help="stop after so many")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or the step's time would depend on the momenta that have decayed
    dist.init_process_group("hier")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    contenders = {"hier": Contender(None), "Gloo": Contender(dist.new_group(backend="gloo"))}
    for name, hook in ("barrier", barrier_only), ("none", do_nothing):
        contenders[name] = Contender(None)
        contenders[name].model.register_comm_hook(None, hook)

    images, labels = load(arguments.data, "train")
    order = torch.randperm(len(images))[: len(images) // (ranks * BATCH) * ranks * BATCH]
    for batches in order.view(-1, ranks, BATCH)[: arguments.steps, rank].split(STEPS_A_TURN):
        for contender in contenders.values():
            contender.train(images, labels, batches)
    if rank == 0:
        test = load(arguments.data, "t10k")
        for name, contender in contenders.items():
            ratio = statistics.median(a / b for a, b in zip(contender.turns, contenders["none"].turns, strict=True))
            step = statistics.median(contender.turns)
            print(f"{name}: {step:.1f} ms a step, {ratio:.2f} times none's; accuracy {contender.accuracy(*test):.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
