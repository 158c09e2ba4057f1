//! The speed of whole training runs, against PEFT's.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::rounds::{Results, run_in_rounds};
use super::{MODEL, Options, machine};
use crate::measure::{compare_rates, median, print_headings};
use crate::peers::{self, tightfit};

/// A token takes one multiply-add for each parameter in the forward pass, and one in the backward pass.
const FLOP_PER_PARAMETER: f64 = 4.0;
/// The name and the flags of each of our runs. The others are compared with the first.
const OUR_RUNS: [(&str, &str); 6] = [
    ("QLoRA", "--method qlora"),
    ("QLoRA, one thread", "--method qlora --threads 1"),
    ("QLoRA, `--budget 256MiB`", "--method qlora --budget 256MiB"),
    ("QLoRA, `--budget 200MB`", "--method qlora --budget 200MB"),
    ("DoRA on NF4", "--method dora --quant nf4"),
    ("LoRA on bf16", "--method lora"),
];
/// The flags that make our runs the same job as `tools/finetune.py`.
const COMMON_FLAGS: &str = "--lr 2e-4 --schedule constant --warmup-steps 0 --no-shuffle --no-checkpoints --overwrite";
/// The name of each of PEFT's runs, and its method in `tools/finetune.py`.
pub const PEFT_RUNS: [(&str, &str); 2] = [("PEFT, QLoRA", "qlora"), ("PEFT, LoRA on f32", "lora")];
const ROWS_PER_STEP: usize = 4;

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    let data = training_data(options, folder)?;
    let mut commands = Vec::new();
    for (_, flags) in OUR_RUNS {
        let mut command = tightfit(&format!("train {MODEL} {flags} --steps {} {COMMON_FLAGS}", options.steps))?;
        command.arg("--data").arg(&data).arg("--out").arg(folder.join("adapter"));
        commands.push(command);
    }
    if options.peers {
        for (_, method) in PEFT_RUNS {
            commands.push(python_run(method, options, &data)?);
        }
    }
    let peak_before = machine::median_peak_gflops(21);
    let results = run_in_rounds(options.rounds, &mut commands)?;
    let peak_after = machine::median_peak_gflops(21);
    print_table(&results)?;

    let qlora = &results[0];
    let parameters = qlora.numbers("/plan/params")?[0];
    let gflops = median(&qlora.tokens_per_second()?) * FLOP_PER_PARAMETER * parameters / 1e9;
    let percent_of_peak = 100.0 * gflops / peak_before.max(peak_after);
    println!(
        "\nAt {FLOP_PER_PARAMETER} FLOP a parameter and token, QLoRA comes to {gflops:.0} GFLOP/s: \
         {percent_of_peak:.0}% of the peak."
    );
    println!("Its first step begins after {:.2} s.", median(&qlora.numbers("/seconds_before_first_step")?));
    Ok(())
}

/// `results` are those of our runs, followed by those of PEFT's if they ran.
fn print_table(results: &[Results]) -> Result<()> {
    let our_qlora = results[0].tokens_per_second()?;
    let peft_qlora = results.get(OUR_RUNS.len());
    println!();
    print_headings(&[
        "Training",
        "Tokens/s",
        "Peak RSS, MB",
        "QLoRA's rate against it",
        "Its rate against PEFT's QLoRA",
    ]);
    for ((name, _), results) in OUR_RUNS.iter().chain(&PEFT_RUNS).zip(results) {
        let rates = results.tokens_per_second()?;
        let against_peft = match peft_qlora {
            Some(peft) => compare_rates(&rates, &peft.tokens_per_second()?),
            None => String::new(),
        };
        let qlora_against_it = compare_rates(&our_qlora, &rates);
        let peak = results.peak_megabytes()?;
        println!("| {name} | {:.0} | {peak:.0} | {qlora_against_it} | {against_peft} |", median(&rates));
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
fn write_sums(path: &Path, rows: usize) -> Result<()> {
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
