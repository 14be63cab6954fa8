"""CUDA tensors, on the stand-in for libcuda and a double of torch.cuda."""

import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import cuda_checks as checks
import pytest
import torch
import torch.distributed as dist
from conftest import Ranks, held_up, resources, stay_away
from cuda_checks import BACKEND, expect, total, values
from cuda_double import Double, Stream

import hiercoll
from hiercoll import _cuda

OpenGPU = Callable[[int], Double]


@pytest.fixture
def open_gpu(standin: Path) -> OpenGPU:
    return lambda rank: Double(standin, rank // 2)  # two ranks share each


@pytest.mark.parametrize(("name", "size", "nodes"), [("calls", 3, ""), ("training", 2, "")])
def test_the_checks_for_hardware_pass(ranks: Ranks, open_gpu: OpenGPU, name: str, size: int, nodes: str) -> None:
    def body(rank: int) -> None:
        checks.run(rank, size, str(ranks.folder), checks.SETS[name], open_gpu)

    ranks.run(size, body, backend=None, nodes=nodes)


def without_waits_in(function: str) -> Callable[[], None]:
    def omit() -> None:
        wait = Stream.wait_event
        Stream.wait_event = lambda *arguments: sys._getframe(1).f_code.co_name == function or wait(*arguments)

    return omit


def without_keep_for() -> None:
    _cuda.keep_for = lambda *_: None


def without_the_futures_device() -> None:
    _cuda.new_future = lambda _: torch.futures.Future()


def with_the_workers_stream_not_current() -> None:
    using = _cuda.using
    _cuda.using = lambda stream: using(_cuda.current_stream(0) if threading.current_thread().daemon else stream)


@pytest.mark.parametrize(
    ("omit", "check"),
    [
        (without_waits_in("start"), checks.a_call_follows_its_caller_and_precedes_its_waiter),
        (without_waits_in("start"), checks.calls_keep_their_order),
        (without_waits_in("join"), checks.a_call_follows_its_caller_and_precedes_its_waiter),
        (without_waits_in("start"), checks.a_message_follows_its_sender_and_precedes_its_waiter),
        (without_waits_in("join"), checks.a_message_follows_its_sender_and_precedes_its_waiter),
        (without_keep_for, checks.a_freed_input_is_not_used_again_too_soon),
        (with_the_workers_stream_not_current, checks.a_future_follows_the_call),
        (without_the_futures_device, checks.a_future_follows_the_call),
        (without_the_futures_device, checks.ddp),
    ],
)
def test_each_wait_is_needed(ranks: Ranks, open_gpu: OpenGPU, omit: Callable[[], None], check: checks.Check) -> None:
    def body(rank: int) -> None:
        gpu = open_gpu(rank)
        checks.warm_up(gpu)
        omit()
        try:
            check(gpu)
        except AssertionError as error:
            (ranks.folder / "wrong").write_text(str(error))
        except dist.DistBackendError:
            assert (ranks.folder / "wrong").exists()  # so the other rank has left

    ranks.run(2, body, backend=BACKEND)
    assert ", and not " in (ranks.folder / "wrong").read_text()


def test_a_job_on_the_cpu_touches_no_gpu_where_pytorch_has_cuda(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        assert dist.Backend.backend_capability["hier"] == ["cpu"]
        torch.version.cuda = "12.8"
        for module in _cuda, hiercoll:
            importlib.reload(module)
        for name in "current_stream", "new_stream", "using", "is_capturing", "keep_for", "new_future":
            delattr(_cuda, name)
        dist.init_process_group("hier", f"file://{ranks.folder}/store", world_size=2, rank=rank)
        assert dist.get_backend_config() == BACKEND and dist.Backend.default_device_backend_map["cuda"] == "nccl"
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        dist.all_gather_object(names := [None, None], rank)
        dist.barrier()
        dist.barrier(device_ids=[0])
        assert names == [0, 1] and hiercoll.empty(1).is_cpu

    ranks.run(2, body, backend=None)


def test_the_module_that_has_a_double_fits_this_pytorch() -> None:
    """With no GPU, this is as far as it runs: every name exists, and every argument has been accepted."""
    for call in _cuda.current_stream, _cuda.new_stream, _cuda.is_capturing, _cuda.new_future:
        with pytest.raises((AssertionError, RuntimeError), match=r"(?i)cuda"):
            call(0)
    with pytest.raises(NotImplementedError, match=r"aten::record_stream.*CPU"):
        _cuda.keep_for(torch.ones(2).untyped_storage(), torch.Stream("cpu"))


def test_what_is_not_served_says_so_and_leaves_the_group_usable(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        gpu, on_cpu, unused = open_gpu(rank), dist.new_group(backend="cpu:hier"), dist.new_group()
        dist.all_reduce(one := torch.ones(2, device=gpu.device))
        for call, message in [
            (lambda: dist.all_reduce(one, group=on_cpu), 'make it with "cpu:hier,cuda:hier"'),
            (lambda: dist.send(one, 1 - rank, on_cpu), 'make it with "cpu:hier,cuda:hier"'),
            (lambda: dist.send(one, 1 - rank, unused), "before the first send or receive of a CUDA tensor"),
            (lambda: dist.recv(one), "from any rank: give src"),
            (lambda: dist.all_gather_into_tensor(torch.ones(4), one), "on the CPU and cuda:0: move them"),
            (lambda: dist.all_reduce(one.to(torch.uint64)), "no SUM of torch.uint64 on a GPU"),
            (lambda: dist.all_reduce(one.int(), dist._make_nccl_premul_sum(0.5)), "no PREMUL_SUM of torch.int32"),
        ]:
            with pytest.raises((NotImplementedError, ValueError), match=message):
                call()
        own, gpu.device = gpu.device, torch.device("cpu", 3)
        with pytest.raises(ValueError, match="uses cuda:0 in this process group, and the tensor is on cuda:3"):
            dist.all_reduce(one)
        gpu.device, _cuda.is_capturing = own, lambda _: True
        with pytest.raises(NotImplementedError, match="outside the capture"):
            dist.all_reduce(one, async_op=True)
        _cuda.is_capturing = gpu.is_capturing
        dist.all_reduce(one)
        expect(one, torch.full((2,), 4.0), "the next call")

    ranks.run(2, body, backend=BACKEND)


@pytest.mark.parametrize(("size", "nodes"), [(1, ""), (3, "aab")])
def test_values_are_right_alone_and_between_nodes(ranks: Ranks, open_gpu: OpenGPU, size: int, nodes: str) -> None:
    def body(rank: int) -> None:
        gpu = open_gpu(rank)
        checks.lists_and_views(gpu)
        checks.messages(gpu)
        if size > 1:
            checks.blocks_for_each_rank(gpu)
        count = 9_000_001  # more than the staging buffer holds
        dist.all_reduce(tensor := torch.full((count,), rank + 1.0, device=gpu.device), async_op=True).wait()
        expect(tensor, torch.full((count,), size * (size + 1) / 2), "a long sum")

    ranks.run(size, body, backend=BACKEND, nodes=nodes)


def test_a_message_that_does_not_fit_breaks_the_group(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        checks.warm_up(gpu := open_gpu(rank))
        tensor = torch.ones(2 + rank, device=gpu.device)
        for call in (
            lambda: (dist.recv if rank else dist.send)(tensor, 1 - rank),
            lambda: dist.all_reduce(torch.ones(1)),
        ):
            with pytest.raises(dist.DistBackendError, match="rank 0 sent 2 float32"):
                call()

    ranks.run(2, body, backend=BACKEND)


def test_destroying_a_group_ends_its_calls_and_frees_all(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        one, seen = torch.ones(1, device=open_gpu(rank).device), []
        for _ in range(3):
            dist.all_reduce(one, group=(group := dist.new_group()), async_op=True)
            never = [dist.irecv(torch.empty_like(one), 1 - rank, group) for _ in range(2)]
            dist.barrier()
            dist.destroy_process_group(group)
            for work in never:
                with pytest.raises(dist.DistBackendError, match=r"closed|destroyed"):
                    work.wait()
            seen.append(resources())
        expect(one, torch.full((1,), 8.0), "the calls that were queued")
        dist.barrier()  # a rank that left now would close the other's sockets and pidfds of the default group
        assert seen[0] == seen[1] == seen[2]

    ranks.run(2, body, backend=BACKEND)


def test_a_call_in_the_background_does_not_wait_for_the_other_ranks(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        tensor = values(rank).to(open_gpu(rank).device)
        with held_up(ranks):
            work = dist.all_reduce(tensor, async_op=True)
            if rank == 0:
                assert not work.is_completed()
                with pytest.raises(dist.DistBackendError, match="timed out"):
                    work.wait(timedelta(milliseconds=10))
        work.wait()
        expect(tensor, total(), "the sum")

    ranks.run(2, body, backend=BACKEND)


def test_a_message_waits_only_for_the_first_collective(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        first, second, message = (values(rank).to(gpu.device) for gpu in [open_gpu(rank)] * 3)
        with held_up(ranks):
            dist.all_reduce(first, async_op=True)
            if rank == 0:
                work = dist.all_reduce(second, async_op=True)
        (dist.recv if rank else dist.send)(message, 1 - rank)
        if rank == 1:
            work = dist.all_reduce(second, async_op=True)
        work.wait()
        expect(torch.cat([second, message]), torch.cat([total(), values(0)]), "the second sum and the message")

    ranks.run(2, body, backend=BACKEND)


def test_a_messages_callback_may_wait_for_the_next_message(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        checks.warm_up(gpu := open_gpu(rank))
        tensors = [values(rank + 2 * index).to(gpu.device) for index in range(2)]
        with held_up(ranks):
            first, second = ((dist.irecv if rank else dist.isend)(tensor, 1 - rank) for tensor in tensors)
            both = first.get_future().then(lambda _: second.wait())
        assert both.wait() and second.wait()
        expect(torch.cat(tensors), torch.cat([values(0), values(2)]), "two messages")
        dist.barrier()

    ranks.run(2, body, backend=BACKEND)


def test_a_rank_with_no_usable_gpu_is_named_on_all(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        os.environ["STANDIN_CAPABILITY"] = "7" if rank == 0 else "6"
        for tensor in torch.ones(1, device=open_gpu(rank).device), torch.ones(1):
            with pytest.raises(dist.DistBackendError, match=r"rank 1: .*compute capability 6\.0"):
                dist.all_reduce(tensor)

    ranks.run(2, body, backend=BACKEND)


def test_a_stream_that_fails_on_the_worker_ends_the_call_on_all(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def fault(stream: Stream) -> None:
        raise RuntimeError("an illegal memory access")

    def body(rank: int) -> None:
        checks.warm_up(gpu := open_gpu(rank))
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            _cuda.using = fault
        with pytest.raises(RuntimeError, match="illegal memory access"):
            dist.all_reduce(torch.ones(1, device=gpu.device), async_op=True).wait()

    ranks.run(2, body, backend=BACKEND)


@pytest.mark.parametrize("ending", ["timed out", "Ctrl-C", "was aborted"])
def test_a_wait_for_an_absent_rank_can_end(ranks: Ranks, open_gpu: OpenGPU, ending: str) -> None:
    def press_until(has_ended: Callable[[], bool]) -> None:
        while not has_ended():  # on a busy machine two presses can come as one, or before the call has begun
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)

    def body(rank: int) -> None:
        checks.warm_up(gpu := open_gpu(rank))
        if rank == 1:
            return stay_away(ranks)
        if ending == "timed out":
            dist.group.WORLD.set_timeout(timedelta(milliseconds=200))
        work = dist.all_reduce(torch.ones(1, device=gpu.device), async_op=True)
        if ending == "Ctrl-C":
            signal.signal(signal.SIGINT, lambda *_: None)
            threading.Thread(target=press_until, args=[work.is_completed], daemon=True).start()
        elif ending == "was aborted":
            threading.Timer(0.2, hiercoll._calls.calls_of(None, "").runner.communicator.abort, [ending]).start()
        with pytest.raises(RuntimeError, match=ending):
            work.wait()
        (ranks.folder / "over").touch()

    ranks.run(2, body, backend=BACKEND)


def test_the_survivors_of_a_death_are_told_and_can_shrink(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        checks.warm_up(gpu := open_gpu(rank))
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 2: peer failed"):
            dist.all_reduce(torch.ones(1, device=gpu.device))
        if torch.__version__ >= "2.14":
            group = dist.shrink_group([2])
            assert {device.type for device in group._device_types} == {"cpu", "cuda"}
            backend = hiercoll._calls.calls_of(group, "")  # the double cannot pass the dispatcher
            backend.allreduce([tensor := checks.stale_until_later(gpu)]).wait()
            expect(tensor, total(), "the sum of the survivors")

    ranks.run(3, body, killed=2, backend=BACKEND)


def test_a_barrier_names_a_rank_that_died_with_work_queued(ranks: Ranks, open_gpu: OpenGPU) -> None:
    def body(rank: int) -> None:
        checks.warm_up(gpu := open_gpu(rank))
        dist.all_reduce(checks.stale_until_later(gpu))
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 1: peer failed"):
            dist.all_reduce(torch.ones(1))
        with pytest.raises(dist.DistBackendError, match="rank 1: peer failed"):
            dist.barrier()

    ranks.run(2, body, killed=1, backend=BACKEND)
