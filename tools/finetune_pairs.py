#!/usr/bin/env python3
"""Runs DPO with QLoRA on the CPU in TRL's `DPOTrainer`, and prints one JSON object.

The time includes the reference's passes, which TRL makes in each step.
Loading and tokenizing are left out.
"""

import argparse
import contextlib
import json
import resource
import sys
import tempfile
import time

import torch
from datasets import Dataset
from finetune import DTYPES, load_with_peft
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True, help="JSONL with `prompt`, `chosen` and `rejected` as text")
    parser.add_argument("--dtype", choices=DTYPES, default="f32", help="bf16 is faster if the CPU has it")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--micro-batch", type=int, default=1)
    parser.add_argument("--checkpointing", action="store_true", help="recompute whole blocks in the backward pass")
    parser.set_defaults(method="qlora", rank=16, adapter=None)
    return parser.parse_args()


def read_pairs(path: str, count: int) -> Dataset:
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    with open(path, encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines][:count]
    return Dataset.from_list(
        [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in rows]
    )


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    pairs = read_pairs(args.data, args.steps * args.batch_size)
    # A trainer prints its log, and stdout is for the report.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        config = DPOConfig(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.batch_size // args.micro_batch,
            train_sampling_strategy="sequential",
            learning_rate=2e-4,
            lr_scheduler_type="constant",
            activation_checkpointing=args.checkpointing,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        trainer = DPOTrainer(load_with_peft(args), args=config, train_dataset=pairs, processing_class=tokenizer)
        started = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - started

    report = {
        "pairs_per_second": len(pairs) / seconds,
        "peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
