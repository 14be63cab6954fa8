"""The State of elastic training, and how it gets from one rank to all."""

import copy
import ctypes
import dataclasses
import io
import pickle
import struct
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from hiercoll import _library
from hiercoll._create import WORLD_NAME
from hiercoll._header import NUMBERS
from hiercoll._library import go, native, number_of


class Grown(BaseException):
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
            raise Grown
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
            if name != "_ledger" and not _is_object(value) and not isinstance(value, torch.Tensor):
                _PlainValue(name).dump(value)
        tensors = [leaf for leaf in tree_leaves(self._save()) if isinstance(leaf, torch.Tensor)]
        if any(type(tensor).__name__ in ("DTensor", "ShardedTensor") for tensor in tensors):
            raise TypeError("hiercoll: the State is sharded, so a lost rank's part would be gone: use checkpoints")
        self._ledger.gpu = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)

    def _share(self, world: int, calls: int) -> None:
        """Gives all ranks the state of the one that is furthest on. Nothing changes until all of it has come."""
        ledger, step = self._ledger, vars(self).get("step")
        progress = (ledger.grows, max(0, step) if isinstance(step, int) else 0) if ledger.has_state else (-1, -1)
        native.drain(world)
        root = go().hierFindRoot(world, *progress)
        if root < 0:
            _library.raise_failure(world, WORLD_NAME)
        file, length = io.BytesIO(), ctypes.c_int64()
        if dist.get_rank() == root:
            torch.save((calls, ledger.grows, self._save()), file)
            length.value = file.tell()
        call(world, "BCAST", length, root)
        if dist.get_rank() != root:
            file = io.BytesIO(bytes(length.value))
        call(world, "BCAST", (ctypes.c_char * length.value).from_buffer(file.getbuffer()), root)
        file.seek(0)

        def place(storage: torch.UntypedStorage, saved_on: str) -> torch.UntypedStorage:
            return storage if saved_on == "cpu" or ledger.gpu is None else storage.to(device=ledger.gpu)

        # The root loads too, since an optimizer changes the types of its state in that.
        jobs_calls, ledger.grows, saved = torch.load(file, map_location=place, weights_only=False)
        if calls != jobs_calls:
            raise ValueError(
                f"hiercoll: the job is in its call {jobs_calls} of an elastic function, and this rank in its call "
                f"{calls}: a replacement can join only the first, so put the whole of the training into one"
            )
        self._load(saved)
        ledger.has_state, ledger.snapshot = True, None if ledger.gpu is None else copy.deepcopy(self._save())


class _PlainValue(pickle.Pickler):
    """Checks a value that will be replaced with a copy. An optimizer would keep the parameters of the original."""

    def __init__(self, name: str) -> None:
        super().__init__(io.BytesIO())
        self._name = name

    def persistent_id(self, value: object) -> str | None:
        if (_is_object(value) and not isinstance(value, type)) or isinstance(value, torch.nn.Parameter):
            raise TypeError(
                f"hiercoll: {self._name!r} in the State holds a {type(value).__name__}, but has no state_dict itself: "
                "give each such object a name of its own, or use a ModuleList"
            )
        return "" if isinstance(value, torch.Tensor) else None  # its data need not be written


def _is_object(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def call(world: int, kind: str, data: Any = None, root: int = 0) -> None:  # noqa: ANN401
    """Goes straight to the library, since with a mixed string hier may not serve the CPU."""
    native.drain(world)
    buffer = (0, 0) if data is None else (ctypes.addressof(data), ctypes.sizeof(data))
    fields = (NUMBERS[kind], NUMBERS["UINT8"], 0, root, *buffer, 0, 0, 0)
    if not go().hierRun(struct.pack("12q", world, 0, 1, *fields)):  # a struct hier_request
        _library.raise_failure(world, WORLD_NAME)


def _await_gpu(gpu: torch.device) -> None:
    torch.get_device_module(gpu).synchronize(gpu)
    for number in native.open_groups():
        if go().hierFailure(number, None):
            _library.raise_failure(number, native.drain(number))
