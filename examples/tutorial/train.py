"""Fits a line to points on y = 3x + 2. Each rank sees only some of the points."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("hier")
    rank, size = dist.get_rank(), dist.get_world_size()

    x = torch.linspace(-1, 1, 64)[rank::size].unsqueeze(1)
    y = 3 * x + 2
    line = torch.nn.Linear(1, 1)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()  # averages the gradients over all ranks
        optimizer.step()

    if rank == 0:
        print(f"{size} ranks found y = {line.weight.item():.2f}x + {line.bias.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
