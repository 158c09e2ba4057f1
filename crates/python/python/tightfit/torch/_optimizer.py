"""AdamW with packed moments."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _native
from .._arrays import require_cpu, view


class TensorUpdate(NamedTuple):
    """One parameter's part in a step. The native module reads these fields by name."""

    moments: _native.Moments
    weights_and_gradient: tuple[NDArray[Any], NDArray[Any]]
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float


def _parameter_name(group: dict[str, Any], group_index: int, index: int) -> str:
    """Names a parameter for errors. The name also seeds its stochastic rounding."""
    if "param_names" in group:
        name: str = group["param_names"][index]
        return name
    return f"parameter {index} of group {group_index}"


def _stored_state(moments: _native.Moments) -> dict[str, Any]:
    """Returns one parameter's state as `state_dict` holds it."""
    as_bytes = torch.frombuffer(bytearray(moments.to_bytes()), dtype=torch.uint8)
    return {"step": moments.steps, "moments": as_bytes}


def _check_settings(group: dict[str, Any]) -> None:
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

    A group's `bits` may be 4, 8 or 32, and `seed` decides stochastic rounding; both are fixed at a parameter's first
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
        _check_settings(self.defaults | param_group)
        super().add_param_group(param_group)

    @property
    def state_bytes(self) -> int:
        """The bytes that all moments take."""
        return sum(state["moments"].nbytes for state in self.state.values() if state)

    def _moments(self, parameter: Tensor, name: str, group: dict[str, Any]) -> _native.Moments:
        """Checks a parameter and returns its moments, which are made at its first step."""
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
        updates = []
        parameters_and_weights = []
        for group_index, group in enumerate(self.param_groups):
            beta1, beta2 = group["betas"]
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is None:
                    continue
                name = _parameter_name(group, group_index, index)
                if parameter.grad.layout != torch.strided:
                    raise TypeError(f"the gradient of {name} is sparse, which is not supported")
                moments = self._moments(parameter, name, group)
                # A parameter that is not contiguous is updated in a copy, which is written back below.
                weights = parameter.contiguous()
                gradient = parameter.grad.to(parameter.dtype).contiguous()
                update = TensorUpdate(
                    moments=moments,
                    weights_and_gradient=(view(weights, name).reshape(-1), view(gradient, name).reshape(-1)),
                    learning_rate=float(group["lr"]),
                    beta1=float(beta1),
                    beta2=float(beta2),
                    epsilon=float(group["eps"]),
                    weight_decay=float(group["weight_decay"]),
                )
                updates.append(update)
                parameters_and_weights.append((parameter, weights))

        _native.step(updates, torch.get_num_threads())
        for parameter, weights in parameters_and_weights:
            if weights is not parameter:
                parameter.copy_(weights)
        # Autograd then notices if a graph still holds the old values.
        torch.autograd.graph.increment_version([parameter for parameter, _ in parameters_and_weights])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Gives each parameter's `step`, and its `moments` as bytes of a fixed length.

        After the state is loaded, training goes on bit for bit.
        """
        state_dict = super().state_dict()
        states = {key: _stored_state(state["moments"]) for key, state in state_dict["state"].items() if state}
        return state_dict | {"state": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raises ValueError for the state of another kind of optimizer, or of parameters of other sizes."""
        if any("bits" not in group for group in state_dict["param_groups"]):
            raise ValueError("this state is another optimizer's, and not that of AdamW4bit")
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        # If their numbers differ, PyTorch's own loader says so below.
        sizes = {key: parameter.numel() for key, parameter in zip(keys, parameters, strict=False)}
        states = {}
        for key, state in state_dict["state"].items():
            # If the bytes stayed a tensor, PyTorch would cast them to the parameter's type.
            moments = _native.Moments(state["moments"].cpu().numpy().tobytes())
            if key in sizes and moments.size != sizes[key]:
                raise ValueError(f"the state of parameter {key} is for {moments.size} values, not {sizes[key]}")
            states[key] = {"moments": moments}
        super().load_state_dict(state_dict | {"state": states})
