"""Trains under DistributedDataParallel, and prints a step's time or the quality that a model reaches.

benchmarks/training/run compares backends and compression with it. By hand:

    hiercoll run --layout 2x1 python benchmarks/training/ddp.py --store "$(mktemp -u)" hier fashion
"""

import argparse
import gzip
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

WARMUPS = 2  # DDP rebuilds its buckets in the second step
CONTEXT = 64  # the characters that the language model sees


def train(
    args: argparse.Namespace,
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    draw_batch: Callable[[], tuple[Tensor, Tensor]],
) -> list[float]:
    """Returns the seconds of each step after the warm-ups. The learning rate falls linearly to 0."""
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    if args.fp16_hook:
        model.register_comm_hook(None, fp16_compress_hook)
    steps = WARMUPS + args.steps
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    torch.manual_seed(args.seed * dist.get_world_size() + dist.get_rank() + 1)  # each rank draws its own batches
    times = []
    for _ in range(steps):
        inputs, targets = draw_batch()
        start = time.perf_counter()
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
        schedule.step()
    return times[WARMUPS:]


def step(args: argparse.Namespace) -> str:
    width, classes, batch = 1024, 10, 16
    hidden = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.ReLU())]  # 25 MB
    model = nn.Sequential(*hidden, nn.Linear(width, classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    times = train(args, model, optimizer, lambda: (torch.randn(batch, width), torch.randint(classes, (batch,))))
    median = torch.tensor(statistics.median(times))
    dist.all_reduce(median, dist.ReduceOp.MAX)
    return f"{float(median) * 1e3:.1f} ms a step"


def read_fashion(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 784), read("labels-idx1", 8).long()


def fashion(args: argparse.Namespace) -> str:
    images, labels = read_fashion(args.data, "train")

    def draw_batch() -> tuple[Tensor, Tensor]:
        chosen = torch.randint(len(images), (64,))
        return images[chosen] / 255, labels[chosen]

    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))  # one bucket of 795 KiB
    train(args, model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), draw_batch)
    test_images, test_labels = read_fashion(args.data, "t10k")
    with torch.no_grad():
        right = model(test_images / 255).argmax(1) == test_labels
    return f"test accuracy {float(right.float().mean()):.2%}"


class LanguageModel(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.characters = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 256)
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, characters: Tensor) -> Tensor:
        hidden = self.encoder(self.characters(characters) + self.positions, self.mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)  # cross_entropy wants the classes second


def text(args: argparse.Namespace) -> str:
    data = bytearray(args.file.read_bytes())
    if len(data) < 100 * CONTEXT:
        sys.exit(f"{args.file} has {len(data)} bytes: give a text of at least {100 * CONTEXT}")
    passages = torch.frombuffer(data, dtype=torch.uint8).long().unfold(0, CONTEXT + 1, CONTEXT)
    # Passages from all over the file are held out, so that they are like the others. At most 512 keep the test short.
    is_held_out = torch.arange(len(passages)) % max(10, len(passages) // 512 + 1) == 0
    training, held_out = passages[~is_held_out], passages[is_held_out]

    def draw_batch() -> tuple[Tensor, Tensor]:
        chosen = training[torch.randint(len(training), (8,))]
        return chosen[:, :-1], chosen[:, 1:]

    model = LanguageModel()
    train(args, model, torch.optim.AdamW(model.parameters(), lr=5e-3), draw_batch)
    with torch.no_grad():
        loss = cross_entropy(model(held_out[:, :-1]), held_out[:, 1:])
    return f"held-out loss {float(loss):.4f} nats a character"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=["hier", "gloo"])
    parser.add_argument("--store", type=Path, required=True, help="a new file that all ranks can reach")
    parser.add_argument("--fp16-hook", action="store_true", help="use PyTorch's fp16_compress_hook")
    parser.add_argument("--seed", type=int, default=0)
    tasks = parser.add_subparsers(required=True)

    def add(task: Callable[[argparse.Namespace], str], steps: int, prints: str) -> argparse.ArgumentParser:
        sub = tasks.add_parser(task.__name__, help=f"print {prints}")
        sub.add_argument("--steps", type=int, default=steps, help=f"after {WARMUPS} warm-ups (default: {steps})")
        sub.set_defaults(task=task)
        return sub

    add(step, 20, "the median time of a step with 25 MB of gradients, on the slowest rank")
    add(fashion, 4000, "an MLP's test accuracy on Fashion-MNIST").add_argument(
        "--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist")
    )
    add(text, 800, "a small transformer's held-out loss on a text").add_argument("file", type=Path)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if "HIER_RANK" not in os.environ:
        parser.error("start it with `hiercoll run`")
    return args


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    if args.backend == "hier":
        importlib.import_module("hiercoll")
    rank, ranks = int(os.environ["HIER_RANK"]), int(os.environ["HIER_SIZE"])
    dist.init_process_group(args.backend, init_method=f"file://{args.store.absolute()}", rank=rank, world_size=ranks)
    result = args.task(args)
    if rank == 0:
        print(result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
