"""Making a user's code believe that this process is some rank of some job."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist

from harness.system.placement import Placement


@contextmanager
def fake_process_group(rank: int, world_size: int, cores: int) -> Iterator[Placement]:
    """In a world of several, collectives return at once and exchange nothing."""
    if world_size > 1:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the backend)

    place = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    env = {name: str(value) for name, value in place.items()}
    if sys.platform == "linux":  # a lone rank's group must not listen beyond this machine
        env["GLOO_SOCKET_IFNAME"] = "lo"
    with patch.dict(os.environ, env):
        backend = "fake" if world_size > 1 else "gloo"
        dist.init_process_group(backend, rank=rank, world_size=world_size, store=dist.HashStore())
        try:
            yield Placement(rank, world_size, 0, 1, cores)
        finally:
            dist.destroy_process_group()
