"""What test_elastic.py has `hiercoll run` start."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

import hiercoll


def outcomes(store: dist.Store, other: dist.Store) -> list[object]:
    def attempt(call: Callable[[], object]) -> object:
        try:
            return call()
        except RuntimeError as error:
            return type(error)

    threading.Timer(0.1, other.multi_set, [["late", "later"], ["1", ""]]).start()
    calls = [
        lambda: store.multi_get(["later", "late"]),
        lambda: store.set("long", b"\xff" * 3_000_000) or len(other.get("long")),
        lambda: [store.add("n", 2), store.add("n", -5), store.append("n", "x"), store.get("n")],
        lambda: [store.compare_set("c", old, new) for old, new in [("x", "1"), ("", "2"), ("x", "3"), ("2", "4")]],
        lambda: [store.check(["c", "n"]), store.check(["c", "no"]), store.delete_key("c"), store.delete_key("c")],
        lambda: store.wait(["n", "never"], timedelta(milliseconds=20)),
        lambda: [store.queue_push("q", "a"), store.queue_push("q", "b"), store.queue_len("q"), store.check(["q"])],
        lambda: [store.queue_pop("q"), other.queue_pop("q", False), store.queue_len("q")],
        lambda: store.queue_pop("q", False),
        lambda: threading.Timer(0.1, other.queue_push, ["q", "c"]).start() or store.queue_pop("q"),
        lambda: sorted(set(store.list_keys()) - {"hiercoll-launcher", "it/"}),
    ]
    if hasattr(store, "barrier"):
        calls.append(lambda: store.barrier("alone", 2, timedelta(milliseconds=20)))
        calls.append(lambda: threading.Timer(0.1, other.barrier, ["b", 2]).start() or store.barrier("b", 2))
    return [attempt(call) for call in calls]


def store() -> None:
    """The launcher's store answers as PyTorch's own does."""
    ours, theirs = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])), dist.TCPStore("127.0.0.1", 0, None, True)
    got, wanted = (outcomes(each, each.clone()) for each in (ours, theirs))
    assert got == wanted, f"\n{got}\n{wanted}"
    assert ours.num_keys() == len(ours.list_keys())


def replaced() -> None:
    """Rank 0 dies while a group is being made, and its replacement gets the state and is in the next groups."""
    dist.init_process_group("hier")
    is_new = os.environ["HIER_RANK"] == "new"
    for call in [dist.barrier, dist.new_group] * is_new:
        try:
            call()
            sys.exit("a replacement has made a call before it had joined")
        except dist.DistBackendError as error:
            assert "@hiercoll.elastic" in str(error), error

    @hiercoll.elastic
    def train(state: hiercoll.State) -> int:
        state.sizes.append(dist.get_world_size())
        state.grow()
        if os.environ["HIER_RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        groups = [dist.new_group(), dist.new_group(backend="gloo")]
        while dist.get_world_size() < 3:
            time.sleep(0.05)
            state.grow()
        total = torch.ones(1)
        for group in groups:
            dist.all_reduce(total, group=group)
        return int(total)

    state = hiercoll.State(sizes=[])
    os.write(1, f"\n{train(state)} {state.sizes[0]} {state.sizes[-1]} {os.environ['LOCAL_WORLD_SIZE']}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
