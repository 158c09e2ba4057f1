//! The output's `README.md`, as a Hugging Face model card.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tightfit_planner::{Method, Plan};
use xxhash_rust::xxh3::xxh3_64;

use super::run::{Marks, Run};
use crate::terminal::{count, counted};

pub const FILE: &str = "README.md";
/// The start of the last line. A hash of all before that line follows.
const SEAL: &str = "<!-- Once it is edited, tightfit leaves this file alone. It has the hash ";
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

fn sealed(card: &str) -> String {
    format!("{card}{SEAL}{:016x} -->\n", xxh3_64(card.as_bytes()))
}

/// Whether there is none at `path`, or one that is as tightfit wrote it.
pub fn may_replace(path: &Path) -> bool {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    match text.rsplit_once(SEAL) {
        Some((card, _)) => text == sealed(card),
        None => !path.exists() || text.contains(FIRST_MARK) && text.ends_with(FIRST_END),
    }
}

pub fn text(run: &Run<'_>, plan: &Plan, data: &[PathBuf], after: Option<&Marks>) -> String {
    let (library, kind) =
        if plan.job.method == Method::Full { ("transformers", "A fine-tune") } else { ("peft", "An adapter") };
    // The hub takes only its own ids as a base. A JSON string is a YAML one.
    let base = run.base.folder.is_none().then(|| format!("base_model: {}\n", Value::from(&*run.base.name)));
    let name = |path: &Path| {
        let path = if path.file_name().is_some() { path.into() } else { path.canonicalize().unwrap_or_default() };
        escaped(&path.file_name().unwrap_or_default().to_string_lossy())
    };
    let data: Vec<String> = data.iter().map(|path| name(path)).collect();
    let mut rows = vec![
        ("Method", format!("{}, on a base in {}", plan.job.method, plan.base_format)),
        ("Trained parameters", count(plan.trainable_params)),
        (
            "Data",
            format!(
                "{}: {} in {}",
                data.join(", "),
                counted(run.journal.tokens, "token"),
                counted(run.journal.losses.len(), "step")
            ),
        ),
    ];
    if let Some((before, after)) = run.notes.before.as_ref().zip(after) {
        let [from, to] = [before, after].map(|marks| marks.loss.unwrap_or(f64::NAN));
        rows.push((run.loss_name, format!("{from:.4} before, {to:.4} after step {}", after.step)));
        let shares = before
            .accuracy
            .as_ref()
            .zip(after.accuracy.as_ref())
            .map(|(from, to)| [from, to].map(|marks| 100.0 * marks.exact_match));
        rows.extend(shares.map(|[from, to]| ("Exact match", format!("{from:.1}% before, {to:.1}% after"))));
    }
    let table: String = rows.iter().map(|(name, value)| format!("| {name} | {value} |\n")).collect();
    let shown_base = run.base.folder.as_deref().map_or_else(|| escaped(&run.base.name), name);
    sealed(&format!(
        "---\nlibrary_name: {library}\npipeline_tag: text-generation\n{}tags: [tightfit]\n---\n\n\
         # {kind} of {shown_base}\n\n| | |\n|---|---|\n{table}\n![The loss by step](loss.svg)\n\n\
         In this folder, `tightfit generate . --prompt TEXT` tries it, and `tightfit train --config train.toml --out DIR`\n\
         repeats the run.\n\n",
        base.unwrap_or_default()
    ))
}

#[test]
fn text_stays_text() {
    assert_eq!(escaped("a|b\n<i>[x](y)"), r"a\|b \<i\>\[x\]\(y\)");
}
