//! The output's `README.md`, as a Hugging Face model card.

use std::path::Path;

use serde_json::Value;
use tightfit_planner::{Method, Plan};

use super::run::Run;
use crate::runner::Metrics;
use crate::seal::Seal;
use crate::units::{count, counted};

pub const FILE: &str = "README.md";
/// How the first release marked and ended its cards.
const FIRST_MARK: &str = "<!-- Written by tightfit. It is left alone once this line is removed. -->";
const FIRST_END: &str = "repeats the run.\n";

/// Text that Markdown shows as it is.
fn escaped(text: &str) -> String {
    let escape = |letter: char| match letter {
        _ if letter.is_control() => " ".into(),
        _ if letter.is_ascii_punctuation() && !"-/,".contains(letter) => format!("\\{letter}"),
        _ => letter.to_string(),
    };
    text.chars().map(escape).collect()
}

/// The card with a last line that shows whether it has been edited since.
fn sealed(card: &str) -> String {
    format!("{card}{}", Seal::MARKDOWN.line(card))
}

/// Whether there is no card at `path`, or one that is as tightfit wrote it.
pub fn may_replace(path: &Path) -> bool {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    match text.rsplit_once(&Seal::MARKDOWN.prefix()) {
        Some((card, _)) => text == sealed(card),
        None => !path.exists() || text.contains(FIRST_MARK) && text.ends_with(FIRST_END),
    }
}

/// The last part of a path, so that the card does not show the user's folders.
fn last_name(path: &Path) -> String {
    let path = if path.file_name().is_some() { path.into() } else { path.canonicalize().unwrap_or_default() };
    escaped(&path.file_name().unwrap_or_default().to_string_lossy())
}

pub fn text(run: &Run<'_>, plan: &Plan, after: Option<&Metrics>) -> String {
    let is_full = plan.job.method == Method::Full;
    let library = if is_full { "transformers" } else { "peft" };
    let kind = if is_full { "A fine-tune" } else { "An adapter" };
    let (base_line, base_name) = match &run.base.folder {
        // The hub takes only its own ids as a base.
        Some(folder) => (String::new(), last_name(folder)),
        None if run.base.name.contains(':') || run.base.name.ends_with(".gguf") => {
            (String::new(), escaped(&run.base.name))
        }
        // A JSON string is a YAML one.
        None => (format!("base_model: {}\n", Value::from(run.base.name.as_str())), escaped(&run.base.name)),
    };
    let table = table(run, plan, after);
    sealed(&format!(
        "---\nlibrary_name: {library}\npipeline_tag: text-generation\n{base_line}tags: [tightfit]\n---\n\n\
         # {kind} of {base_name}\n\n| | |\n|---|---|\n{table}\n![The loss by step](loss.svg)\n\n\
         In this folder, `tightfit generate . --prompt TEXT` tries it, and `tightfit train --config train.toml --out DIR`\n\
         repeats the run.\n\n"
    ))
}

fn table(run: &Run<'_>, plan: &Plan, after: Option<&Metrics>) -> String {
    let mut table = String::new();
    let mut add_row = |name: &str, value: String| table += &format!("| {name} | {value} |\n");
    add_row("Method", format!("{}, on a base in {}", plan.job.method, plan.base_format));
    if let Some(preference) = run.setup.settings.preference {
        add_row("Objective", format!("{}, with beta {}", preference.objective, preference.beta));
    }
    add_row("Trained parameters", count(plan.trainable_params));

    let files: Vec<String> = run.setup.options.data.iter().map(|path| last_name(path)).collect();
    let tokens = counted(run.log.tokens, "token");
    let steps = counted(run.log.losses.len(), "step");
    add_row("Data", format!("{}: {tokens} in {steps}", files.join(", ")));

    if let (Some(before), Some(after)) = (&run.state.before, after) {
        let name = if run.setup.is_evaluated_on_training_rows() { "Loss on training rows" } else { "Evaluation loss" };
        let from = before.loss.unwrap_or(f64::NAN);
        let to = after.loss.unwrap_or(f64::NAN);
        add_row(name, format!("{from:.4} before, {to:.4} after step {}", after.step));
        if let [Some(from), Some(to)] = [before, after].map(|metrics| metrics.preferences?.preference_accuracy) {
            add_row("Pairs ranked right", format!("{:.1}% before, {:.1}% after", 100.0 * from, 100.0 * to));
        }
        if let (Some(before), Some(after)) = (&before.accuracy, &after.accuracy) {
            let from = 100.0 * before.exact_match;
            let to = 100.0 * after.exact_match;
            add_row("Exact match", format!("{from:.1}% before, {to:.1}% after"));
        }
    }
    table
}

#[test]
fn text_stays_text() {
    assert_eq!(escaped("a|b\n<i>[x](y)"), r"a\|b \<i\>\[x\]\(y\)");
}
