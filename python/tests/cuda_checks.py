"""Checks the backend on CUDA tensors. test_cuda.py runs these on a stand-in, and this script on real GPUs:

    python cuda_checks.py [--ranks N] calls training graphs

It needs no pytest, and goes on past a check that fails.
"""

import argparse
import copy
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import hiercoll

SLEEP_CYCLES = 200_000_000  # about 0.1 s


class Hardware:
    """A rank's GPU. Ranks share one if there are too few."""

    def __init__(self, rank: int) -> None:
        self.device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(self.device)

    def copy_late(self, target: Tensor, source: Tensor) -> None:
        """Queues a copy on the current stream, which is not yet done when the next lines of Python have run."""
        source.record_stream(torch.cuda.current_stream())
        torch.cuda._sleep(SLEEP_CYCLES)
        target.copy_(source)


def expect(got: Tensor, wanted: Tensor, what: object, tolerance: float = 0) -> None:
    """Reads on the current stream."""
    got, wanted = (tensor.detach().to("cpu", copy=True) for tensor in (got, wanted))
    is_close = torch.allclose(got, wanted, tolerance, tolerance) if tolerance else torch.equal(got, wanted)
    assert is_close, f"{what}: got {got.flatten()[:48].tolist()}, and not {wanted.flatten()[:48].tolist()}"


def ranks() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()


def values(rank: int, count: int = 12, dtype: torch.dtype = torch.float32) -> Tensor:
    return ((torch.arange(count) * 7 + rank * 3) % 5 + (rank == 0)).to(dtype)


def total(count: int = 12) -> Tensor:
    return torch.stack([values(rank, count) for rank in range(dist.get_world_size())]).sum(0)


def warm_up(gpu: Hardware) -> None:
    """Set-up and a kernel's first use both wait for the GPU, which would hide a lack of order."""
    tensor = torch.full((12,), 1.0, device=gpu.device)
    gpu.copy_late(tensor, tensor + 1)
    dist.all_reduce(tensor[::2], async_op=True).wait()
    dist.barrier()


def stale_until_later(gpu: Hardware, count: int = 12) -> Tensor:
    """Returns a tensor that has this rank's values only for work that follows the current stream."""
    tensor = torch.full((count,), -1.0, device=gpu.device)
    gpu.copy_late(tensor, values(dist.get_rank(), count).to(gpu.device))
    return tensor


