"""The options of each job, for editors and type checkers. `tightfit help COMMAND` says what each one does.

`None` leaves an option at its default, and a flag such as `no_shuffle` may also be given as its opposite, `shuffle`.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Literal, TypedDict

from ._packed import Precision, Quant, Symmetry

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Size = int | str
"""A number of bytes, or text such as "8GB"."""


class _Machine(TypedDict, total=False):
    budget: Size | None
    threads: int | None


class _Running(TypedDict, total=False):
    streaming: bool | Literal["auto", "on", "off"] | None
    precision: Precision | Literal["f16", "auto"] | None
    gpu_budget: Size | None


class _Placed(TypedDict, total=False):
    device: Literal["cpu", "gpu", "auto"] | int | None


class _Quantization(TypedDict, total=False):
    quant: Quant | Literal["none"] | None
    block_size: int | Literal["channel", "tensor"] | None
    symmetry: Symmetry | None
    no_double_quant: bool
    double_quant: bool


class _Base(_Quantization, total=False):
    dtype: Literal["stored", "f32", "f16", "bf16"] | None


class _Revision(TypedDict, total=False):
    revision: str | None


class _Model(_Revision, total=False):
    adapter: Path | None
    allow_other_base: bool


class _Prompting(TypedDict, total=False):
    system: str | None
    special_tokens: Literal["text", "control"] | None
    template_option: Mapping[str, object] | str | Iterable[str] | None
    chat_template: Path | None


class _Reading(_Prompting, total=False):
    prompt_field: str | None
    prompt_template: str | None
    response_field: str | None
    skip_bad_rows: bool
    encoding: str | None
    split: str | None
    subset: str | None


class _Objective(TypedDict, total=False):
    objective: Literal["sft", "dpo", "orpo", "simpo", "kto"] | None
    beta: float | None
    reference: Literal["start", "base"] | None
    simpo_gamma: float | None
    label_smoothing: float | None
    desirable_weight: float | None
    undesirable_weight: float | None


class _Accuracy(TypedDict, total=False):
    accuracy: bool
    no_accuracy: bool
    answer_pattern: str | None
    max_tokens: int | None


class _Job(_Objective, _Base, _Machine, _Running, total=False):
    method: Literal["auto", "lora", "qlora", "dora", "full"] | None
    alpha: float | None
    targets: str | Iterable[str] | None
    rank_pattern: Mapping[str, int] | str | None
    alpha_pattern: Mapping[str, float] | str | None
    rslora: bool
    dropout: float | None
    loftq: bool
    layers: int | None
    modules_to_save: str | Iterable[str] | None
    new_tokens: str | Iterable[str] | None
    optimizer: Literal["adamw4", "adamw8", "adamw32"] | None
    batch_size: int | None
    checkpointing: bool


class PlanOptions(_Job, _Revision, total=False):
    """The options of `plan`. Lists of ranks, micro-batches and lengths are compared in every combination."""

    rank: int | Iterable[int] | None
    micro_batch: int | Iterable[int] | None
    seq_len: int | Iterable[int] | None
    inference: bool
    runtime: Literal["tightfit", "pytorch", "mlx"] | None
    device: str | int | None
    gpus: int | None
    sharding: Literal["ddp", "zero1", "zero2", "zero3", "fsdp"] | None
    no_upcast: bool
    upcast: bool
    bits: int | None


class TrainOptions(_Job, _Accuracy, _Placed, _Model, _Reading, total=False):
    """The options of `train`."""

    config: Path | None
    overwrite: bool
    resume: bool
    dry_run: bool
    rank: int | None
    micro_batch: int | None
    seq_len: int | None
    steps: int | None
    epochs: float | None
    lr: float | None
    lora_plus: float | None
    schedule: Literal["constant", "linear", "cosine"] | None
    warmup_steps: int | None
    weight_decay: float | None
    max_grad_norm: float | None
    seed: int | None
    no_shuffle: bool
    shuffle: bool
    allow_no_stop: bool
    eval_data: Paths | None
    eval_rows: int | None
    eval_split: float | str | None
    eval_precision: Precision | Literal["f16", "auto"] | None
    eval_every: int | None
    keep_best: bool
    predictions: Path | None
    save_every: int | None
    save_minutes: float | None
    no_checkpoints: bool
    checkpoints: bool


class EvalOptions(_Objective, _Accuracy, _Model, _Base, _Machine, _Running, _Placed, _Reading, total=False):
    """The options of `evaluate`."""

    held_out: bool
    save_rows: Path | None
    overwrite: bool
    eval_rows: int | None
    seq_len: int | None
    others: Paths | None
    out: Path | None


class GenerateOptions(_Model, _Base, _Machine, _Running, _Placed, _Reading, total=False):
    """The options of `generate`."""

    data: Paths | None
    out: Path | None
    batch_size: int | None
    overwrite: bool
    raw: bool
    chat: bool
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None


class ExportOptions(_Model, _Quantization, _Machine, _Prompting, total=False):
    """The options of `export`."""

    overwrite: bool
    to: Literal["merged", "gguf", "gguf-adapter"] | None
    dtype: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None
    no_modelfile: bool
    modelfile: bool
    no_merge: bool
    merge: bool


class QuantizeOptions(_Revision, _Base, _Machine, _Reading, total=False):
    """The options of `quantize` for a model."""

    overwrite: bool
    calibrate: Path | None
    calibration_tokens: int | None
    seq_len: int | None
