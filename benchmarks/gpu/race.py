"""Races an in-place float32 Allreduce on GPUs: CUDA IPC, staging through the host, Gloo and NCCL.

The contenders take turns, and only the median of the rounds' ratios counts.
It exits with 1 if a target is missed or could not be measured.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

WARMUPS = 3
OVER_HOST = 10  # how many times as fast as staging through the host IPC must be
MODES = {"ipc": ["--alloc"], "ipc-staged": [], "host": ["--gpu-ipc", "off"]}


def time_hiercoll(args: argparse.Namespace, method: str) -> tuple[float, str, float]:
    """Returns the microseconds, the GPU's name and its copy rate in GB/s."""
    command = [
        args.hiercoll,
        "bench",
        "allreduce",
        "--device",
        "cuda",
        "--in-place",
        "--json",
        "-",
    ]
    command += [
        "--ranks",
        str(args.ranks),
        "--sizes",
        str(args.bytes),
        "-n",
        str(args.calls),
        "-w",
        str(WARMUPS),
    ]
    report = json.loads(subprocess.check_output(command + MODES[method]))
    result = report["rows"][0]["in_place"]
    if result["method"] != method:
        sys.exit(f"the call ran as {result['method']}, not {method}: the warning above says why")
    return result["time_us"], report["gpu"]["name"], report["gpu"]["copy_gbps"]


def time_peer(args: argparse.Namespace, backend: str) -> float | None:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            args.hiercoll,
            "run",
            "-n",
            str(args.ranks),
            sys.executable,
            __file__,
            *sys.argv[1:],
            "--store",
            f"{folder}/store",
            f"--backend={backend}",
        ]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if subprocess.run(command, env=env, check=False).returncode != 0 or not os.path.exists(f"{folder}/store.time"):
            return None
        with open(f"{folder}/store.time") as file:
            return float(file.read())


def be_peer_rank(args: argparse.Namespace) -> None:
    import torch  # the race itself needs none
    import torch.distributed as dist

    rank, on_gpu = int(os.environ["HIER_RANK"]), args.gloo_device == "cuda"
    if args.backend == "nccl" and not (dist.is_nccl_available() and torch.cuda.device_count() >= args.ranks):
        sys.exit(0)  # NCCL refuses ranks that share a GPU
    if on_gpu:
        torch.cuda.set_device(rank % max(1, torch.cuda.device_count()))
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    dist.init_process_group(args.backend, init_method=f"file://{args.store}", rank=rank, world_size=args.ranks)
    tensor, times = torch.empty(args.bytes // 4, device=args.gloo_device), []
    for _ in range(WARMUPS + args.calls):
        tensor.fill_(rank)
        finish()
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor)
        finish()
        times.append(time.perf_counter() - start)
    if not bool((tensor == sum(range(args.ranks))).all()):
        sys.exit(f"the sum on {args.backend} is wrong")
    mean = torch.tensor([statistics.median(times[WARMUPS:]) * 1e6 / args.ranks], device=tensor.device)
    dist.all_reduce(mean)
    if rank == 0:
        with open(f"{args.store}.time", "w") as file:
            file.write(str(mean.item()))
    dist.destroy_process_group()


def race(args: argparse.Namespace) -> bool:
    times: dict[str, list[float]] = {name: [] for name in [*MODES, "gloo", "nccl"]}
    rates, name = [], ""
    for _ in range(args.rounds):
        for method in MODES:
            microseconds, name, rate = time_hiercoll(args, method)
            times[method].append(microseconds)
            rates.append(rate)
        for peer in "gloo", "nccl":
            if peer in times and (theirs := time_peer(args, peer)) is not None:
                times[peer].append(theirs)
            else:
                times.pop(peer, None)

    print(f"{args.ranks} ranks, {args.bytes} bytes, on {name}")
    if "nccl" not in times:
        print("NCCL has not run: it needs a GPU for each rank, and a PyTorch that has it")
    ratios = {}
    for contender, own in times.items():
        ratios[contender] = statistics.median(theirs / ipc for theirs, ipc in zip(own, times["ipc"], strict=True))
        print(f"{contender:>10}: {statistics.median(own):12.0f} us, {ratios[contender]:6.2f} times the time of ipc")
    # Every rank's buffer is read once and written once, as one copy of it would be.
    moved, copy = (
        args.ranks * args.bytes / statistics.median(times["ipc"]) / 1e3,
        statistics.median(rates),
    )
    print(f"ipc moves {moved:.1f} GB/s in all: {moved / copy:.0%} of the {copy:.1f} GB/s that one card copies")

    targets = {f"{OVER_HOST} times as fast as the host": ratios["host"] >= OVER_HOST}
    targets["ahead of Gloo" if "gloo" in ratios else "Gloo could be run"] = ratios.get("gloo", 0) > 1
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return all(targets.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hiercoll", help="the path of the command")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--bytes", type=int, default=160_000_000)
    parser.add_argument("--calls", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gloo-device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--backend", help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.ranks - 1, args.bytes // 4, args.calls, args.rounds) < 1:
        parser.error("it takes at least 2 ranks, 4 bytes, 1 call and 1 round")
    if args.store:
        be_peer_rank(args)
    elif not race(args):
        sys.exit(1)


if __name__ == "__main__":
    main()
