"""The corners of torch.distributed that a script written for Gloo may use."""

import _thread
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from conftest import Ranks, stay_away
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import hiercoll

MIXED = "cpu:hier,cuda:gloo"  # this PyTorch has no NCCL


def test_the_profiler_sees_calls(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        with torch.profiler.profile() as profile:
            dist.all_reduce(torch.ones(1))
            dist.broadcast(torch.ones(1), 0, async_op=True).wait()
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        names = {event.name for event in profile.events()}
        assert {"hier:all_reduce", "hier:broadcast", "hier:recv" if rank else "hier:send"} <= names
        assert "c10d::allreduce_" in names

    ranks.run(2, body)


def test_a_mixed_string_keeps_both_halves(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        assert [dist.group.WORLD._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")] == [
            "hier",
            "gloo",
        ]
        work = dist.all_reduce(tensor := hiercoll.empty(2).fill_(1), async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
        assert tensor.tolist() == [2, 2] and work.result()[0] is tensor
        gloos = dist.all_reduce(tensor, group=dist.new_group(backend="gloo"), async_op=True)
        assert gloos.wait() and gloos.is_completed() and gloos.result()[0].tolist() == [4, 4]

    ranks.run(2, body, backend=MIXED)


def test_functional_collectives_are_compiled_and_counted(ranks: Ranks) -> None:
    def mean_of_all(tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := tensor + 0)
        return functional.all_gather_tensor(total / 2, 0, dist.group.WORLD) + 0

    def body(rank: int) -> None:
        run = torch.compile(mean_of_all, backend="aot_eager", fullgraph=True)
        assert run(torch.tensor([1.0 + rank])).tolist() == [1.5, 1.5]
        with CommDebugMode() as mode:
            mean_of_all(torch.ones(1))
        assert mode.get_total_counts() == 2

    ranks.run(2, body)


@pytest.mark.parametrize("nodes", ["aaa", "aba"])
def test_sparse_all_reduce(ranks: Ranks, nodes: str) -> None:
    def entries(rank: int, shape: tuple[int, ...], sparse_dims: int, dtype: torch.dtype) -> torch.Tensor:
        """Rank 0 has none, and the others have some twice."""
        generator = torch.Generator().manual_seed(rank)
        indices = torch.randint(5, (sparse_dims, 4 * rank), generator=generator)
        values = torch.randint(9, (4 * rank, *shape[sparse_dims:]), generator=generator).to(dtype)
        return torch.sparse_coo_tensor(indices, values, shape)

    def body(rank: int) -> None:
        for kind in ((5,), 1, torch.int64), ((5, 6), 2, torch.bfloat16), ((5, 9000), 1, torch.float32):
            want = sum(entries(other, *kind).to_dense() for other in range(3))
            dist.all_reduce(tensor := entries(rank, *kind))
            assert tensor.is_sparse and torch.equal(tensor.to_dense(), want)
        work = dist.all_reduce(entries(rank, *kind), ReduceOp.AVG, async_op=True)
        torch.testing.assert_close(work.get_future().wait()[0].to_dense(), want / 3)
        with pytest.raises(dist.DistBackendError, match="rank 1 differs"):
            dist.all_reduce(torch.ones(2 + (rank == 1)).to_sparse())
        dist.barrier()

    ranks.run(3, body, nodes=nodes)


def test_a_complex_sparse_tensor_is_refused(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        own = torch.eye(2) * (1 + 2j)
        for inference in False, True:  # PyTorch 2.10 refuses by itself, in view_as_real
            with torch.inference_mode(inference):
                for tensor in own.to_sparse(), own.to_sparse().t():
                    with pytest.raises(NotImplementedError, match=r"complex sparse|view_as_real"):
                        dist.all_reduce(tensor)
        dist.all_reduce(pairs := torch.view_as_real(own).to_sparse(2))
        assert torch.equal(torch.view_as_complex(pairs.to_dense()), 2 * own)

    ranks.run(2, body)


def test_a_sparse_embedding_trains_as_on_gloo(ranks: Ranks) -> None:
    def trained(group: dist.ProcessGroup | None) -> torch.Tensor:
        torch.manual_seed(dist.get_rank())
        model = DistributedDataParallel(nn.Embedding(100, 4, sparse=True), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randint(100, (20,))).square().sum().backward()
            optimizer.step()
        return model.module.weight

    def body(rank: int) -> None:
        torch.testing.assert_close(trained(None), trained(dist.new_group(backend="gloo")))
        dist.barrier()

    ranks.run(2, body)


def test_the_average_of_integers_is_rounded_towards_zero_and_does_not_overflow(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        for dtype in torch.int8, torch.int64:
            own = torch.tensor([[127, -3], [1, 5]] if rank else [[126, 0], [0, 5]], dtype=dtype)
            want = [[126, -1], [0, 5]]
            dist.all_reduce(tensor := own.clone().t(), ReduceOp.AVG)
            assert tensor.t().tolist() == want
            dist.reduce(tensor := own.clone(), 1, ReduceOp.AVG)
            assert tensor.tolist() == (want if rank else own.tolist())
            dist.reduce_scatter_tensor(row := torch.zeros(1, 2, dtype=dtype), own, ReduceOp.AVG)
            assert row.tolist() == [want[rank]]
            dist.reduce_scatter(long := torch.zeros(40_000, dtype=dtype), list(own.repeat(1, 20_000)), ReduceOp.AVG)
            assert long.tolist() == want[rank] * 20_000
        dist.all_reduce(extremes := torch.tensor([2**63 - 1 - rank, -(2**63) + rank]), ReduceOp.AVG)
        assert extremes.tolist() == [2**63 - 2, -(2**63) + 1]

    ranks.run(2, body)


def test_expanded_tensors_and_coalesced_gathers(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        dist.all_reduce(tensor := torch.tensor([[1.0 + rank, torch.nan]]).expand(3, 2))
        assert tensor[:, 0].tolist() == [3] * 3
        dist.broadcast(tensor := torch.tensor(rank).expand(4), 1)
        assert tensor.tolist() == [1] * 4
        with pytest.raises(ValueError, match="call clone"):
            dist.all_gather_into_tensor(torch.zeros(1).expand(2), torch.tensor([1.0 * rank]))
        outputs = [[torch.zeros(2), torch.zeros(20_000)] for _ in range(2)]
        dist.all_gather_coalesced(outputs, [torch.full((2,), rank + 0.5), torch.full((20_000,), 1.0 * rank)])
        assert [[tensor.unique().item() for tensor in tensors] for tensors in outputs] == [[0.5, 0], [1.5, 1]]

    ranks.run(2, body)


def test_the_short_overloads(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        group, pair = dist.group.WORLD, [torch.zeros(1), torch.zeros(1)]

        def after(name: str, *arguments: object, **keywords: object) -> list[float]:
            tensor = torch.tensor([1.0 + rank])
            getattr(group, name)(*[tensor if a is ... else a for a in arguments], **keywords).wait()
            return tensor.tolist()

        assert after("allreduce", ...) == [3]
        assert after("allreduce", ..., ReduceOp.MAX) == after("broadcast", ..., 1) == [2]
        assert after("allreduce", ..., op=ReduceOp.MIN, timeout=timedelta(minutes=1)) == [1]
        assert after("reduce", ..., root=0) == [[3], [2]][rank]
        after("allgather", pair, ...)
        assert pair == [1, 2] and after("reduce_scatter", ..., pair) == [2 + 2 * rank]
        assert after("scatter", ..., [] if rank else pair[::-1], 0) == [2 - rank]
        after("gather", pair[::-1] if rank else [], ..., 1)
        assert pair == [[1, 2], [2, 1]][rank]
        group.allreduce([pair[0]], ReduceOp.SUM).wait()
        group.alltoall_base(both := torch.zeros(2), torch.full((2,), 1.0 * rank), [], []).wait()
        group.allreduce(tensors=[pair[1]]).wait()
        group.reduce([pair[1]]).wait()
        (group.recv([pair[1]], tag=0, srcRank=0) if rank else group.send([pair[1]], dstRank=1, tag=0)).wait()
        assert pair[1] == 6 and group.barrier(timeout=timedelta.max).wait()
        assert pair[0] == 3 and both.tolist() == [0, 1] and group.barrier().wait()

    ranks.run(2, body)


@pytest.mark.parametrize("nodes", ["aaa", "aba"])
def test_a_receive_from_any_rank_into_a_longer_tensor(ranks: Ranks, nodes: str) -> None:
    def body(rank: int) -> None:
        group = dist.new_group([1, 2])
        if rank == 1:
            got = {}
            for _ in range(2):
                tensor = torch.full((3, 2), -1)[:, 0]
                got[dist.recv(tensor, tag=4)] = tensor
            assert {source: tensor.tolist() for source, tensor in got.items()} == {0: [0, -1, -1], 2: [2, 2, 2]}
            assert dist.recv(torch.zeros(1), group=group) == 2
        else:
            dist.send(torch.full((rank + 1,), rank), 1, tag=4)
        if rank == 2:
            (work,) = dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1), group=group, group_peer=0)])
            work.wait()

    ranks.run(3, body, nodes=nodes)


def test_functional_and_coalesced_calls_find_the_backend(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        calls, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
        own, gathered = torch.full((2,), float(rank)), torch.empty(4)
        calls.wait_tensor(calls.all_gather_into_tensor_out(own, 2, name, out=gathered))
        assert gathered.tolist() == [0, 0, 1, 1]
        if hasattr(calls, "batch_p2p_ops"):
            got = torch.empty(2)
            for tensor in calls.batch_p2p_ops(["isend", "irecv"], [1 - rank] * 2, [0, 0], [own, got], name):
                calls.wait_tensor(tensor)
            assert got.tolist() == [1 - rank] * 2
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.all_reduce(own)
            dist.all_reduce(gathered)
        assert (own.tolist(), gathered.tolist()) == ([1, 1], [0, 0, 2, 2])

    ranks.run(2, body)


def test_a_dead_rank_fails_a_receive_from_any_rank(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 2: peer failed"):
            dist.recv(torch.ones(1))

    ranks.run(3, body, killed=2, nodes="abb")


@pytest.mark.parametrize("way", ["monitored_barrier", "set_timeout"])
def test_a_shorter_timeout_names_the_ranks_that_are_missing(ranks: Ranks, way: str) -> None:
    def body(rank: int) -> None:
        group, brief = dist.group.WORLD, timedelta(seconds=0.3)
        barrier = dist.monitored_barrier if torch.__version__ >= "2.14" else group.monitored_barrier
        barrier(timeout=timedelta(minutes=1))
        if rank > 0:
            return stay_away(ranks)
        missing = "rank 1" if way == "set_timeout" else "ranks 1, 2"
        with pytest.raises(dist.DistBackendError, match=f"after 300ms in Barrier, {missing} .* did not make the call"):
            if way == "set_timeout":
                group.set_timeout(brief)
                dist.barrier()
            barrier(timeout=brief)
        (ranks.folder / "over").touch()

    ranks.run(3, body)


def test_errors_warnings_and_traces_name_the_group_and_the_global_rank(
    ranks: Ranks, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    def body(rank: int) -> None:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for group in mesh.get_all_groups():
            dist.all_reduce(torch.ones(1), group=group)
        if rank == 2:
            mesh.get_group("tp").set_timeout(timedelta(seconds=1))
            with pytest.raises(dist.DistBackendError, match=r"rank 3: timed out.* rank 3 .*group .*mesh_tp") as raised:
                dist.barrier(mesh.get_group("tp"))
            assert "rank 1" not in str(raised.value)
        dist.barrier()

    monkeypatch.setenv("HIER_TRACE", str(tmp_path / "trace.json"))
    ranks.run(4, body)
    assert re.search(r'still waiting: rank 3 .*mesh_tp.*"rank": 2', capfd.readouterr().err)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["name"] == "thread_name"}
    processes = {(event["pid"], event["args"]["name"][:6]) for event in events if event["name"] == "process_name"}
    assert processes == {(rank + 1, f"rank {rank}") for rank in range(4)}
    sums = [(event["pid"], names[event["pid"], event["tid"]]) for event in events if event["name"] == "Allreduce"]
    assert sorted((pid, re.search("mesh_(..)", name)[1]) for pid, name in sums) == [
        (pid, dim) for pid in range(1, 5) for dim in ("dp", "tp")
    ]


def test_shared_tensors_are_used_in_place_and_freed(
    ranks: Ranks, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    def mappings() -> int:
        return Path("/proc/self/maps").read_text().count("hiercoll-alloc")

    def body(rank: int) -> None:
        tensor = hiercoll.empty(300, 1000, dtype=torch.bfloat16).fill_(rank + 1)
        assert [hiercoll.empty(shape).shape for shape in ((), (0, 3))] == [(), (0, 3)]
        with pytest.raises(ValueError, match='has the backend "hier"'):
            hiercoll.empty(1, group=dist.new_group(backend="gloo"))
        dist.all_reduce(tensor)
        with pytest.raises(dist.DistBackendError, match="ranks disagree"):
            hiercoll.empty(1 + rank)
        dist.destroy_process_group()
        row = tensor[7]
        del tensor
        assert row.tolist() == [3] * 1000 and mappings() > 0
        del row
        assert mappings() == 0

    monkeypatch.setenv("HIER_LOG", "info")
    ranks.run(2, body)
    assert '"method": "in-place"' in capfd.readouterr().err


def test_a_conjugated_output_gets_its_result_under_the_profiler_too(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        with torch.profiler.profile():
            dist.group.WORLD.allreduce([tensor := torch.tensor([1 + 1j]).conj()]).wait()
        assert tensor.item() == 2 - 2j

    ranks.run(2, body)


def test_the_source_is_known_however_another_thread_polls(ranks: Ranks) -> None:
    def poll(work: dist.Work) -> None:
        while not work.is_completed():
            pass

    def body(rank: int) -> None:
        with ThreadPoolExecutor(1) as pool:
            for _ in range(500):
                pool.submit(poll, work := dist.irecv(torch.zeros(1)))
                dist.isend(torch.ones(1), 0)
                assert work.wait() and work._source_rank() == 0

    ranks.run(1, body)


def test_a_handler_cannot_split_a_sparse_call(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        signal.signal(signal.SIGALRM, lambda *_: dist.barrier())
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            time.sleep(0.6)
        dist.all_reduce(tensor := torch.ones(2).to_sparse())
        if rank == 1:
            dist.barrier()
        assert tensor.to_dense().tolist() == [2, 2]

    ranks.run(2, body)


def test_a_programs_own_store_and_a_call_from_no_python_code(ranks: Ranks) -> None:
    class Store(dist.Store):
        def __init__(self) -> None:
            super().__init__()
            self.values: dict[str, bytes] = {}

        def set(self, key: str, value: bytes) -> None:
            self.values[key] = value

        def get(self, key: str) -> bytes:
            return self.values[key]

        def add(self, key: str, value: int) -> int:
            self.values[key] = b"%d" % (int(self.values.get(key, 0)) + value)
            return int(self.values[key])

    def body(rank: int) -> None:
        store = Store()
        dist.init_process_group("hier", store=store, rank=0, world_size=1)
        before = hiercoll.stats().calls
        _thread.start_new_thread(dist.group.WORLD.allreduce, ([torch.ones(1)],))
        while hiercoll.stats().calls == before:
            time.sleep(0.001)
        dist.all_reduce(torch.ones(1))
        assert hiercoll.stats().calls == before + 2

    ranks.run(1, body, backend=None)
