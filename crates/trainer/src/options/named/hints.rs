//! What to suggest for an option that we do not have.

use super::{Field, normalized};

/// Our options, each with what transformers, TRL, axolotl, LLaMA-Factory and mlx-lm call it.
const OTHER_TOOLS_NAMES: &[(&str, &[&str])] = &[
    ("rank", &["r", "lora_r", "lora_rank"]),
    ("alpha", &["lora_alpha"]),
    ("dropout", &["lora_dropout"]),
    ("targets", &["target_modules", "lora_target", "lora_target_modules"]),
    ("layers", &["num_layers", "lora_layers"]),
    ("rslora", &["use_rslora"]),
    ("lr", &["learning_rate"]),
    ("schedule", &["lr_scheduler", "lr_scheduler_type"]),
    ("epochs", &["num_epochs", "num_train_epochs"]),
    ("steps", &["max_steps", "iters"]),
    ("seq_len", &["max_length", "max_seq_length", "max_seq_len", "sequence_len", "cutoff_len"]),
    ("micro_batch", &["per_device_train_batch_size", "micro_batch_size"]),
    ("checkpointing", &["gradient_checkpointing", "grad_checkpoint"]),
    ("optimizer", &["optim"]),
    ("data", &["dataset", "dataset_name", "train_file"]),
    ("eval_split", &["val_size", "val_set_size"]),
    ("eval_every", &["eval_steps"]),
    ("save_every", &["save_steps"]),
    ("out", &["output", "output_dir"]),
    ("resume", &["resume_from_checkpoint"]),
    ("objective", &["loss_type", "pref_loss", "rl"]),
    ("beta", &["pref_beta", "dpo_beta", "rl_beta"]),
    ("subset", &["dataset_config"]),
    ("split", &["dataset_train_split"]),
    ("max_tokens", &["max_new_tokens"]),
];

/// The least Jaro similarity at which a name is taken for a misspelling of another.
const LEAST_SIMILARITY: f64 = 0.8;

/// The option that an unknown key may have meant.
pub enum Hint {
    /// The key is another tool's name for this option.
    OurName(&'static str),
    /// The key is spelled much like this option.
    Similar(&'static str),
}

/// Our name for the option that another tool calls `key`, which may be written with dashes or underscores.
pub fn our_name_for(key: &str) -> Option<&'static str> {
    let name = normalized(key);
    OTHER_TOOLS_NAMES.iter().find(|(_, others)| others.contains(&name.as_str())).map(|(ours, _)| *ours)
}

/// Another tool's name comes first, as the nearest spelling of it is often a different option altogether.
pub fn hint(fields: &[Field<'_>], key: &str) -> Option<Hint> {
    if let Some(ours) = our_name_for(key) {
        return fields.iter().any(|field| field.name == ours).then_some(Hint::OurName(ours));
    }
    let name = normalized(key);
    let similarity = |other: &str| strsim::jaro(&name, other);
    let others = fields.iter().map(|field| field.name).filter(|other| *other != name);
    let nearest = others.max_by(|a, b| similarity(a).total_cmp(&similarity(b)))?;
    (similarity(nearest) >= LEAST_SIMILARITY).then_some(Hint::Similar(nearest))
}
