//! The speed of whole training runs, against PEFT's.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use tightfit_quant_core::{Isa, Precision};

use super::rounds::{Results, run_in_rounds};
use super::{MODEL, Options};
use crate::measure::{compare_rates, median, print_headings};
use crate::peers::{self, tightfit};

/// The name and the flags of each of our runs, after QLoRA in each precision.
const OTHER_RUNS: [(&str, &str); 5] = [
    ("QLoRA, one thread", "--method qlora --threads 1"),
    ("QLoRA, `--budget 200MB`", "--method qlora --budget 200MB"),
    ("QLoRA, `--budget 100MB`", "--method qlora --budget 100MB"),
    ("DoRA on NF4", "--method dora --quant nf4"),
    ("LoRA on bf16", "--method lora"),
];
/// The flags that make our runs the same job as `tools/finetune.py`.
const COMMON_FLAGS: &str = "--lr 2e-4 --schedule constant --warmup-steps 0 --no-shuffle --no-checkpoints --overwrite";
/// The name of each of PEFT's runs, and its method in `tools/finetune.py`.
pub const PEFT_RUNS: [(&str, &str); 2] = [("PEFT, QLoRA", "qlora"), ("PEFT, LoRA on f32", "lora")];
pub const ROWS_PER_STEP: usize = 4;

/// QLoRA in each precision that this CPU has, with f32 first: the name and the flags of each.
fn qlora_runs() -> Vec<(String, String)> {
    let run = |precision| (format!("QLoRA in {precision}"), format!("--method qlora --precision {precision}"));
    Isa::current().precisions().map(run).collect()
}

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    let data = training_data(options, folder)?;
    let mut runs = qlora_runs();
    runs.extend(OTHER_RUNS.map(|(name, flags)| (name.into(), flags.into())));
    let (mut names, mut commands) = (Vec::new(), Vec::new());
    for (name, flags) in runs {
        names.push(name);
        commands.push(our_run(MODEL.as_ref(), &flags, options, &data, folder)?);
    }
    let our_runs = commands.len();
    if options.peers {
        for (name, method) in PEFT_RUNS {
            names.push(name.into());
            commands.push(python_run(method, options, &data)?);
        }
        if Isa::current().require(Precision::Bf16).is_ok() {
            names.push("PEFT, QLoRA in bf16".into());
            commands.push(python_run("qlora", options, &data)?);
            commands.last_mut().expect("it was just added").args(["--dtype", "bf16"]);
        }
    }
    let results = run_in_rounds(options.rounds, &mut commands)?;

    let mut peft_qlora = Vec::new();
    for (name, results) in names.iter().zip(&results).skip(our_runs) {
        if name.contains("QLoRA") {
            peft_qlora.push(results.tokens_per_second()?);
        }
    }
    let fastest_peft = peft_qlora.into_iter().max_by(|a, b| median(a).total_cmp(&median(b)));
    print_table(&names, &results, fastest_peft.as_deref())?;
    println!("\nThe first step begins after {:.2} s.", median(&results[0].numbers("/seconds_before_first_step")?));
    Ok(())
}

/// Times QLoRA in each precision on `model`, which has rows of its own.
pub fn compare_precisions(model: &Path, options: &Options, folder: &Path) -> Result<()> {
    let (mut names, mut commands) = (Vec::new(), Vec::new());
    for (name, flags) in qlora_runs() {
        names.push(name);
        commands.push(our_run(model, &format!("{flags} --batch-size 1"), options, &model.join("rows.jsonl"), folder)?);
    }
    print_table(&names, &run_in_rounds(options.rounds, &mut commands)?, None)
}

pub fn our_run(model: &Path, flags: &str, options: &Options, data: &Path, folder: &Path) -> Result<Command> {
    let mut command = tightfit(&format!("train {flags} --steps {} {COMMON_FLAGS}", options.steps))?;
    command.arg(model).arg("--data").arg(data).arg("--out").arg(folder.join("adapter"));
    Ok(command)
}

/// The first of the `results` is that of QLoRA in f32.
fn print_table(names: &[String], results: &[Results], peft: Option<&[f64]>) -> Result<()> {
    let in_f32 = results[0].tokens_per_second()?;
    println!();
    print_headings(&["Training", "Tokens/s", "Peak RSS, MB", "Against QLoRA in f32", "Against PEFT's fastest QLoRA"]);
    for (name, results) in names.iter().zip(results) {
        let rates = results.tokens_per_second()?;
        let against_f32 = compare_rates(&rates, &in_f32);
        let against_peft = peft.map(|peft| compare_rates(&rates, peft)).unwrap_or_default();
        let peak = results.peak_megabytes()?;
        println!("| {name} | {:.0} | {peak:.0} | {against_f32} | {against_peft} |", median(&rates));
    }
    Ok(())
}

/// The command that trains with `method` in Python.
pub fn python_run(method: &str, options: &Options, data: &Path) -> Result<Command> {
    let mut command = peers::python("finetune.py")?;
    command.args(["--method", method, "--steps", &options.steps.to_string(), "--eval-rows", "1"]);
    command.arg("--data").arg(data).arg("--eval-data").arg(data);
    Ok(command)
}

/// The data file that the options name, or else one of made-up sums that is written into `folder`.
pub fn training_data(options: &Options, folder: &Path) -> Result<PathBuf> {
    if let Some(path) = &options.data {
        return Ok(path.clone());
    }
    let path = folder.join("sums.jsonl");
    write_sums(&path, ROWS_PER_STEP * usize::from(options.steps))?;
    Ok(path)
}

/// Writes questions that ask for a sum, with answers that work it out. They are about as long as GSM8K's rows.
pub fn write_sums(path: &Path, rows: usize) -> Result<()> {
    let mut text = String::new();
    for row in 0..rows {
        let mut question = String::new();
        let mut answer = Vec::new();
        let mut sum = 0;
        for term in 0..9 {
            let count = 10 + (row * 37 + term * 11) % 80;
            question += &format!("A crate holds {count} pears. ");
            answer.push(format!("{sum} + {count} = {}", sum + count));
            sum += count;
        }
        question += "How many are there?";
        text += &format!("{}\n", json!({"question": question, "answer": answer.join("\n")}));
    }
    Ok(std::fs::write(path, text)?)
}
