"""Training that outlives its ranks. Go decides who is in the job and whose state counts: see internal/elastic."""

import copy
import ctypes
import dataclasses
import functools
import gc
import io
import struct
import sys
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from hiercoll import _create, _library
from hiercoll._create import WORLD_NAME
from hiercoll._header import NUMBERS, struct_type
from hiercoll._library import go, native, number_of

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Place = struct_type("hier_place")

# How many seconds the world may take to hear of a death that has ended the making of another group.
_NOTICE_TIME = 2.0


class _Grown(BaseException):
    """Ends the function that trains, when new ranks have come. `except Exception` does not catch it."""


@dataclasses.dataclass
class _Ledger:
    has_state: bool = False  # it is the job's; at the start only rank 0's is
    is_training: bool = False
    grows: int = 0
    grown: int = 0  # the library's world with the new ranks, until PyTorch has it
    gpu: torch.device | None = None
    # A failed call on a GPU leaves NaN for the work that is queued behind it. This is the last whole state.
    snapshot: dict[str, Any] | None = None


class State:
    """What all ranks must have alike: objects with `state_dict`, and plain values that can be pickled.

    Each is an attribute. An integer named `step` helps to tell which rank is furthest on.
    """

    def __init__(self, **values: object) -> None:
        if "grow" in values:
            raise ValueError("hiercoll.State has a method named grow: give that value another name")
        self._ledger = _Ledger()
        vars(self).update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # noqa: ANN401
        def __setattr__(self, name: str, value: object) -> None: ...

    def grow(self) -> None:
        """Takes in the ranks that wait to join. All ranks call it between two steps.

        If any waits, the function that trains ends here, and is called again. Otherwise this is one small collective.
        """
        ledger = self._ledger
        if not ledger.is_training:
            raise RuntimeError("hiercoll: call State.grow only inside a function that has @hiercoll.elastic")
        world = number_of(None, "State.grow")
        native.drain(world)
        self._take_snapshot()
        ledger.grows += 1
        ledger.grown = go().hierGrow(world)
        if ledger.grown:
            raise _Grown
        if go().hierFailure(world, None):
            _library.raise_failure(world, WORLD_NAME)

    def _save(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "_ledger"}
        return {name: value.state_dict() if _is_object(value) else value for name, value in values.items()}

    def _load(self, saved: dict[str, Any]) -> None:
        if differing := {name for name, value in vars(self).items() if _is_object(value)} - set(saved):
            raise ValueError(f"hiercoll: the job's State has no {min(differing)!r}: all ranks must have the same names")
        for name, value in saved.items():
            own = vars(self).get(name)
            if _is_object(own):
                self.__dict__[name].load_state_dict(value)
                getattr(own, "zero_grad", lambda: None)()  # a step may have been cut short
            elif isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor) and own.shape == value.shape:
                own.detach().copy_(value)
            else:
                setattr(self, name, value)

    def _take_snapshot(self) -> None:
        ledger = self._ledger
        if ledger.gpu is not None:
            _await_gpu(ledger.gpu)
            ledger.snapshot = None  # first, so that there are never two
            ledger.snapshot = copy.deepcopy(self._save())

    def _check(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, torch.nn.parallel.DistributedDataParallel):
                raise TypeError(
                    f"hiercoll: {name!r} in the State is a DistributedDataParallel, which is tied to its ranks: "
                    "give the State the model itself, and wrap that inside the function that trains"
                )
        tensors = [leaf for leaf in tree_leaves(self._save()) if isinstance(leaf, torch.Tensor)]
        if any(type(tensor).__name__ in ("DTensor", "ShardedTensor") for tensor in tensors):
            raise TypeError("hiercoll: the State is sharded, so a lost rank's part would be gone: use checkpoints")
        self._ledger.gpu = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)

    def _share(self, world: int) -> None:
        """Gives all ranks the state of the one that is furthest on. Nothing changes until all of it has come."""
        ledger, step = self._ledger, vars(self).get("step")
        progress = (ledger.grows, max(0, step) if isinstance(step, int) else 0) if ledger.has_state else (-1, -1)
        native.drain(world)
        root = go().hierFindRoot(world, *progress)
        if root < 0:
            _library.raise_failure(world, WORLD_NAME)
        file, length = io.BytesIO(), ctypes.c_int64()
        if dist.get_rank() == root:
            torch.save((ledger.grows, self._save()), file)
            length.value = file.tell()
        _call(world, "BCAST", length, root)
        if dist.get_rank() != root:
            file = io.BytesIO(bytes(length.value))
        _call(world, "BCAST", (ctypes.c_char * length.value).from_buffer(file.getbuffer()), root)
        file.seek(0)

        def place(storage: torch.UntypedStorage, saved_on: str) -> torch.UntypedStorage:
            return storage if saved_on == "cpu" or ledger.gpu is None else storage.to(device=ledger.gpu)

        # The root loads too, since an optimizer changes the types of its state in that.
        ledger.grows, saved = torch.load(file, map_location=place, weights_only=False)
        self._load(saved)
        ledger.has_state, ledger.snapshot = True, None if ledger.gpu is None else copy.deepcopy(self._save())


