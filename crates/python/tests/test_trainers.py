"""A loaded model under transformers' `Trainer` and TRL's `SFTTrainer`, against PEFT under the same trainer."""

import pytest
import torch
from datasets import Dataset
from references import assert_near, gradients, in_peft, move_adapters
from torch.testing import assert_close
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

from tightfit.torch import AdamW4bit, from_pretrained

STEPS = 3
SETTINGS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    # Adam would turn the rounding of a gradient near zero into a whole step.
    "optim": "sgd",
    "learning_rate": 0.1,
    "activation_checkpointing": False,
    "bf16": False,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": STEPS,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
}
COMPARED = ["loss", "grad_norm", "entropy", "mean_token_accuracy", "mean_logit"]


class GradientLog(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append(gradients(model))


@pytest.fixture
def make_trainer(fixtures, rows, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(fixtures / "llama")
    tokenizer.pad_token = tokenizer.eos_token
    data = Dataset.from_list(rows)

    def make(kind, model, settings, **options):
        options |= {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer}
        if kind is SFTTrainer:
            return SFTTrainer(model, SFTConfig(tmp_path, **(SETTINGS | settings)), **options)
        arguments = TrainingArguments(tmp_path, **(SETTINGS | settings))
        return Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), **options)

    return make


def train(trainer):
    """Returns the figures that the trainer logged, and each step's gradients."""
    log = GradientLog()
    trainer.add_callback(log)
    trainer.train()
    figures = {}
    for entry in trainer.state.log_history:
        figures |= {(entry["step"], key): entry[key] for key in entry if key.removeprefix("eval_") in COMPARED}
    return figures, log.steps


def mean_logit(prediction):
    return {"mean_logit": float(prediction.predictions[prediction.label_ids >= 0].mean())}


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {}, {}),
        ("gpt2", {}, {}),
        ("gemma3", {"activation_checkpointing": True}, {}),
        ("llama", {"label_smoothing_factor": 0.1}, {}),
        ("llama", {}, {"compute_metrics": mean_logit}),
    ],
)
def test_losses_metrics_and_gradients_are_those_of_peft(fixtures, make_trainer, kind, family, settings, options):
    model = move_adapters(from_pretrained(fixtures / family))
    reference = in_peft(model, fixtures / family)
    figures, steps = train(make_trainer(kind, model, settings, **options))
    their_figures, their_steps = train(make_trainer(kind, reference, settings, **options))
    assert {(STEPS, "loss"), (STEPS, "eval_loss")} <= figures.keys()
    assert ((STEPS, "mean_token_accuracy") in figures) == (kind is SFTTrainer)
    assert ((STEPS, "eval_mean_logit") in figures) == bool(options)
    assert_close(figures, their_figures, rtol=1e-4, atol=1e-6)
    assert len(steps) == STEPS
    for ours, theirs in zip(steps, their_steps, strict=True):
        assert_near(ours, theirs)


def test_trainer_computes_no_logits_in_training_or_evaluation(fixtures, make_trainer):
    model = from_pretrained(fixtures / "llama")
    outputs = []
    model.register_forward_hook(lambda module, _, output: outputs.append((module.training, output.logits)))
    make_trainer(Trainer, model, {"bf16": True}).train()
    assert {training for training, _ in outputs} == {True, False}
    assert all(logits.recipe.values is None for _, logits in outputs)
    assert model.is_activation_checkpointing


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_a_run_in_low_precision_learns_and_resumes(fixtures, make_trainer, tmp_path, kind):
    def run(checkpoint=None):
        torch.manual_seed(0)
        model = from_pretrained(fixtures / "llama", precision="int8", saved_dtype=torch.bfloat16)
        model.lm_head.requires_grad_()
        settings = {"max_steps": 2 * STEPS, "save_strategy": "steps", "save_steps": STEPS, "bf16": True}
        trainer = make_trainer(kind, model, settings, optimizer_cls_and_kwargs=(AdamW4bit, {"lr": 0.01}))
        before = trainer.evaluate()["eval_loss"]
        trainer.train(checkpoint)
        assert trainer.evaluate()["eval_loss"] < 0.8 * before
        return model.state_dict()

    whole = run()
    assert_close(run(str(tmp_path / f"checkpoint-{STEPS}")), whole, rtol=0, atol=0)
