//! `tightfit export`, and the commands that run what it wrote.

use std::path::Path;

use anyhow::Result;
use serde_json::json;
use tightfit_planner::{Grouping, Quantization, Symmetry};
use tightfit_trainer::options::ExportOptions;
use tightfit_trainer::{AdapterBase, ExportOutcome, PromptStyle};

use super::Console;
use crate::terminal::{print, shell_word};

/// The longest name that is suggested for Ollama.
const MOST_NAME_LETTERS: usize = 60;

pub fn run(options: &ExportOptions, console: &Console<'_>) -> Result<()> {
    let outcome = console.runner().export(options)?;
    let out = outcome.out.display();
    let (title, commands) = match (outcome.floats, &outcome.adapter_base) {
        (Some(floats), _) => (format!("{out} is a model in {floats} that transformers and tightfit load"), Vec::new()),
        (None, None) => (format!("{out} is written. Run it with"), model_commands(&outcome)),
        (None, Some(AdapterBase { file: Some(file), adapter, .. })) => {
            (format!("{out} is written. Run it on its base with"), commands_on_file(&outcome, file, adapter))
        }
        (None, Some(base)) => (
            format!("{out} is written. It belongs on the base as it was in training:"),
            adapter_commands(&outcome, base),
        ),
    };
    if console.json {
        let mut object = json!(outcome);
        object["commands"] = json!(commands);
        return print(object);
    }
    print(title)?;
    commands.iter().try_for_each(|command| print(format!("  {command}")))
}

fn model_commands(outcome: &ExportOutcome) -> Vec<String> {
    [llama_command(&outcome.prompt_style, &shell_word(&outcome.out))]
        .into_iter()
        .chain(ollama_command(outcome))
        .collect()
}

/// The commands for an adapter whose `base` is a GGUF file. That may have another chat template than the one in `folder`.
fn commands_on_file(outcome: &ExportOutcome, base: &Path, folder: &Path) -> Vec<String> {
    let mut command =
        llama_command(&outcome.prompt_style, &format!("{} --lora {}", shell_word(base), shell_word(&outcome.out)));
    let template = folder.join("chat_template.jinja");
    if outcome.prompt_style.is_chat && template.exists() {
        command += &format!(" --chat-template-file {}", shell_word(template));
    }
    [command].into_iter().chain(ollama_command(outcome)).collect()
}

fn ollama_command(outcome: &ExportOutcome) -> Option<String> {
    let name = ollama_name(&outcome.out);
    Some(format!("ollama create {name} -f {} && ollama run {name}", shell_word(outcome.modelfile.as_ref()?)))
}

fn adapter_commands(outcome: &ExportOutcome, base: &AdapterBase) -> Vec<String> {
    let base_file = shell_word(outcome.out.with_file_name("base.gguf"));
    let export_base = format!(
        "tightfit export {}{} --adapter {} --no-merge --to gguf --out {base_file}",
        shell_word(&base.model),
        quantization_flags(base.quantization),
        shell_word(&base.adapter)
    );
    let files = format!("{base_file} --lora {}", shell_word(&outcome.out));
    vec![export_base, llama_command(&outcome.prompt_style, &files)]
}

fn llama_command(style: &PromptStyle, files: &str) -> String {
    if !style.is_chat {
        return format!("llama-completion -m {files} --temp 0 -p 'Once upon a time'");
    }
    let mut command = format!("llama-cli -m {files} --jinja --temp 0");
    if style.opens_thoughts {
        // Otherwise an answer that was trained without thoughts would be shown as thoughts.
        command += " --reasoning-format none";
    }
    if let Some(system) = style.system.as_deref().filter(|system| !system.is_empty()) {
        if system.contains('\\') {
            command += " --no-escape";
        }
        command += &format!(" --system-prompt {}", shell_word(system));
    }
    command
}

/// The file's name, in the characters that Ollama allows.
fn ollama_name(model: &Path) -> String {
    let stem = model.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let allowed = stem.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' });
    let name: String = allowed.take(MOST_NAME_LETTERS).collect();
    match name.trim_matches('-') {
        "" => "model".into(),
        name => name.into(),
    }
}

/// The flags that ask for this base, each after a space.
fn quantization_flags(quantization: Quantization) -> String {
    let mut flags = String::new();
    if let Some(quant) = quantization.quant {
        flags += &format!(" --quant {quant}");
    }
    match quantization.block_size {
        Some(Grouping::Block(size)) => flags += &format!(" --block-size {size}"),
        Some(named) => flags += &format!(" --block-size {named:?}").to_lowercase(),
        None => {}
    }
    match quantization.symmetry {
        Some(Symmetry::ZeroPoint) => flags += " --symmetry zero-point",
        Some(named) => flags += &format!(" --symmetry {named:?}").to_lowercase(),
        None => {}
    }
    if quantization.no_double_quant {
        flags += " --no-double-quant";
    }
    flags
}
