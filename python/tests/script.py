"""A user's script. It starts its own ranks with mp.spawn, unless torchrun has."""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def main(rank: int, init_method: str) -> None:
    for again in False, True:
        if again and rank == 0:
            time.sleep(0.5)  # torchrun's store still holds the first group's address
        dist.init_process_group(
            "hier", init_method + again * init_method.startswith("file") * "2", rank=rank, world_size=2
        )
        tensor = torch.tensor([rank + 1])
        dist.all_reduce(tensor, async_op=True).wait()
        if not again:
            dist.destroy_process_group()
    os.write(1, f"rank {rank} has {int(tensor)}\n".encode())
    if rank == 0:
        dist.all_reduce(torch.ones(1 << 20), async_op=True)  # it exits with a call in progress
        dist.irecv(torch.ones(1 << 20), 1).get_future().then(lambda _: time.sleep(0.1))


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), "env://")
    else:
        mp.spawn(main, args=("file://" + sys.argv[1],), nprocs=2)
