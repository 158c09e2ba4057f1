#!/usr/bin/env python3
"""Counts the layer inputs, and their gradients, that are alive when the backward pass reaches the first layer.

It shows why sharded adapters need more memory than their share: with reentrant checkpointing, FSDP keeps them all.
It runs a tiny model on the CPU, with a process group that sends nothing.
"""

from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS = 12


def count_alive(sharded: bool, reentrant: bool) -> tuple[int, int]:
    """Runs one step, and returns the number of live inputs and the number of live gradients."""
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=LAYERS, num_attention_heads=2
    )
    base = LlamaForCausalLM(config)
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    layers = list(base.model.layers)
    network: Any = get_peft_model(base, LoraConfig(target_modules=["q_proj"])).train()
    if sharded:
        policy = fsdp_auto_wrap_policy(network)
        network = FullyShardedDataParallel(network, auto_wrap_policy=policy, device_id=torch.device("cpu"))
        # This is what transformers 4.48 does, and the published benchmarks ran on that version.
        for layer, wrapper in zip(layers, base.model.layers, strict=True):
            checkpoint_from_outside(layer, wrapper)

    inputs: dict[int, StorageWeakRef] = {}
    gradients: dict[int, StorageWeakRef] = {}
    counts: list[tuple[int, int]] = []

    def watch(index: int, stream: torch.Tensor) -> None:
        def on_gradient(gradient: torch.Tensor) -> None:
            gradients[index] = StorageWeakRef(gradient.untyped_storage())
            if index == 0:
                counts.append((count_live(inputs), count_live(gradients)))

        inputs[index] = StorageWeakRef(stream.untyped_storage())
        if torch.is_grad_enabled():
            stream.register_hook(on_gradient)

    for index, layer in enumerate(layers):
        layer.input_layernorm.register_forward_pre_hook(lambda _, args, index=index: watch(index, args[0]))
    ids = torch.zeros(1, 16, dtype=torch.long)
    network(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return counts[0]


def count_live(storages: dict[int, StorageWeakRef]) -> int:
    return sum(not storage.expired() for storage in storages.values())


def checkpoint_from_outside(layer: Any, wrapper: Any) -> None:
    """Moves a layer's checkpointing to the outside of its FSDP wrapper."""
    checkpoint = layer._gradient_checkpointing_func
    forward = wrapper.forward
    layer.gradient_checkpointing = False
    wrapper.forward = lambda stream, **kwargs: checkpoint(lambda stream: forward(stream, **kwargs), stream)


def main() -> None:
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    for sharded in (False, True):
        for reentrant in (False, True):
            inputs, gradients = count_alive(sharded, reentrant)
            print(f"{sharded=}, {reentrant=}: {inputs} inputs and {gradients} gradients of {LAYERS} layers")


if __name__ == "__main__":
    main()
