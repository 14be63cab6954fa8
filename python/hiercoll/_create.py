"""Makes a process group's backend when PyTorch asks for one."""

import ctypes
import dataclasses
import functools
import os
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from hiercoll import _interrupt, _library
from hiercoll._header import struct_type
from hiercoll._library import go, native

WORLD_NAME = "0 (default_pg)"
_ROOT_KEY, _JOB_KEY, _LAUNCHER_KEY = "hiercoll", "hiercoll-job", "hiercoll-launcher"
_MAX_TIMEOUT = timedelta(days=100_000)  # Go counts time up to 292 years
_Options = struct_type("hier_options")


@dataclasses.dataclass
class _World:
    """What `elastic` and the making of groups need to know of each other."""

    timeout: timedelta = timedelta()
    successor: int = 0  # a group of the library's, for the next default group
    watched: int = 0  # a group whose losses end the making of any other


world = _World()


def create(request: Any) -> object:  # noqa: ANN401 (its class is private)
    timeout = min(request.timeout, _MAX_TIMEOUT)
    if not request.global_ranks_in_group:
        world.timeout = request.timeout
    number, world.successor = world.successor or _join(request, timeout), 0
    carrier = dist.ProcessGroup(request.group_rank, request.group_size)
    native.make_backend(carrier.boxed(), number, timeout // timedelta(milliseconds=1))
    _relabel_shrunk_groups()
    _interrupt.watch()
    return carrier._get_backend(torch.device("cpu"))


def root_store(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _job_of(store: dist.Store) -> bytes:
    """Returns a name that all of a job's process groups get, so that they write one trace."""
    if store.add(f"{_JOB_KEY}-askers", 1) == 1:  # a program's own store may lack compare_set
        store.set(_JOB_KEY, uuid.uuid4().hex.encode())
    return bytes(store.get(_JOB_KEY))


def _join(request: Any, timeout: timedelta) -> int:  # noqa: ANN401
    library, store, root = go(), request.store, root_store(request.store)
    for outsider in filter(library.hierIsOutsider, native.open_groups()):
        _library.raise_failure(outsider, WORLD_NAME)
    ranks = (ctypes.c_int64 * request.group_size)(*request.global_ranks_in_group)
    options = _Options(rank=request.group_rank, size=request.group_size, job=_job_of(root))
    if request.global_ranks_in_group:
        name, options.world_ranks = request.group_id, ctypes.addressof(ranks)
    else:
        name = f"{request.group_id} (default_pg)"
        options.may_be_launched = isinstance(root, dist.TCPStore) and root.check([_LAUNCHER_KEY])
    if request.timeout != dist.default_pg_timeout or not os.environ.get("HIER_TIMEOUT"):
        options.timeout = f"{timeout // timedelta(microseconds=1)}us".encode()
    options.name = name.encode()
    number = int(library.hierOpen(ctypes.byref(options)))
    address = ctypes.create_string_buffer(_library.MAX_TEXT)

    def pass_on_address() -> None:
        """The others keep reading where rank 0 listens, as the store may still hold an old value."""
        if world.watched and _library.losses(world.watched) is not None:
            raise dist.DistBackendError(f"hier: the job lost a rank while process group {name} was being made")
        if request.group_rank != 0:
            if store.check([_ROOT_KEY]):
                library.hierSetRootInfo(number, store.get(_ROOT_KEY))
        elif not address.value and library.hierGetRootInfo(number, address, len(address) - 1):
            store.set(_ROOT_KEY, address.value)

    _library.await_joining(number, name, pass_on_address)
    return number


@functools.cache
def _relabel_shrunk_groups() -> None:
    """PyTorch gives a shrunk group one type of device, and labels it as Gloo's or NCCL's. DistributedDataParallel then
    casts its backend to that class, and crashes. So the function that makes the group is made to correct both, for
    hier's groups alone.
    """
    make = distributed_c10d._create_shrunk_process_group

    @functools.wraps(make)
    def make_and_relabel(backend: Any, *arguments: Any, **named: Any) -> dist.ProcessGroup:  # noqa: ANN401
        group: dist.ProcessGroup = make(backend, *arguments, **named)
        if backend.name() == "hier":
            for kind in dist.Backend.backend_capability["hier"]:
                group._register_backend(torch.device(kind), dist.ProcessGroup.BackendType.CUSTOM, backend)
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        return group

    distributed_c10d._create_shrunk_process_group = make_and_relabel
