"""Kills ranks of DDP with Adam on 2x2 at random moments, checks that the replicas stay equal, and times the recovery.

Ranks are forked, and get the variables that `hiercoll run` would give them, so that a replacement needs no import.
With --torchrun, it times a restart from a checkpoint instead.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch._dynamo  # DistributedDataParallel would import it in every rank
import torch.distributed as dist
from torch import nn

import hiercoll

RANKS, PATIENCE = 4, 60
FORK = multiprocessing.get_context("fork")


def new_state() -> hiercoll.State:
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    return hiercoll.State(model=model, optimizer=torch.optim.Adam(model.parameters()), step=0)


def train(state: hiercoll.State, log: Path, after_step: Callable[[], None]) -> None:
    """It logs its first step, with a digest of all its state, and its last."""
    replica, first = nn.parallel.DistributedDataParallel(state.model, bucket_cap_mb=0.05), state.step + 1
    while True:
        state.optimizer.zero_grad()
        replica(batch := torch.randn(16, 64)).sub(batch.sum(1, keepdim=True)).square().mean().backward()
        state.optimizer.step()
        state.step += 1
        after_step()
        dist.all_reduce(stops := torch.tensor(int(log.with_name("stop").exists())))
        if stops or state.step == first:
            tensors = [t for p in state.model.parameters() for t in (p, *state.optimizer.state[p].values())]
            digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()
            with log.open("a") as file:
                file.write(f"{os.getpid()} {time.monotonic()} {dist.get_world_size()} {state.step} {digest}\n")
        if stops:
            return


def be_rank(log: Path, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    dist.init_process_group("hier")
    state = new_state()
    hiercoll.elastic(train)(state, log, state.grow)
    dist.destroy_process_group()


def serve_store(port: Connection) -> None:
    store = dist.TCPStore("127.0.0.1", 0, None, True)
    store.set("hiercoll-launcher", "")
    port.send(store.port)
    signal.pause()


def await_steps(log: Path, since: float, is_enough: Callable[[dict[int, int]], bool]) -> float:
    """Waits until the world sizes that the processes have logged since some time are enough, and returns how long."""
    while time.monotonic() < since + PATIENCE:
        lines = [line.split() for line in log.read_text().split("\n")[:-1] if float(line.split()[1]) > since]
        if is_enough({int(line[0]): int(line[2]) for line in lines}):
            return time.monotonic() - since
        time.sleep(0.005)
    sys.exit("the job has not recovered")


def run_job(log: Path, kills: int, replaces: bool) -> list[float]:
    """Returns the cost of each kill. Two that come together have the same."""
    ours, theirs = FORK.Pipe()
    (server := FORK.Process(target=serve_store, args=[theirs], daemon=True)).start()
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ours.recv(), "TORCHELASTIC_USE_AGENT_STORE": True}
    job |= {"WORLD_SIZE": RANKS, "HIER_SIZE": RANKS, "HIER_TOKEN": uuid.uuid4().hex, "HIER_LOG": "off"}
    job |= {"HIER_ADDR": f"@{uuid.uuid4().hex}", "HIER_JOIN": f"@{uuid.uuid4().hex}"}
    live, costs = {}, []

    def start(slot: int, rank: object) -> None:
        variables = job | {"RANK": slot, "HIER_RANK": rank, "HIER_NODE": f"node{slot // 2}"}
        live[slot] = FORK.Process(target=be_rank, args=(log, {k: str(v) for k, v in variables.items()}), daemon=True)
        live[slot].start()

    def is_whole(sizes: dict[int, int]) -> bool:
        return all(sizes.get(process.pid) == len(live) for process in live.values())

    since = time.monotonic()
    for slot in range(RANKS):
        start(slot, slot)
    while await_steps(log, since, is_whole) and len(costs) < kills and len(live) > 1:
        victims = random.sample(sorted(live), min(random.choice([1, 1, 2]), len(live) - 1, kills - len(costs)))
        for slot in victims:
            time.sleep(random.choice([0, random.uniform(0, 0.05), random.uniform(0, 0.2)]))  # some hit the recovery
            (victim := live.pop(slot)).kill()
            since = time.monotonic()
            victim.join()
        survivors = dict(live)
        for slot in victims * replaces:
            start(slot, "new")
        are_back = lambda sizes: all(process.pid in sizes for process in survivors.values())  # noqa: B023, E731
        costs += [await_steps(log, since, are_back)] * len(victims)
    log.with_name("stop").touch()
    for process in live.values():
        process.join(PATIENCE)
    server.kill()
    lines = [line.split() for line in log.read_text().splitlines()]
    last = {tuple(next(line[3:] for line in lines[::-1] if int(line[0]) == p.pid)) for p in live.values()}
    if any(process.exitcode != 0 for process in live.values()) or len(last) != 1:
        sys.exit(f"the ranks have ended with {[process.exitcode for process in live.values()]}, and with {last}")
    if len({line[3] for line in lines}) != len({tuple(line[3:]) for line in lines}):
        sys.exit("replicas differed at one step")
    return costs


def be_restarted_rank(log: Path) -> None:
    state, checkpoint = new_state(), log.with_name("checkpoint")
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=RANKS)
    if checkpoint.exists():
        state.model.load_state_dict(torch.load(checkpoint)[0])
        state.optimizer.load_state_dict(torch.load(checkpoint)[1])
    dist.barrier()

    def save_once() -> None:
        if dist.get_rank() == 0 and state.step == 1:
            torch.save([state.model.state_dict(), state.optimizer.state_dict()], checkpoint)

    train(state, log, save_once)


def restart_under_torchrun(log: Path, kills: int) -> list[float]:
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}", f"--max-restarts={kills}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, __file__, "--log", str(log)]
    env, since, costs = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, time.monotonic(), []
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL):
        for kill in range(kills + 1):
            costs.append(await_steps(log, since, lambda sizes: len(sizes) == RANKS))
            if kill < kills:
                os.kill(int(log.read_text().splitlines()[-1].split()[0]), signal.SIGKILL)
            since = time.monotonic()
        log.with_name("stop").touch()
    return costs[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--torchrun", action="store_true")
    parser.add_argument("--log", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.log:
        return be_restarted_rank(args.log)
    costs: list[float] = []
    while (left := args.kills - len(costs)) > 0:
        with tempfile.TemporaryDirectory() as folder:
            (log := Path(folder, "log")).touch()
            replaces = len(costs) < args.kills / 2
            costs += restart_under_torchrun(log, left) if args.torchrun else run_job(log, min(left, 10), replaces)
    print(f"{len(costs)} kills: the survivors had finished a step after {statistics.median(costs):.2f} s", end="")
    print(f" in the median, and {max(costs):.2f} s at most")
    return None


if __name__ == "__main__":
    main()
