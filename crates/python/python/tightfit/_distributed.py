"""The processes that `torchrun` started, joined by gloo when they first have something to sum."""

from __future__ import annotations

import os
import time
import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch.distributed import Store

_PATIENCE_MINUTES = 30


@dataclass
class Group:
    rank: int
    count: int
    local_count: int
    is_joined: bool = False

    @classmethod
    def from_environment(cls) -> Group | None:
        if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
            return None
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def _agree_on_name(self, store: Store) -> str:
        """The store outlives a run and a restart, and would give out the addresses of processes that have ended."""
        name = uuid.uuid4().hex
        if self.rank > 0:
            store.set(f"asked/{self.rank}", name)
            name = store.get(f"answer/{name}").decode()
            store.set(f"{name}/heard/{self.rank}", "")
            return name
        others, deadline = range(1, self.count), time.monotonic() + 60 * _PATIENCE_MINUTES
        while not store.check([f"{name}/heard/{rank}" for rank in others]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"not all {self.count} ranks came within {_PATIENCE_MINUTES} minutes")
            # What is there may be an ended process's question, so look again.
            for rank in others:
                store.set(f"answer/{store.get(f'asked/{rank}').decode()}", name)
            time.sleep(0.02)
        return name

    def sum(self, values: NDArray[np.float32]) -> None:
        import torch
        import torch.distributed as distributed

        if not self.is_joined:
            store, *_ = next(distributed.rendezvous("env://"))
            store = distributed.PrefixStore("tightfit", store)
            store = distributed.PrefixStore(self._agree_on_name(store), store)
            distributed.init_process_group("gloo", store=store, rank=self.rank, world_size=self.count)
            self.is_joined = True
        distributed.all_reduce(torch.from_numpy(values))

    def close(self) -> None:
        if self.is_joined:
            import torch.distributed as distributed

            distributed.destroy_process_group()
