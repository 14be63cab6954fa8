"""The backend "hier" of torch.distributed, for tensors on the CPU and on CUDA GPUs.

Installing this package registers it:

    torch.distributed.init_process_group("hier")
"""

from pathlib import Path

import _hiercoll_autoload

from hiercoll._elastic import elastic
from hiercoll._groups import Stats, empty, lost_ranks, stats
from hiercoll._state import State

__all__ = ["State", "Stats", "elastic", "empty", "lost_ranks", "stats"]
__version__ = Path(__file__).with_name("VERSION").read_text().strip()

_hiercoll_autoload.register()
