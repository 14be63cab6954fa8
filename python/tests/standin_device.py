"""The Python side of standin_device.cc: a fake GPU that passes PyTorch's dispatcher, its autograd and its futures."""

import contextlib
import os
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor


class FakeGPU:
    """What cuda_checks.Hardware is. It changes its whole process for good."""

    def __init__(self, library: Path, ordinal: int) -> None:
        os.environ["STANDIN_LATE_MS"] = "1000000"  # work runs only when something waits for it
        torch.ops.load_library(library)
        torch.ops.standin.open(ordinal)
        torch.utils.rename_privateuse1_backend("standin")
        self.device, self._sources = torch.device("standin", ordinal), []
        module = types.ModuleType("torch.standin")
        vars(module).update(
            is_available=lambda: True,
            is_initialized=lambda: True,
            _is_in_bad_fork=lambda: False,
            manual_seed_all=lambda _: None,
            device_count=lambda: 4,
            current_device=lambda: ordinal,
            set_device=lambda _: None,
            device=contextlib.nullcontext,
            _lazy_init=lambda: None,
            synchronize=torch.accelerator.synchronize,
            current_stream=torch.accelerator.current_stream,
            stream=lambda stream: stream,
            Stream=lambda priority=0: torch.Stream(self.device),
            Event=lambda: torch.Event(self.device),
        )
        torch._register_device_module("standin", module)
        dist.Backend.backend_capability["hier"] = ["cpu", "standin"]

    def copy_late(self, target: Tensor, source: Tensor) -> None:
        self._sources.append(source)
        torch.ops.standin.queue_copy(target, source)
