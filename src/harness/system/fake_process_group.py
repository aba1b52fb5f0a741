"""Making a user's code believe that this process is some rank of some job."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist

from harness.system.placement import Placement
from harness.system.torch_internals import fake_backend


@contextmanager
def fake_process_group(rank: int, world_size: int, cores: int) -> Iterator[Placement]:
    """Set torch's process group and torchrun's variables as they would be on this rank.

    With several ranks, collectives return at once and exchange nothing.
    """
    place = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    env = {name: str(value) for name, value in place.items()}
    if sys.platform == "linux":  # a lone rank's group must not listen beyond this machine
        env["GLOO_SOCKET_IFNAME"] = "lo"
    with patch.dict(os.environ, env):
        backend = fake_backend() if world_size > 1 else "gloo"
        dist.init_process_group(backend, rank=rank, world_size=world_size, store=dist.HashStore())
        try:
            yield Placement(rank, world_size, 0, 1, cores)
        finally:
            dist.destroy_process_group()
