#!/usr/bin/env python3
"""Writes the ranked rows in `fixtures/` with what TRL makes of them, and `label-metrics.json` with scikit-learn.

That is not in `requirements.txt`, as nothing else needs it: `pip install scikit-learn`.
"""

import json
import random
import tempfile
from collections import Counter
from typing import Any

import torch
from datasets import Dataset
from make_fixtures import FIXTURES, encode, load, save
from peft import PeftModel
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, f1_score, recall_score
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

# These have full attention, sliding windows and a recurrent state.
MODELS = ["llama", "gemma3", "lfm2"]
# The turns of a prompt, the chosen answer and the rejected one.
PAIRS = [
    (["What is the colour of the sky?"], "The sky is blue.", "The sky is a plum."),
    (["Name a fruit.", "A pear.", "And another?"], "A plum.", "The sky, or a crème brûlée if you must."),
    (["2 + 2"], "The sum is 4", "5"),
]

Row = dict[str, Any]


def pair_rows() -> list[Row]:
    def turns(texts: list[str], first: int) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts, first)]

    return [
        {"prompt": turns(prompt, 0), "chosen": turns([chosen], 1), "rejected": turns([rejected], 1)}
        for prompt, chosen, rejected in PAIRS
    ]


def marked_rows() -> list[Row]:
    """The second pair's rejected answer, and the others' chosen ones."""
    sides = ["chosen", "rejected", "chosen"]
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row, side in zip(pair_rows(), sides, strict=True)
    ]


class TemplateTokens:
    """Keeps the trainers of ORPO and SimPO from adding a stop token after the template's own."""

    processing_class: Any

    def tokenize_row(self, feature: Row, model: Any = None) -> Row:
        prompt = self.processing_class(feature["prompt"], add_special_tokens=False).input_ids
        row = {"prompt_input_ids": prompt, "prompt_attention_mask": [1] * len(prompt)}
        for side in ("chosen", "rejected"):
            ids = self.processing_class(feature["prompt"] + feature[side], add_special_tokens=False).input_ids
            row[f"{side}_input_ids"] = ids
            row[f"{side}_attention_mask"] = [1] * len(ids)
            row[f"{side}_labels"] = [-100] * len(prompt) + ids[len(prompt) :]
        return row


class FirstGradients(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.gradients: dict[str, torch.Tensor] = {}

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if not self.gradients:
            named = [(name, weights.grad) for name, weights in model.named_parameters() if weights.grad is not None]
            self.gradients = {
                name.removeprefix("base_model.model.").replace(".default", ""): gradient.clone()
                for name, gradient in named
            }


def six_updates(
    name: str, case: str, trainer_class: Any, config_class: Any, **settings: Any
) -> dict[str, torch.Tensor]:
    """The first gradients, and each update's loss and rewards, starting from the model's stored adapter."""
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "llama", pad_token="<|end|>")
    rows = marked_rows() if case == "kto" else pair_rows()
    model = PeftModel.from_pretrained(load(name), FIXTURES / f"{name}-adapter", is_trainable=True)
    # Unless they are given the base, these trainers take the adapter as it starts for the reference.
    reference = {"ref_model": load(name)} if case in ("dpo-base", "kto") else {}
    if case == "kto":
        # TRL's shuffle gives each of these prompts the next row's answer, as tightfit does. That cuts the two together
        # to the length of the longest row.
        settings["max_length"] = max(len(encode(tokenizer, row["prompt"] + row["completion"])[0]) for row in rows)
    first = FirstGradients()
    with tempfile.TemporaryDirectory() as folder:
        config = config_class(
            folder,
            max_steps=6,
            per_device_train_batch_size=len(rows),
            train_sampling_strategy="sequential",
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            max_grad_norm=0.0,
            activation_checkpointing=False,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            **settings,
        )
        data = Dataset.from_list(rows)
        trainer = trainer_class(
            model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[first], **reference
        )
        trainer.train()
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    figures = {
        key: torch.tensor([entry[key] for entry in log]) for key in ("loss", "rewards/chosen", "rewards/rejected")
    }
    return {f"{case}.{key}": values for key, values in (first.gradients | figures).items()}


def objectives() -> None:
    for file, rows in {"pairs.jsonl": pair_rows(), "marked.jsonl": marked_rows()}.items():
        (FIXTURES / file).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    orpo = type("Orpo", (TemplateTokens, ORPOTrainer), {})
    simpo = type("Simpo", (TemplateTokens, CPOTrainer), {})
    simpo_settings = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.5, "simpo_gamma": 0.7, "label_smoothing": 0.1}
    for name in MODELS:
        expected = six_updates(name, "dpo", DPOTrainer, DPOConfig, beta=0.1)
        expected |= six_updates(name, "dpo-base", DPOTrainer, DPOConfig, beta=0.05)
        expected |= six_updates(name, "orpo", orpo, ORPOConfig, beta=0.3)
        expected |= six_updates(name, "simpo", simpo, CPOConfig, **simpo_settings)
        expected |= six_updates(
            name, "kto", KTOTrainer, KTOConfig, beta=0.05, desirable_weight=0.8, undesirable_weight=1.7
        )
        save(expected, f"{name}-ranked-expected.safetensors")


def label_metrics() -> None:
    """Random answers, some of which are no label, or a label that no row has."""
    draw = random.Random(0)
    cases = []
    for rows, share_right in ((7, 0.0), (40, 0.6), (12, 1.0)):
        expected = ["b", *draw.choices("aaabc", k=rows - 1)]
        given = [label if draw.random() < share_right else draw.choice("acdx") for label in expected]
        present = sorted(set(expected))
        pairs = list(zip(expected, given, strict=True))
        interval = binomtest(sum(one == other for one, other in pairs), rows).proportion_ci(method="wilson")
        shown = [(one, "(no label)" if other == "x" else other) for one, other in pairs]
        cases.append(
            {
                "labels": list("abcd"),
                "answers": pairs,
                "exact_match": accuracy_score(expected, given),
                "macro_f1": f1_score(expected, given, labels=present, average="macro"),
                "recall": dict(zip(present, recall_score(expected, given, labels=present, average=None), strict=True)),
                "interval": [interval.low, interval.high],
                "confusion": {label: Counter(other for one, other in shown if one == label) for label in present},
            }
        )
    (FIXTURES / "label-metrics.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    objectives()
    label_metrics()
