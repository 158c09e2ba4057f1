#!/usr/bin/env python3
"""Writes `fixtures/pytorch-tracker.json`: the peaks that PyTorch's memory tracker sees in transformers + PEFT.

The tensors are fake, so this needs neither a GPU nor weights. Each case takes two AdamW steps in bf16. A case
that names a card from before Ampere runs as it would on that card: in f16, and without flash attention.
"""

import json
from typing import Any
from unittest import mock

import torch
from count_parameters import ROOT, built_in_configs
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

LLAMA = "meta-llama/Llama-3.1-8B"
QWEN = "Qwen/Qwen3-8B"
OLD_CARD = "t4"


def whole_process_tracker() -> MemTracker:
    """A tracker that puts no hooks on modules.

    Those hooks are slow, refuse frozen parameters, and keep discarded graphs alive.
    """
    tracker = MemTracker()
    tracker._mod_tracker = mock.MagicMock(is_bw=False, parents=set())
    return tracker


def build(model: str, job: dict[str, Any], card: str | None) -> Any:
    """Builds the job's network on the meta device."""
    config = AutoConfig.for_model(**built_in_configs()[model])
    dtype = torch.float16 if card else torch.bfloat16
    attention = "eager" if card and config.model_type == "gemma2" else "sdpa"
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
        if job["checkpointing"]:
            network.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        if job["method"] != "full":
            targets = job.get("targets", "all-linear")
            adapters = LoraConfig(r=16, target_modules=targets, use_dora=job["method"] == "dora")
            network = get_peft_model(network, adapters)
    return network.train()


def make_fake(network: Any) -> None:
    """Moves a network from the meta device to fake CPU tensors, keeping tied weights tied."""
    fakes: dict[int, Any] = {}
    originals = list(network.parameters())
    for module in network.modules():
        for name, old in module._parameters.items():
            if old is not None:
                new = torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype), old.requires_grad)
                module._parameters[name] = fakes.setdefault(id(old), new)
        for name, old in module._buffers.items():
            module._buffers[name] = None if old is None else torch.empty(old.shape, dtype=old.dtype)
    assert len(fakes) == len(originals)


def peak(model: str, job: dict[str, Any], card: str | None) -> int:
    """Takes two steps of the job, and returns the tracker's peak in bytes."""
    network = build(model, job, card)
    with FakeTensorMode(allow_non_fake_inputs=True):
        make_fake(network)
        # On a GPU, `foreach` is the default.
        optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], foreach=True)
        ids = torch.zeros(job["micro_batch"], job["seq_len"], dtype=torch.long)
        # Flash attention takes padded rows without a mask, but the other kernels need one.
        mask = None
        if card:
            mask = torch.ones(job["micro_batch"], 1, job["seq_len"], job["seq_len"], dtype=torch.bool)
        tracker = whole_process_tracker()
        tracker.track_external(optimizer, ids, *network.parameters(), *network.buffers())
        with tracker:
            for _ in range(2):
                for _ in range(job["batch_size"] // job["micro_batch"]):
                    output = network(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False)
                    output.loss.backward()
                    del output
                optimizer.step()
                optimizer.zero_grad()
        return max(int(device["Total"]) for device in tracker.get_tracker_snapshot("peak").values())


def cases() -> list[tuple[str, dict[str, Any], str | None]]:
    """Each case is a model, a job, and the name of an old card or None."""

    def job(method: str, seq_len: int, checkpointing: bool, **changes: Any) -> dict[str, Any]:
        batch = {"batch_size": 1, "micro_batch": 1}
        return {"method": method, "seq_len": seq_len, "checkpointing": checkpointing} | batch | changes

    jobs = [job(method, 2048, checkpointing) for method in ("lora", "full") for checkpointing in (False, True)]
    jobs += [job("lora", 8192, True), job("lora", 4096, False, targets=["q_proj", "v_proj"])]
    on_any_card = [(model, one) for model in (LLAMA, QWEN) for one in jobs] + [
        (LLAMA, job("full", 8192, False, batch_size=2)),
        (LLAMA, job("dora", 2048, False)),
        (LLAMA, job("dora", 2048, True)),
        ("meta-llama/Llama-3.2-1B", job("full", 4096, True, batch_size=4, micro_batch=4)),
        ("meta-llama/Llama-2-7b-hf", job("lora", 4096, True, batch_size=4, micro_batch=4)),
        ("google/gemma-3-1b-it", job("lora", 500, False, batch_size=4, micro_batch=4)),
    ]
    on_an_old_card = [
        ("meta-llama/Llama-3.2-1B", job("lora", 4096, False)),
        ("google/gemma-2-2b", job("lora", 2048, False)),
    ]
    return [(*case, None) for case in on_any_card] + [(*case, OLD_CARD) for case in on_an_old_card]


def main() -> None:
    # A real batch of whole rows needs no mask, but transformers cannot see that in fake values.
    masking_utils.find_packed_sequence_indices = lambda _: None
    rows = []
    for model, job, card in cases():
        row = {"model": model, "job": job, "peak_bytes": peak(model, job, card)}
        if card:
            row["card"] = card
        rows.append(json.dumps(row))
        print(rows[-1], flush=True)
    (ROOT / "fixtures/pytorch-tracker.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main()
