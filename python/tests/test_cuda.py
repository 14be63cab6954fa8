"""CUDA's path, on a fake device over the stand-in for libcuda."""

import os
import signal
import subprocess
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
from cuda_checks import expect, total, values
from standin_device import FakeGPU

import hiercoll
from hiercoll._build import compiler_command

OpenGPU = Callable[[int], FakeGPU]


@pytest.fixture(scope="session")
def open_gpu(standin: Path, tmp_path_factory: pytest.TempPathFactory) -> OpenGPU:
    library = tmp_path_factory.mktemp("device") / "device.so"
    command = compiler_command(Path(__file__).with_name("standin_device.cc"), library)
    command.remove(next(word for word in command if word.endswith("libhiercoll.so")))
    warnings = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run([*command, "-O0", *warnings, standin / "libcuda.so.1", f"-Wl,-rpath,{standin}"], check=True)
    return lambda rank: FakeGPU(library, rank // 2)  # two ranks share each


@pytest.fixture
def run(ranks: Ranks, open_gpu: OpenGPU) -> Callable[..., None]:
    """Runs ranks that have opened their device before their group."""

    def start(size: int, body: Callable[[int, FakeGPU], None], **options: object) -> None:
        def with_gpu(rank: int) -> None:
            gpu = open_gpu(rank)
            dist.init_process_group("hier", f"file://{ranks.folder}/store", timedelta(minutes=1), size, rank)
            body(rank, gpu)

        ranks.run(size, with_gpu, backend=None, **options)

    return start


@pytest.mark.parametrize(("name", "size", "nodes"), [("calls", 3, ""), ("training", 2, "")])
def test_the_checks_for_hardware_pass(ranks: Ranks, open_gpu: OpenGPU, name: str, size: int, nodes: str) -> None:
    def body(rank: int) -> None:
        checks.run(rank, size, str(ranks.folder), checks.SETS[name], open_gpu)

    ranks.run(size, body, backend=None, nodes=nodes)


@pytest.mark.parametrize(
    ("whose", "check"),
    [
        ("hier", checks.a_call_follows_its_caller_and_precedes_its_waiter),
        ("program", checks.a_call_follows_its_caller_and_precedes_its_waiter),
        ("hier", checks.a_message_follows_its_sender_and_precedes_its_waiter),
        ("program", checks.a_future_follows_the_call),
    ],
)
def test_each_wait_is_needed(ranks: Ranks, run: Callable, whose: str, check: checks.Check) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        checks.warm_up(gpu)
        checks.warm_up = lambda _: None
        torch.ops.standin.ignore_waits(whose)
        if (whose, rank) == ("program", 1):  # so rank 0's call cannot end before it reads
            stay_away(ranks)
        try:
            check(gpu)
        except AssertionError as error:
            (ranks.folder / "wrong").write_text(str(error))
        except dist.DistBackendError:
            assert (ranks.folder / "wrong").exists()  # so the other rank has left
        (ranks.folder / "over").touch()
        os._exit(0)

    run(2, body)
    assert ", and not " in (ranks.folder / "wrong").read_text()


def test_a_job_on_the_cpu_touches_no_gpu_where_pytorch_has_cuda(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        dist.all_gather_object(names := [None, None], rank)
        dist.barrier()
        assert names == [0, 1] and hiercoll.empty(1).is_cpu and "libcuda" not in Path("/proc/self/maps").read_text()

    ranks.run(2, body, backend="cpu:hier,cuda:hier")


def test_what_is_not_served_says_so_and_leaves_the_group_usable(run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        dist.all_reduce(one := torch.ones(2, device=gpu.device))
        for call, message in [
            (lambda: dist.recv(one), "from any rank: give src"),
            (lambda: dist.all_gather_into_tensor(torch.ones(4), one), "on cpu and standin:0: move them"),
            (lambda: dist.all_reduce(one.to(torch.uint64)), "no SUM of torch.uint64 on a GPU"),
            (lambda: dist.all_reduce(one.int(), dist._make_nccl_premul_sum(0.5)), "no PREMUL_SUM of torch.int32"),
            (lambda: dist.all_reduce(one.to("standin:3")), "uses standin:0 in this .* the tensor is on standin:3"),
        ]:
            with pytest.raises((NotImplementedError, ValueError), match=message):
                call()
        dist.all_reduce(one)
        expect(one, torch.full((2,), 4.0), "the next call")

    run(2, body)


@pytest.mark.parametrize(("size", "nodes"), [(1, ""), (3, "aab")])
def test_values_are_right_alone_and_between_nodes(ranks: Ranks, run: Callable, size: int, nodes: str) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        checks.lists_and_views(gpu)
        checks.messages(gpu)
        if size > 1:
            checks.blocks_for_each_rank(gpu)
        count = 9_000_001  # more than the staging buffer holds
        dist.all_reduce(tensor := torch.full((count,), rank + 1.0, device=gpu.device), async_op=True).wait()
        expect(tensor, torch.full((count,), size * (size + 1) / 2), "a long sum")

    run(size, body, nodes=nodes)


def test_a_message_that_does_not_fit_breaks_the_group(ranks: Ranks, run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        checks.warm_up(gpu)
        tensor = torch.ones(2 + rank, device=gpu.device)
        for call in (
            lambda: (dist.recv if rank else dist.send)(tensor, 1 - rank),
            lambda: dist.all_reduce(torch.ones(1)),
        ):
            with pytest.raises(dist.DistBackendError, match="rank 0 sent 2 float32"):
                call()

    run(2, body)


def test_destroying_a_group_ends_its_calls_and_frees_all(ranks: Ranks, run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        one, seen = torch.ones(1, device=gpu.device), []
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

    run(2, body)


def test_a_call_in_the_background_does_not_wait_for_the_other_ranks(ranks: Ranks, run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        checks.warm_up(gpu)  # the first call meets the other ranks
        tensor = values(rank).to(gpu.device)
        with held_up(ranks):
            work = dist.all_reduce(tensor, async_op=True)
            if rank == 0:
                assert not work.is_completed()
                with pytest.raises(dist.DistBackendError, match="timed out"):
                    work.wait(timedelta(milliseconds=10))
        work.wait()
        expect(tensor, total(), "the sum")

    run(2, body)


def test_a_messages_callback_may_wait_for_the_next_message(ranks: Ranks, run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        checks.warm_up(gpu)
        tensors = [values(rank + 2 * index).to(gpu.device) for index in range(2)]
        with held_up(ranks):
            first, second = ((dist.irecv if rank else dist.isend)(tensor, 1 - rank) for tensor in tensors)
            both = first.get_future().then(lambda _: second.wait())
        assert both.wait() and second.wait()
        expect(torch.cat(tensors), torch.cat([values(0), values(2)]), "two messages")
        dist.barrier()

    run(2, body)


def test_a_rank_with_no_usable_gpu_is_named_on_all(run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        os.environ["STANDIN_CAPABILITY"] = "7" if rank == 0 else "6"
        for tensor in torch.ones(1, device=gpu.device), torch.ones(1):
            with pytest.raises(dist.DistBackendError, match=r"rank 1: .*compute capability 6\.0"):
                dist.all_reduce(tensor)

    run(2, body)


@pytest.mark.parametrize("ending", ["timed out", "Ctrl-C", "was aborted"])
def test_a_wait_for_an_absent_rank_can_end(ranks: Ranks, run: Callable, ending: str) -> None:
    def press_until(has_ended: Callable[[], bool]) -> None:
        while not has_ended():  # on a busy machine two presses can come as one, or before the call has begun
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)

    def body(rank: int, gpu: FakeGPU) -> None:
        checks.warm_up(gpu)
        if rank == 1:
            return stay_away(ranks)
        if ending == "timed out":
            dist.group.WORLD.set_timeout(timedelta(milliseconds=200))
        work = dist.all_reduce(torch.ones(1, device=gpu.device), async_op=True)
        if ending == "Ctrl-C":
            signal.signal(signal.SIGINT, lambda *_: None)
            threading.Thread(target=press_until, args=[(ranks.folder / "over").exists], daemon=True).start()
        elif ending == "was aborted":
            threading.Timer(0.2, dist.group.WORLD.abort).start()
        with pytest.raises(RuntimeError, match=ending.replace("was aborted", "aborted|destroyed")):
            torch.accelerator.synchronize()
            work.wait()
        (ranks.folder / "over").touch()

    run(2, body)


def test_the_survivors_of_a_death_get_nan_are_told_and_can_shrink(ranks: Ranks, run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        checks.warm_up(gpu)
        if rank == 2:
            stay_away(ranks)
            os.kill(os.getpid(), signal.SIGKILL)
        aside = dist.new_group([0, 1], use_local_synchronization=True)
        dist.all_reduce(tensor := torch.ones(3, device=gpu.device))
        dist.barrier(aside)
        (ranks.folder / "over").touch()
        assert tensor.isnan().all()
        with pytest.raises(dist.DistBackendError, match="rank 2: peer failed"):
            dist.barrier()
        dist.shrink_group(hiercoll.lost_ranks())
        dist.all_reduce(tensor := checks.stale_until_later(gpu))
        expect(tensor, total(), "the sum of the survivors")

    run(3, body, killed=2)


def test_elastic_training_goes_back_to_before_the_nan(run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        model = checks.network().to(gpu.device)
        state = hiercoll.State(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), step=0)

        @hiercoll.elastic
        def train(state: hiercoll.State) -> None:
            while state.step < 4:
                state.optimizer.zero_grad()
                model(torch.full((8,), rank + 1.0, device=gpu.device)).sum().backward()
                if (rank, state.step) == (0, 2):
                    time.sleep(0.2)  # the others queue their calls
                    os.kill(os.getpid(), signal.SIGKILL)
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
                state.optimizer.step()
                state.step += 1
                state.grow()

        train(state)
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        dist.all_gather(both := [weights.clone(), weights.clone()], weights)
        assert weights.isfinite().all() and torch.equal(*both)

    run(3, body, killed=0)


def test_an_exit_does_not_wait_for_a_call_that_no_peer_makes(ranks: Ranks, run: Callable) -> None:
    def body(rank: int, gpu: FakeGPU) -> None:
        checks.warm_up(gpu)
        if rank == 1:
            return stay_away(ranks)
        dist.all_reduce(tensor := torch.ones(1, device=gpu.device))
        torch.ops.hiercoll.before_exit()  # a forked rank runs no handlers at its exit
        assert tensor.isnan().all()
        with pytest.raises(dist.DistBackendError, match="the process is exiting"):
            dist.barrier()
        (ranks.folder / "over").touch()

    run(2, body)
