"""Fits the same line, and goes on although a rank dies on the way."""

import os
import signal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hiercoll


@hiercoll.elastic  # calls train again, with equal state on all ranks, whenever the members have changed
def train(state: hiercoll.State) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    x = torch.linspace(-1, 1, 60)[rank::size].unsqueeze(1)
    replica = DistributedDataParallel(state.model)
    while state.step < 300:
        if (rank, size, state.step) == (0, 3, 50):
            os.kill(os.getpid(), signal.SIGKILL)  # an accident, for the sake of the example
        state.optimizer.zero_grad()
        torch.nn.functional.mse_loss(replica(x), 3 * x + 2).backward()
        state.optimizer.step()
        state.step += 1
        state.grow()  # takes in replacements, if any wait


def main() -> None:
    dist.init_process_group("hier")
    line = torch.nn.Linear(1, 1)
    train(hiercoll.State(model=line, optimizer=torch.optim.Adam(line.parameters(), lr=0.1), step=0))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks found y = {line.weight.item():.2f}x + {line.bias.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