def reductions(gpu: Hardware) -> None:
    """The CPU's results are the reference, and the values are such that the order of a sum does not matter."""
    rank, size = ranks()
    exact, bitwise = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX], [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    halving = [ReduceOp.AVG, dist._make_nccl_premul_sum(0.5)]
    cases = [(dtype, exact + halving) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]
    for dtype in torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64:
        cases.append((dtype, [*exact, *bitwise, ReduceOp.PRODUCT, ReduceOp.AVG]))
    cases += [(torch.bool, [*exact, *bitwise, ReduceOp.PRODUCT]), (torch.complex64, [ReduceOp.SUM])]
    for dtype, ops in cases:
        own = values(rank, 4 * size, dtype) * (25 if dtype in (torch.int8, torch.uint8) else True)  # these overflow
        for op in ops:
            results = []
            for device in "cpu", gpu.device:
                everyones, roots, whole = (own.to(device, copy=True) for _ in range(3))
                dist.all_reduce(everyones, op)
                dist.reduce(roots, size - 1, op, async_op=True).wait()
                dist.reduce_scatter_tensor(block := torch.empty(4, dtype=dtype, device=device), whole, op)
                results.append(torch.cat([everyones, roots, block, whole]))
            expect(results[1], results[0], (dtype, op))
    for factor in 0.25, torch.tensor([0.25]).to(gpu.device):
        dist.all_reduce(tensor := values(rank).to(gpu.device), dist._make_nccl_premul_sum(factor))
        expect(tensor, total() / 4, "a scaled sum")


def lists_and_views(gpu: Hardware) -> None:
    rank, size = ranks()
    for count in 0, 5, 10_000:  # packed, and not
        own, blocks = values(rank, count).to(gpu.device), [torch.empty(count, device=gpu.device) for _ in range(size)]
        dist.all_gather(blocks, own, async_op=True).wait()
        expect(torch.cat(blocks), torch.cat([values(other, count) for other in range(size)]), "all_gather")
        dist.reduce_scatter(blocks[0], [own * (other + 1) for other in range(size)], async_op=True).wait()
        expect(blocks[0], total(count) * (rank + 1), "reduce_scatter")

    whole = torch.zeros(size, 3, dtype=torch.bool, device=gpu.device)
    whole[rank, rank % 3] = True
    dist.all_gather_into_tensor(whole.view(-1), whole[rank])
    expect(whole, torch.eye(3, dtype=torch.bool).repeat(size, 1)[:size], "all_gather in place")

    matrix, wanted = values(rank).view(3, 4).to(gpu.device), values(rank).view(3, 4)
    dist.broadcast(matrix[:, 1], size - 1, async_op=True).wait()
    dist.all_reduce(matrix[:, 2])
    wanted[:, 1], wanted[:, 2] = values(size - 1)[1::4], total()[2::4]
    expect(matrix, wanted, "columns")

    tensors = [values(rank, count).to(gpu.device) for count in (3, 8)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    expect(torch.cat(tensors), torch.cat([total(3), total(8)]), "coalesced calls")

    dist.all_gather_object(names := [None] * size, f"rank {rank}")
    assert names == [f"rank {other}" for other in range(size)]


def blocks_for_each_rank(gpu: Hardware) -> None:
    rank, size = ranks()
    own, blocks = values(rank).to(gpu.device), [torch.zeros(12, device=gpu.device) for _ in range(size)]
    dist.gather(own, blocks if rank == 1 else None, 1, async_op=True).wait()
    expect(torch.cat(blocks), torch.cat([values(other) * (rank == 1) for other in range(size)]), "gather")
    dist.scatter(own, blocks[::-1] if rank == 1 else None, 1)
    expect(own, values(size - 1 - rank), "scatter")

    def block(sender: int, receiver: int) -> Tensor:
        return values(sender, 2 * sender + receiver, torch.int16) + receiver

    given, wanted = [block(rank, other) for other in range(size)], [block(other, rank) for other in range(size)]
    got = torch.zeros_like(torch.cat(wanted), device=gpu.device)
    dist.all_to_all_single(got, torch.cat(given).to(gpu.device), list(map(len, wanted)), list(map(len, given)))
    expect(got, torch.cat(wanted), "all_to_all_single")
    parts = [torch.zeros_like(part, device=gpu.device) for part in wanted]
    dist.all_to_all(parts, [part.to(gpu.device) for part in given], async_op=True).wait()
    expect(torch.cat(parts), torch.cat(wanted), "all_to_all")


def messages(gpu: Hardware) -> None:
    rank, size = ranks()
    before, after = (rank - 1) % size, (rank + 1) % size
    own, matrix = values(rank).to(gpu.device), torch.zeros(12, 9, device=gpu.device)
    ops = [dist.P2POp(dist.isend, own + column, after, tag=column % 2) for column in range(9)]
    ops += [dist.P2POp(dist.irecv, matrix[:, column], before, tag=column % 2) for column in (1, 3, 5, 7, 0, 2, 4, 6, 8)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    expect(matrix, values(before)[:, None] + torch.arange(9), "messages in order")


def a_message_follows_its_sender_and_precedes_its_waiter(gpu: Hardware) -> None:
    warm_up(gpu)
    rank, size = ranks()
    for _ in range(2):  # the first sets up
        receiving = dist.irecv(tensor := torch.zeros(12, device=gpu.device), (rank - 1) % size)
        with torch.Stream(gpu.device):
            sending = dist.isend(stale_until_later(gpu), (rank + 1) % size)
        receiving.wait()
        expect(tensor, values((rank - 1) % size), "a message")
        sending.wait()


def a_blocking_call_is_on_the_current_stream(gpu: Hardware) -> None:
    warm_up(gpu)
    for stream in torch.accelerator.current_stream(), torch.Stream(gpu.device):
        with stream:
            dist.all_reduce(tensor := stale_until_later(gpu))
            expect(tensor, total(), "a blocking call")


def a_call_follows_its_caller_and_precedes_its_waiter(gpu: Hardware) -> None:
    warm_up(gpu)
    for method in "wait", "synchronize", "block_current_stream":
        with torch.Stream(gpu.device):
            work = dist.all_reduce(tensor := stale_until_later(gpu), async_op=True)
        with torch.Stream(gpu.device):
            getattr(work, method)()
            expect(tensor, total(), f"a call in the background, after {method}")
        assert work.is_completed() and work.is_success()


def calls_keep_their_order(gpu: Hardware) -> None:
    warm_up(gpu)
    dist.all_reduce(tensor := stale_until_later(gpu), async_op=True)
    dist.all_reduce(on_cpu := values(dist.get_rank()))
    with torch.Stream(gpu.device):
        dist.all_reduce(tensor[::2])
        expect(tensor[::2], total()[::2] * dist.get_world_size(), "the second call")
    expect(on_cpu, total(), "the call between them")


def a_freed_input_is_not_used_again_too_soon(gpu: Hardware) -> None:
    warm_up(gpu)
    rank, size = ranks()
    own, whole = values(rank, 999).to(gpu.device), torch.empty(size * 999, device=gpu.device)
    with torch.Stream(gpu.device):
        dist.all_reduce(stale_until_later(gpu), async_op=True)  # it holds up the next
    future = dist.all_gather_into_tensor(whole, own, async_op=True).get_future()
    del own
    torch.full((999,), -1.0, device=gpu.device)
    future.wait()
    expect(whole, torch.cat([values(other, 999) for other in range(size)]), "a freed input")


def a_future_follows_the_call(gpu: Hardware) -> None:
    warm_up(gpu)
    with torch.Stream(gpu.device):
        future = dist.all_reduce(stale_until_later(gpu), async_op=True).get_future()
    expect(future.then(lambda done: done.value()[0] * 2).wait(), total() * 2, "a callback's result")
    with torch.Stream(gpu.device):
        opts = dist.AllreduceOptions()
        opts.asyncOp = False
        work = dist.group.WORLD.allreduce([stale_until_later(gpu)], opts)
    expect(work.get_future().wait()[0], total(), "the future of a blocking call")


def only_a_timeout_or_a_barrier_holds_the_host(gpu: Hardware) -> None:
    warm_up(gpu)
    aside, is_first = dist.new_group(), dist.get_rank() == 0
    for hold in lambda work: work.wait(timedelta(seconds=30)), lambda _: dist.barrier():
        tensor = stale_until_later(gpu)
        if not is_first:  # so rank 0's calls return before the others have made theirs
            dist.all_reduce(torch.ones(1), group=aside)
        dist.all_reduce(tensor)
        (work := dist.all_reduce(tensor, async_op=True)).wait()
        if is_first:
            assert not work.is_completed()
            dist.all_reduce(torch.ones(1), group=aside)
        hold(work)
        assert work.is_completed()
        with torch.Stream(gpu.device):
            expect(tensor, total() * dist.get_world_size(), "a call that the host has waited for")


def a_call_is_queued_when_it_returns(gpu: Hardware) -> None:
    warm_up(gpu)
    work = dist.all_reduce(tensor := stale_until_later(gpu), async_op=True)
    torch.accelerator.synchronize()
    assert work.is_completed()
    expect(tensor, total(), "a call after synchronize")
    assert hiercoll.stats().calls > 0


def a_graph_replays_its_calls(gpu: Hardware) -> None:
    warm_up(gpu)
    rank, size = ranks()
    for count in 12, 5_000_000:
        own, whole = torch.zeros(count, device=gpu.device), torch.zeros(size * count, device=gpu.device)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(doubled := own * 2)
            dist.all_gather_into_tensor(whole, own, async_op=True).wait()
        for turn in 1, 2, 3:
            own.copy_(values(rank, count) * turn)
            graph.replay()
            dist.all_reduce(beside := own.clone())
            expect(doubled, total(count) * 2 * turn, "a replayed sum")
            expect(whole, torch.cat([values(other, count) for other in range(size)]) * turn, "a replayed gather")
            expect(beside, total(count) * turn, "a call after a replay")


def ranks_that_disagree_on_the_device_are_told(gpu: Hardware) -> None:
    for has_used_gpu in False, True:
        group, error = dist.new_group(), ""
        if has_used_gpu:
            dist.all_reduce(values(0).to(gpu.device), group=group)
        tensor = values(0).to(gpu.device if dist.get_rank() == 1 else "cpu")
        try:
            dist.all_reduce(tensor, group=group, async_op=True).wait(timedelta(seconds=30))
        except RuntimeError as failure:
            error = str(failure)
        assert "Allreduce(12 float32, Sum, on a GPU)" in error and "Allreduce(12 float32, Sum)" in error, error
        expect(tensor, values(0), "the tensor of a call that failed")


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 60), nn.Tanh(), nn.Linear(60, 60), nn.Tanh(), nn.Linear(60, 12))


def train(model: nn.Module, device: torch.device | str, only: int | None, rate: float = 0.5) -> None:
    """Trains on one rank's share of each batch, or on all of it."""
    optimizer, generator = torch.optim.SGD(model.parameters(), lr=rate), torch.Generator().manual_seed(1)
    for _ in range(3):
        batch = torch.randn(dist.get_world_size(), 4, 8, generator=generator).to(device)
        optimizer.zero_grad()
        model(batch if only is None else batch[only]).float().square().mean().backward()
        optimizer.step()


def ddp(gpu: Hardware) -> None:
    train(alone := network(), "cpu", None)
    for option in "broadcast_buffers", "find_unused_parameters", "gradient_as_bucket_view", "static_graph", "hook":
        with torch.Stream(gpu.device):
            module = copy.deepcopy(network().to(gpu.device))
            module.register_buffer("flags", torch.full((3,), dist.get_rank() == 0, device=gpu.device))
            if option == "find_unused_parameters":
                module[4].unused = nn.Parameter(torch.ones(3, device=gpu.device))
            options = {} if option == "hook" else {option: True}
            model = DistributedDataParallel(module, bucket_cap_mb=0.001, **options)
            if option == "hook":
                model.register_comm_hook(None, fp16_compress_hook)
            train(model, gpu.device, dist.get_rank())
            expect(module.flags, torch.ones(3, dtype=torch.bool), "rank 0's buffer")
            for got, wanted in zip(module.parameters(), alone.parameters(), strict=False):
                expect(got, wanted, option, 2e-4 if option == "hook" else 1e-5)


def fsdp2(gpu: Hardware) -> None:
    train(alone := network(), "cpu", None)
    size = dist.get_world_size()
    for variant in "plain", "factor", "bfloat16", "replicated":
        shape = (2, size // 2) if variant == "replicated" and size % 2 == 0 else (size,)
        mesh = init_device_mesh(gpu.device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        precision = MixedPrecisionPolicy(torch.bfloat16 if variant == "bfloat16" else None)
        model, factor = network(), 2 if variant == "factor" else 1
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh, mp_policy=precision)
            if variant == "factor":
                module.set_gradient_divide_factor(float(factor * size))  # which takes PREMUL_SUM
                module._set_unshard_async_op(True)
        train(model, gpu.device, dist.get_rank(), 0.5 * factor)
        for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
            shard = wanted.chunk(shape[-1])[dist.get_rank() % shape[-1]]
            expect(got.to_local(), shard, variant, 1e-3 if variant == "bfloat16" else 1e-5)


def the_dispatcher_and_the_profiler_pass_calls_on(gpu: Hardware) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        dist.all_reduce(tensor := stale_until_later(gpu), async_op=True).wait()
    expect(tensor, total(), "a profiled call")
    expect(functional.all_reduce(stale_until_later(gpu), "sum", dist.group.WORLD) + 0, total(), "a functional call")
    for backend in f"{gpu.device.type}:hier", f"cpu:gloo,{gpu.device.type}:hier":
        group = dist.new_group(backend=backend)
        dist.all_reduce(tensor := stale_until_later(gpu), group=group)
        expect(tensor, total(), backend)
        dist.broadcast_object_list(names := [dist.get_rank()], 1, group)
        dist.barrier(group, device_ids=[gpu.device.index])
        assert names == [1]


Check = Callable[[Hardware], None]
VALUES: list[Check] = [
    reductions,
    lists_and_views,
    blocks_for_each_rank,
    messages,
    ranks_that_disagree_on_the_device_are_told,
]
ORDER: list[Check] = [
    a_blocking_call_is_on_the_current_stream,
    a_call_follows_its_caller_and_precedes_its_waiter,
    a_message_follows_its_sender_and_precedes_its_waiter,
    calls_keep_their_order,
    a_freed_input_is_not_used_again_too_soon,
    a_future_follows_the_call,
    only_a_timeout_or_a_barrier_holds_the_host,
    a_call_is_queued_when_it_returns,
]
SETS = {
    "calls": [*VALUES, *ORDER, the_dispatcher_and_the_profiler_pass_calls_on],
    "training": [ddp, fsdp2],
    "graphs": [a_graph_replays_its_calls],  # only on hardware
}


def run(rank: int, size: int, folder: str, checks: list[Check], open_gpu: Callable[[int], Hardware] = Hardware) -> None:
    """Gives each check a process group of its own, so that one that fails on some rank ends on the others."""
    gpu, failures = open_gpu(rank), 0
    for check in checks:
        began, outcome = time.monotonic(), "passed"
        store = f"file://{folder}/{check.__name__}"
        dist.init_process_group("hier", store, timedelta(seconds=20), world_size=size, rank=rank)
        try:
            check(gpu)
            dist.barrier()
        except Exception:
            outcome, failures = f"FAILED on rank {rank}:\n{traceback.format_exc()}", failures + 1
        dist.destroy_process_group()
        if rank == 0 or outcome != "passed":
            print(f"{check.__name__} ({time.monotonic() - began:.1f} s): {outcome}", flush=True)
    if failures:
        sys.exit(f"rank {rank}: {failures} of {len(checks)} checks failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=list(SETS))
    parser.add_argument("--ranks", type=int, choices=[2, 3, 4], default=4)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} can use no GPU here: install one that is built for CUDA")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        checks = [check for name in dict.fromkeys(args.sets) for check in SETS[name]]
        torch.multiprocessing.spawn(run, (args.ranks, folder, checks), args.ranks)


if __name__ == "__main__":
    main()
