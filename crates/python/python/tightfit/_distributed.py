"""The processes that `torchrun` started, joined by gloo when they first have something to sum."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

#: Tells apart the runs of one script, which meet at the same store.
CALL_VARIABLE = "TIGHTFIT_CALL"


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

    def sum(self, values: NDArray[np.float32]) -> None:
        import torch
        import torch.distributed as distributed

        if not self.is_joined:
            store, *_ = next(distributed.rendezvous("env://"))
            # The store outlives a restart, and would give out the addresses of the processes that died.
            attempt = [os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", CALL_VARIABLE)]
            store = distributed.PrefixStore("/".join(["tightfit", *attempt]), store)
            distributed.init_process_group("gloo", store=store, rank=self.rank, world_size=self.count)
            self.is_joined = True
        distributed.all_reduce(torch.from_numpy(values))

    def close(self) -> None:
        if self.is_joined:
            import torch.distributed as distributed

            distributed.destroy_process_group()
