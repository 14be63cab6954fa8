"""Training that outlives its ranks. Go decides who is in the job and whose state counts: see internal/elastic."""

import ctypes
import functools
import gc
import itertools
import sys
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hiercoll import _create, _library
from hiercoll._create import WORLD_NAME
from hiercoll._header import struct_type
from hiercoll._library import go, native, number_of
from hiercoll._state import Grown, State, call

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Place = struct_type("hier_place")

# How many seconds the world may take to hear of a death that has ended the making of another group.
_NOTICE_TIME = 2.0
# How often the same ranks try the same step. A program's own deadlock would time out for ever.
_MAX_TRIES = 3

_calls = itertools.count(1)


def _is_loss(error: BaseException) -> bool:
    deadline = time.monotonic() + _NOTICE_TIME * isinstance(error, dist.DistBackendError)
    while all(_library.losses(number) is None for number in native.open_groups()):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)
    return True


def _place_in(world: int) -> Any:  # noqa: ANN401
    place = _Place()
    go().hierPlace(world, ctypes.byref(place))
    return place


def _has_only_hier(group: dist.ProcessGroup) -> bool:
    return all(pair.endswith(":hier") for pair in dist.get_backend_config(group).split(","))


def _recover(world: int) -> int:
    """Another backend's group is destroyed first, since a survivor may wait there for this rank."""
    if others := [group for group in dist.distributed_c10d._world.pg_map if not _has_only_hier(group)]:
        while others:
            dist.destroy_process_group(others.pop())
        gc.collect()
    return int(go().hierRecover(world))


def _start_anew(successor: int) -> None:
    """Replaces all of PyTorch's process groups with a default one over a new world."""
    _library.await_joining(successor, WORLD_NAME)
    place = _place_in(successor)
    backend, device, hook = dist.get_backend(), dist.group.WORLD.bound_device_id, sys.excepthook
    store = dist.PrefixStore(f"hiercoll-epoch-{place.epoch}", _create.root_store(dist.group.WORLD.get_group_store()))
    old = weakref.WeakSet(dist.distributed_c10d._world.pg_map)
    dist.destroy_process_group()
    if old:  # a DistributedDataParallel may hold one, and still have its hooks on the parameters
        for each in gc.get_objects():
            if issubclass(type(each), DistributedDataParallel) and vars(each).get("process_group") in old:
                each._remove_autograd_hooks()
    _create.world.successor = successor
    dist.init_process_group(backend, None, _create.world.timeout, place.size, place.rank, store, device_id=device)
    sys.excepthook = hook  # each init would add a prefix to tracebacks


def elastic(
    train: Callable[Concatenate[State, _Arguments], _Result],
) -> Callable[Concatenate[State, _Arguments], _Result]:
    """Has a function that trains be called again whenever the job has lost or gained ranks.

    Before each call, all ranks get the State of the one that is furthest on, and a default process group of them all.
    All other groups are destroyed. So make those, and DistributedDataParallel, inside the function.
    """

    @functools.wraps(train)
    def run(state: State, /, *arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        if not isinstance(state, State):
            raise TypeError(f"hiercoll: the first argument of {train.__name__} must be a hiercoll.State")
        ledger, world = state._ledger, number_of(None, "elastic")
        if _create.world.watched:
            raise RuntimeError("hiercoll: a function that has @hiercoll.elastic cannot call another")
        if not _has_only_hier(dist.group.WORLD):
            raise ValueError('hiercoll: elastic cannot end the waits of another backend: use "hier" alone')
        state._check()
        if go().hierIsOutsider(world):
            _start_anew(go().hierRecover(world))
        elif dist.get_rank() == 0:
            ledger.has_state = True
        calls, failure, tries, last_start = next(_calls), "", 0, None
        while True:
            world = _create.world.watched = number_of(None, "elastic")
            try:
                state._share(world, calls)
                place = _place_in(world)
                start = place.size, place.newest, str(vars(state).get("step", ledger.grows))
                tries, last_start = tries + 1 if start == last_start else 1, start
                if tries > _MAX_TRIES:
                    break
                if tries > 1:
                    warnings.warn(f"hiercoll: no rank is lost, so the step is tried again: {failure}", stacklevel=2)
                ledger.is_training = True
                result = train(state, *arguments, **named)
                state._take_snapshot()
                call(world, "BARRIER")  # a rank that fails in its last step needs the others
                return result
            except (RuntimeError, Grown) as error:
                if not ledger.grown and not _is_loss(error):
                    raise
                failure = str(error)
            finally:
                ledger.is_training, _create.world.watched = False, 0
            successor, ledger.grown = ledger.grown, 0
            _start_anew(successor or _recover(world))
            if not successor and ledger.snapshot is not None:
                state._load(ledger.snapshot)
        raise dist.DistBackendError(f"hiercoll: the same ranks have failed {_MAX_TRIES} times at one step: {failure}")

    return run
