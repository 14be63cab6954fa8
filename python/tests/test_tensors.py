"""Tensors of unusual kinds, groups, and the order of calls."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from conftest import Ranks, resources
from torch.distributed.device_mesh import init_device_mesh

HAS_GATHER_SINGLE = hasattr(dist.ProcessGroup, "gather_single")


def test_broadcasting_a_column_changes_it_alone(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        tensor = torch.full((3, 4), rank)
        dist.broadcast(tensor[:, 1], 0)
        assert tensor.tolist() == [[rank, 0, rank, rank]] * 3

    ranks.run(2, body)


def test_unusual_tensors(ranks: Ranks) -> None:
    def summed(tensor: torch.Tensor) -> list[object]:
        dist.all_reduce(tensor, async_op=True).wait()
        return tensor.tolist()

    def body(rank: int) -> None:
        assert summed(torch.tensor(1.5)) == 3
        assert summed(torch.empty(0, 2)) == []
        assert summed(torch.ones(2, 2, requires_grad=True).t()) == [[2, 2], [2, 2]]
        assert summed(torch.tensor([16384], dtype=torch.int16)) == [-32768]
        with torch.inference_mode():
            assert summed(torch.ones(4)[::2]) == [2, 2]
        transposed = torch.tensor([[1, 3], [2, 4]]).t() if rank else torch.tensor([[1, 2], [3, 4]])
        assert summed(transposed) == [[2, 4], [6, 8]]
        conjugate = torch.tensor([1j]).conj() if rank else torch.tensor([3j])
        dist.reduce(conjugate, 1)
        assert rank == 0 or conjugate.item() == 2j
        small_floats = torch.full((3,), rank + 1.0).to(torch.float8_e4m3fn)
        dist.broadcast(small_floats, 1)
        assert small_floats.float().tolist() == [2, 2, 2]

    ranks.run(2, body)


def test_lists_may_be_uneven_or_hold_the_output(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        outputs = [torch.zeros(1), torch.zeros(2)]
        dist.all_gather(outputs, torch.full((rank + 1,), rank + 1.0))
        assert [tensor.tolist() for tensor in outputs] == [[1], [2, 2]]
        for length in 1, 100_000:
            inputs = [torch.full((length,), 1.0), torch.full((length,), 10.0)]
            dist.reduce_scatter(inputs[1], inputs)
            assert inputs[1].unique().tolist() == [[2], [20]][rank]
            repeated = torch.ones(length)
            dist.reduce_scatter(repeated, [repeated, repeated])
            assert repeated.unique().tolist() == [2]

    ranks.run(2, body)


@pytest.mark.parametrize("length", [2, 100_000])
def test_a_block_may_lie_anywhere_in_its_whole(ranks: Ranks, length: int) -> None:
    def body(rank: int) -> None:
        options = dist.GatherOptions()
        options.rootRank = 1
        for at in 0, 1, length:
            first = torch.arange(2 * length)
            gathered = torch.cat([first[at : at + length], first[at : at + length] + 1])
            summed = (2 * first + 1).view(2, length)[rank]
            wholes = [first + rank for _ in range(4)]
            blocks = [whole[at : at + length] for whole in wholes]
            dist.all_gather_into_tensor(wholes[0], blocks[0])
            if HAS_GATHER_SINGLE:
                dist.group.WORLD.gather_single(wholes[1], blocks[1], options).wait()
            dist.reduce_scatter_tensor(blocks[2], wholes[2], async_op=True)
            dist.reduce_scatter(blocks[3], list(wholes[3].view(2, length)))
            assert wholes[0].equal(gathered)
            assert wholes[1].equal(gathered if rank and HAS_GATHER_SINGLE else first + rank)
            assert blocks[2].equal(summed)
            assert blocks[3].equal(summed)

    ranks.run(2, body)


@pytest.mark.skipif(not HAS_GATHER_SINGLE, reason="this PyTorch has no such call")
def test_gathering_into_one_tensor(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        whole, options = torch.zeros(2), dist.GatherOptions()
        options.rootRank = 1
        dist.group.WORLD.gather_single(whole, torch.tensor([rank + 1.0]), options).wait()
        assert whole.tolist() == [[0, 0], [1, 2]][rank]

    ranks.run(2, body)


def test_contiguous_tensors_are_not_copied(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        whole, other = torch.ones(2, 2, 100_000)
        own, halves = whole[rank], list(whole)
        with torch.profiler.profile(profile_memory=True) as profile:
            dist.all_reduce(whole)
            dist.reduce(whole, 0)
            dist.broadcast(whole, 0)
            dist.all_gather_into_tensor(whole, own)
            dist.reduce_scatter_tensor(own, whole)
            dist.reduce_scatter(halves[rank], halves)
            dist.all_gather(halves, own)
            dist.all_to_all_single(other, whole)
            (dist.recv if rank else dist.send)(whole, 1 - rank)
            torch.empty(7, dtype=torch.uint8)
        assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) == 7

    ranks.run(2, body)


def test_what_is_lacking_says_so_and_leaves_the_group_usable(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        one = torch.ones(2)
        for call, message in [
            (lambda: dist.all_reduce(one.to_sparse(), dist.ReduceOp.MAX), "no MAX of a sparse"),
            (lambda: dist.all_gather([one, one], one.to_sparse()), "dense tensors|SparseCPU"),
            (lambda: dist.all_reduce(one.bool(), dist.ReduceOp.AVG), "no AVG of torch.bool"),
            (lambda: dist.all_reduce(one, dist.ReduceOp.BOR), "no BOR of torch.float32"),
            (lambda: dist.all_reduce(one.to(torch.float8_e5m2)), "no SUM of torch.float8_e5m2"),
            (lambda: dist.all_to_all_single(one, one, [7, 7], [7, 7]), "cannot divide 2 rows among 2 ranks as"),
            (lambda: dist.all_to_all_single(one[:1], one[:1]), "cannot divide 1 rows among 2 ranks equally"),
            (lambda: dist.all_to_all([one], [one]), "two lists of 2 tensors"),
            (lambda: dist.all_to_all([one, one], [one, one.to_sparse()]), "dense tensors|SparseCPU"),
            (lambda: dist.send(one.to_sparse(), 1 - rank), "dense tensors|SparseCPU"),
            (lambda: dist.send(one, 1 - rank, tag=-1), "not a tag"),
            (lambda: dist.irecv(one, group_src=2), "not a rank"),
            (lambda: dist.all_gather([one], one), "list of 2 tensors"),
            (lambda: dist.all_gather_into_tensor(one, one), "tensor of 4 torch.float32 elements"),
            (lambda: dist.reduce_scatter_tensor(one, torch.ones(4).int()), "got one of 4 torch.int32"),
        ]:
            with pytest.raises((NotImplementedError, ValueError), match=message):
                call()
        dist.barrier()

    ranks.run(2, body)


def test_calls_run_in_order_and_keep_their_tensors(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        tensor = torch.ones(100_000)
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(9)]
        for _ in range(20):
            dist.all_reduce(torch.ones(1 << 20), async_op=True)  # nothing else holds it
        dist.all_reduce(tensor)
        assert tensor.unique().tolist() == [1024]
        assert all(work.is_completed() and work.is_success() for work in works)
        assert works[0].get_future().value()[0] is tensor

        reference = weakref.ref(tensor)
        del tensor, works
        gc.collect()
        assert reference() is None

    ranks.run(2, body)


def test_a_callback_may_make_a_call_and_wait_for_it(ranks: Ranks) -> None:
    def again(future: torch.futures.Future) -> torch.Tensor:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def body(rank: int) -> None:
        for _ in range(50):
            assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait() == 4

    ranks.run(2, body)


def test_threads_may_share_a_group(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        tensors = torch.ones(4, 100)

        def sum_each(row: int) -> None:
            for tensor in tensors[row]:
                if work := dist.all_reduce(tensor, async_op=row % 2 == 0):
                    work.wait()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(sum_each, range(4)))
        assert tensors.unique().tolist() == [2]

    ranks.run(2, body)


def test_groups(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        dist.barrier()
        before = resources()
        for members in [[0, 2], [1], [0, 1, 2]] * 3:
            group = dist.new_group(members)
            if rank in members:
                tensor = torch.tensor([rank + 1])
                dist.all_reduce(tensor, group=group)
                dist.broadcast(tensor, members[-1], group=group)
                assert tensor == sum(members) + len(members)
                assert (dist.get_backend(group), dist.get_world_size(group)) == ("hier", len(members))
                dist.destroy_process_group(group)
                with pytest.raises(dist.DistBackendError, match="has been destroyed"):
                    group.allreduce([tensor])
        assert resources() == before
        dist.barrier()

    ranks.run(3, body)


def test_functional_collectives_on_a_device_mesh(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        mesh, own = init_device_mesh("cpu", (2,)), torch.tensor([1.0, 2.0]) + rank
        assert functional.all_reduce(own, "sum", mesh).tolist() == [3, 5]
        assert functional.all_gather_tensor(own, 0, mesh).tolist() == [1, 2, 2, 3]
        assert functional.reduce_scatter_tensor(own, "sum", 0, mesh).tolist() == [[3], [5]][rank]
        assert functional.all_to_all_single(own, None, None, mesh).tolist() == [1 + rank, 2 + rank]

    ranks.run(2, body)
