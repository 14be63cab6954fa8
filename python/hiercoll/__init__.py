"""Importing this package adds the backend "hier" to torch.distributed, for tensors on the CPU.

import hiercoll
torch.distributed.init_process_group("hier")
"""

import torch.distributed

from hiercoll._group import ProcessGroup

__all__: list[str] = []

torch.distributed.Backend.register_backend("hier", ProcessGroup, devices=["cpu"])
