//! The Python package inside PyTorch, against torchao, bitsandbytes and PEFT.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tightfit_quant_core::{Isa, Precision};

use super::Options;
use super::rounds::{Results, run_in_rounds};
use super::training::{python_run, training_data};
use crate::measure::{compare_rates, median, print_headings, ratio};
use crate::{peers, python};

/// How glibc's allocator is set up for a run.
#[derive(Clone, Copy, PartialEq)]
enum Allocator {
    Default,
    /// It keeps freed memory, which is faster and may take more.
    Tuned,
}

/// A run of `tools/finetune.py`.
#[derive(Clone, Copy)]
struct TrainingRun {
    name: &'static str,
    method: &'static str,
    flags: &'static str,
    allocator: Allocator,
}

impl TrainingRun {
    const fn ours(name: &'static str, flags: &'static str) -> Self {
        Self { name, method: "tightfit", flags, allocator: Allocator::Default }
    }

    const fn peft(name: &'static str, flags: &'static str, allocator: Allocator) -> Self {
        Self { name, method: "qlora", flags, allocator }
    }

    fn command(self, options: &Options, data: &Path) -> Result<Command> {
        let mut command = python_run(self.method, options, data)?;
        command.args(self.flags.split_whitespace());
        if self.allocator == Allocator::Default {
            for (name, _) in peers::TUNED_ALLOCATOR {
                command.env_remove(name);
            }
        }
        Ok(command)
    }
}

/// The first run is the one that the others are compared with. PEFT's go from its fastest settings to its smallest.
const TRAINING_RUNS: [TrainingRun; 8] = [
    TrainingRun::ours("`tightfit.torch`", ""),
    TrainingRun::ours("`tightfit.torch` in int8, saving bf16", "--precision int8 --saved-dtype bf16"),
    TrainingRun::ours("`tightfit.torch` under `Trainer`", "--loop trainer"),
    TrainingRun::ours("`tightfit.torch` under `SFTTrainer`", "--loop sft"),
    TrainingRun::peft("PEFT, tuned allocator", "", Allocator::Tuned),
    TrainingRun::peft("PEFT", "", Allocator::Default),
    TrainingRun::peft("PEFT with checkpointing", "--checkpointing", Allocator::Default),
    TrainingRun::peft("PEFT with checkpointing under `SFTTrainer`", "--checkpointing --loop sft", Allocator::Default),
];
/// This runs only on a CPU that has bf16.
const PEFT_IN_BF16: TrainingRun = TrainingRun::peft("PEFT in bf16, tuned allocator", "--dtype bf16", Allocator::Tuned);
/// The name of each optimizer, and the place of its rate in the output of `tools/rates.py`. Ours is the first.
const OPTIMIZERS: [(&str, &str); 3] = [
    ("tightfit's AdamW4bit", "/adamw4_tightfit_melem_s"),
    ("torchao's AdamW4bit", "/adamw4_torchao_melem_s"),
    ("Fused AdamW", "/adamw32_fused_melem_s"),
];

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    python::install_wheel()?;
    let data = training_data(options, folder)?;
    let mut runs = TRAINING_RUNS.to_vec();
    if Isa::current().require(Precision::Bf16).is_ok() {
        runs.push(PEFT_IN_BF16);
    }
    let mut commands = Vec::new();
    for run in &runs {
        commands.push(run.command(options, &data)?);
    }
    let mut time_optimizers = peers::python("rates.py")?;
    time_optimizers.arg("--with-tightfit");
    commands.push(time_optimizers);

    let results = run_in_rounds(options.rounds, &mut commands)?;
    let (optimizers, training) = results.split_last().expect("there are commands");
    print_training(&runs, training)?;
    print_optimizers(optimizers)
}

fn print_training(runs: &[TrainingRun], results: &[Results]) -> Result<()> {
    let our_rates = results[0].tokens_per_second()?;
    let our_peak = results[0].peak_megabytes()?;
    println!();
    print_headings(&[
        "QLoRA in transformers",
        "Tokens/s",
        "Peak RSS, MB",
        "Our speed against it",
        "Our peak against it",
    ]);
    for (run, results) in runs.iter().zip(results) {
        let rates = results.tokens_per_second()?;
        let peak = results.peak_megabytes()?;
        let speed = compare_rates(&our_rates, &rates);
        println!("| {} | {:.0} | {peak:.0} | {speed} | {} |", run.name, median(&rates), ratio(our_peak / peak));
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