def _is_object(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _call(world: int, kind: str, data: Any = None, root: int = 0) -> None:  # noqa: ANN401
    """Goes straight to the library, since with a mixed string hier may not serve the CPU."""
    native.drain(world)
    buffer = (0, 0) if data is None else (ctypes.addressof(data), ctypes.sizeof(data))
    call = (NUMBERS[kind], NUMBERS["UINT8"], 0, root, *buffer, 0, 0, 0)
    if not go().hierRun(struct.pack("12q", world, 0, 1, *call)):  # a struct hier_request
        _library.raise_failure(world, WORLD_NAME)


def _await_gpu(gpu: torch.device) -> None:
    torch.get_device_module(gpu).synchronize(gpu)
    for number in native.open_groups():
        if go().hierFailure(number, None):
            _library.raise_failure(number, native.drain(number))


def _is_loss(error: BaseException) -> bool:
    deadline = time.monotonic() + _NOTICE_TIME * isinstance(error, dist.DistBackendError)
    while all(_library.losses(number) is None for number in native.open_groups()):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)
    return True


def _start_anew(successor: int) -> None:
    """Replaces all of PyTorch's process groups with a default one over a new world."""
    _library.await_joining(successor, WORLD_NAME)
    place = _Place()
    go().hierPlace(successor, ctypes.byref(place))
    backend, device, hook = dist.get_backend(), dist.group.WORLD.bound_device_id, sys.excepthook
    store = dist.PrefixStore(f"hiercoll-epoch-{place.epoch}", _create.root_store(dist.group.WORLD.get_group_store()))
    old = weakref.WeakSet(dist.distributed_c10d._world.pg_map)
    dist.destroy_process_group()
    if old:  # perhaps a DistributedDataParallel holds one, and still has its hooks on the parameters
        gc.collect()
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
        state._check()
        if go().hierIsOutsider(world):
            _start_anew(go().hierRecover(world))
        elif dist.get_rank() == 0:
            ledger.has_state = True
        while True:
            world = _create.world.watched = number_of(None, "elastic")
            try:
                state._share(world)
                ledger.is_training = True
                result = train(state, *arguments, **named)
                state._take_snapshot()
                _call(world, "BARRIER")  # a rank that fails in its last step needs the others
                return result
            except (RuntimeError, _Grown) as error:
                if not ledger.grown and not _is_loss(error):
                    raise
            finally:
                ledger.is_training, _create.world.watched = False, 0
            successor, ledger.grown = ledger.grown, 0
            has_failed = not successor
            _start_anew(successor or go().hierRecover(world))
            if has_failed and ledger.snapshot is not None:
                state._load(ledger.snapshot)

    return run
