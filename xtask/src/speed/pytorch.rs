//! The Python package inside PyTorch, against torchao, bitsandbytes and PEFT.

use std::path::Path;

use anyhow::Result;

use super::Options;
use super::rounds::{Results, run_in_rounds};
use super::training::{PEFT_RUNS, python_run, training_data};
use crate::measure::{compare_rates, median, print_headings};
use crate::{peers, python};

/// The name of each training run, and its method in `tools/finetune.py`. Ours is the first.
const TRAINING_RUNS: [(&str, &str); 3] = [("tightfit's layers", "tightfit"), PEFT_RUNS[0], PEFT_RUNS[1]];
/// The name of each optimizer, and the place of its rate in the output of `tools/rates.py`. Ours is the first.
const OPTIMIZERS: [(&str, &str); 3] = [
    ("tightfit's AdamW4bit", "/adamw4_tightfit_melem_s"),
    ("torchao's AdamW4bit", "/adamw4_torchao_melem_s"),
    ("Fused AdamW", "/adamw32_fused_melem_s"),
];

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    python::install_wheel()?;
    let data = training_data(options, folder)?;
    let mut commands = Vec::new();
    for (_, method) in TRAINING_RUNS {
        commands.push(python_run(method, options, &data)?);
    }
    let mut time_optimizers = peers::python("rates.py")?;
    time_optimizers.arg("--with-tightfit");
    commands.push(time_optimizers);

    let results = run_in_rounds(options.rounds, &mut commands)?;
    let (optimizers, training) = results.split_last().expect("there are commands");
    print_training(training)?;
    print_optimizers(optimizers)
}

fn print_training(results: &[Results]) -> Result<()> {
    let ours = results[0].tokens_per_second()?;
    println!();
    print_headings(&["Training in transformers", "Tokens/s", "Peak RSS, MB", "Ours against it"]);
    for ((name, _), results) in TRAINING_RUNS.iter().zip(results) {
        let rates = results.tokens_per_second()?;
        let peak = results.peak_megabytes()?;
        println!("| {name} | {:.0} | {peak:.0} | {} |", median(&rates), compare_rates(&ours, &rates));
    }
    Ok(())
}

fn print_optimizers(results: &Results) -> Result<()> {
    let (_, our_pointer) = OPTIMIZERS[0];
    let ours = results.numbers(our_pointer)?;
    println!();
    print_headings(&["Optimizer", "Million weights a second", "Ours against it"]);
    for (name, pointer) in OPTIMIZERS {
        let rates = results.numbers(pointer)?;
        println!("| {name} | {:.0} | {} |", median(&rates), compare_rates(&ours, &rates));
    }
    Ok(())
}
