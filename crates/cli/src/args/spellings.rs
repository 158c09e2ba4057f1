//! What other tools call our options. The nearest spelling would often be another option altogether.

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// Ours, and those of transformers, TRL, axolotl, LLaMA-Factory and mlx-lm.
const OTHER_NAMES: &[(&str, &[&str])] = &[
    ("rank", &["r", "lora-r", "lora-rank"]),
    ("alpha", &["lora-alpha"]),
    ("dropout", &["lora-dropout"]),
    ("targets", &["target-modules", "lora-target", "lora-target-modules"]),
    ("layers", &["num-layers", "lora-layers"]),
    ("rslora", &["use-rslora"]),
    ("lr", &["learning-rate"]),
    ("schedule", &["lr-scheduler", "lr-scheduler-type"]),
    ("epochs", &["num-epochs", "num-train-epochs"]),
    ("steps", &["max-steps", "iters"]),
    ("seq-len", &["max-length", "max-seq-length", "max-seq-len", "sequence-len", "cutoff-len"]),
    ("micro-batch", &["per-device-train-batch-size", "micro-batch-size"]),
    ("checkpointing", &["gradient-checkpointing", "grad-checkpoint"]),
    ("optimizer", &["optim"]),
    ("data", &["dataset", "dataset-name", "train-file"]),
    ("eval-split", &["val-size", "val-set-size"]),
    ("eval-every", &["eval-steps"]),
    ("save-every", &["save-steps"]),
    ("out", &["output", "output-dir"]),
    ("resume", &["resume-from-checkpoint"]),
    ("max-tokens", &["max-new-tokens"]),
];

/// Our option for what another tool calls `name`. Neither has its leading dashes.
pub fn our_name(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase().replace('_', "-");
    OTHER_NAMES.iter().find(|(_, others)| others.contains(&name.as_str())).map(|(ours, _)| *ours)
}

/// The error with the right suggestion, if it is about another tool's option.
pub fn with_our_name(mut error: clap::Error) -> clap::Error {
    if error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(given)) = error.get(ContextKind::InvalidArg)
        && let Some(ours) = our_name(given.trim_start_matches('-'))
    {
        error.insert(ContextKind::SuggestedArg, ContextValue::String(format!("--{ours}")));
        // These were written around the nearest spelling.
        error.remove(ContextKind::Suggested);
        error.remove(ContextKind::Usage);
    }
    error
}
