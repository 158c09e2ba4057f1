"""AdamW with packed moments."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arrays import require_cpu, view


def _check(group: dict[str, Any]) -> None:
    for name in ("lr", "weight_decay"):
        if not 0 <= float(group[name]) < math.inf:
            raise ValueError(f"{name} is {group[name]}, but must be finite and not negative")
    if not 0 < group["eps"] < math.inf:
        raise ValueError(f"eps is {group['eps']}, but must be finite and above 0")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas are {group['betas']}, but must be two numbers from 0 to below 1")
    if group["bits"] not in (4, 8, 32):
        raise ValueError(f"bits is {group['bits']}, but must be 4, 8 or 32")
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"{name} is not supported")


class AdamW4bit(torch.optim.Optimizer):
    """`torch.optim.AdamW` in about 1.1 bytes of state a weight, for float32 and bfloat16 parameters on the CPU.

    A group's `bits` may be 4, 8 or 32, and `seed` decides stochastic rounding; both count from a parameter's first
    step. Tensors of fewer than 4,096 values keep 32-bit moments. If any gradient is not finite, `step` raises
    FloatingPointError and changes nothing.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        bits: int = 4,
        seed: int = 0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "bits": bits, "seed": seed}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check(self.defaults | param_group)
        super().add_param_group(param_group)

    @property
    def state_bytes(self) -> int:
        """The size of all moments."""
        return sum(state["moments"].nbytes for state in self.state.values() if state)

    def _moments(self, parameter: Tensor, name: str, group: dict[str, Any]) -> _native.Moments:
        require_cpu(parameter, name)
        if parameter.dtype not in (torch.float32, torch.bfloat16):
            raise TypeError(f"{name} is {parameter.dtype}, but must be float32 or bfloat16")
        state = self.state[parameter]
        if not state:
            state["moments"] = _native.Moments.zeros(name, parameter.numel(), group["bits"], group["seed"])
        moments: _native.Moments = state["moments"]
        if moments.size != parameter.numel():
            raise ValueError(f"{name} has {parameter.numel()} values, and its moments {moments.size}")
        return moments

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        updates, changed = [], []
        for number, group in enumerate(self.param_groups):
            settings = [float(value) for value in (group["lr"], *group["betas"], group["eps"], group["weight_decay"])]
            for place, parameter in enumerate(group["params"]):
                if parameter.grad is None:
                    continue
                name = group["param_names"][place] if "param_names" in group else f"parameter {place} of group {number}"
                if parameter.grad.layout != torch.strided:
                    raise TypeError(f"the gradient of {name} is sparse, which is not supported")
                moments, weights = self._moments(parameter, name, group), parameter.contiguous()
                gradient = parameter.grad.to(parameter.dtype).contiguous()
                updates.append((moments, (view(weights, name).reshape(-1), view(gradient, name).reshape(-1)), settings))
                changed.append((parameter, weights))
        _native.step(updates, torch.get_num_threads())
        for parameter, weights in changed:
            if weights is not parameter:
                parameter.copy_(weights)
        # Autograd then notices if a graph still holds the old values.
        torch.autograd.graph.increment_version([parameter for parameter, _ in changed])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Each parameter's `step`, and its `moments` as bytes of a fixed length. Loading it goes on bit for bit."""

        def stored(moments: _native.Moments) -> dict[str, Any]:
            return {
                "step": moments.steps,
                "moments": torch.frombuffer(bytearray(moments.to_bytes()), dtype=torch.uint8),
            }

        whole = super().state_dict()
        return whole | {"state": {key: stored(state["moments"]) for key, state in whole["state"].items() if state}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        sizes, states = {key: parameter.numel() for key, parameter in zip(keys, parameters, strict=False)}, {}
        if any("bits" not in group for group in state_dict["param_groups"]):
            raise ValueError("this state is another optimizer's, and not that of AdamW4bit")
        for key, state in state_dict["state"].items():
            # As a tensor, PyTorch would cast the bytes to the parameter's type.
            moments = _native.Moments(state["moments"].cpu().numpy().tobytes())
            if moments.size != sizes.get(key, moments.size):
                raise ValueError(f"the state of parameter {key} is for {moments.size} values, not {sizes[key]}")
            states[key] = {"moments": moments}
        super().load_state_dict(state_dict | {"state": states})
