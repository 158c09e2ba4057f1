//! Whole runs on SmolLM2-135M-Instruct: training and generation.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Options, machine, median, ratio};
use crate::peers::{self, tightfit};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// A multiply-add for each parameter, forward and backward.
const FLOP_PER_PARAMETER: f64 = 4.0;
const OURS: [(&str, &str); 6] = [
    ("QLoRA", "--method qlora"),
    ("QLoRA, one thread", "--method qlora --threads 1"),
    ("QLoRA, `--budget 256MiB`", "--method qlora --budget 256MiB"),
    ("QLoRA, `--budget 200MB`", "--method qlora --budget 200MB"),
    ("DoRA on NF4", "--method dora --quant nf4"),
    ("LoRA on bf16", "--method lora"),
];
pub const THEIRS: [(&str, &str); 2] = [("PEFT, QLoRA", "qlora"), ("PEFT, LoRA on f32", "lora")];

/// Sums of about the length of GSM8K's rows.
fn write_sums(path: &Path, rows: usize) -> Result<()> {
    let row = |row: usize| {
        let terms = (0..9).map(|term| 10 + (row * 37 + term * 11) % 80);
        let question: String = terms.clone().map(|count| format!("A crate holds {count} pears. ")).collect();
        let sums = terms.scan(0, |sum, count| Some((std::mem::replace(sum, *sum + count), count)));
        let answer: String = sums.map(|(sum, count)| format!("{sum} + {count} = {}\n", sum + count)).collect();
        format!("{}\n", json!({"question": format!("{question}How many are there?"), "answer": answer.trim()}))
    };
    Ok(std::fs::write(path, (0..rows).map(row).collect::<String>())?)
}

/// Runs each command once a round, and gives each one's results.
pub fn in_rounds(rounds: u8, commands: &mut [Command]) -> Result<Vec<Vec<Value>>> {
    let mut results = vec![Vec::new(); commands.len()];
    for round in 1..=rounds {
        eprintln!("Round {round} of {rounds}");
        for (command, results) in commands.iter_mut().zip(&mut results) {
            results.push(peers::json(command)?);
        }
    }
    Ok(results)
}

pub fn figures(results: &[Value], pointer: &str) -> Result<Vec<f64>> {
    results
        .iter()
        .map(|result| {
            result.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("no {pointer} in {result}"))
        })
        .collect()
}

/// The median of the rounds' ratios, their range, and the ratio of the best rounds, which were disturbed least.
pub fn compared(ours: &[f64], theirs: &[f64]) -> String {
    let ratios = ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs);
    let (low, high) = ratios.clone().fold((f64::MAX, 0.0f64), |(low, high), ratio| (low.min(ratio), high.max(ratio)));
    let [ours, theirs] = [ours, theirs].map(|rates| rates.iter().copied().fold(0.0, f64::max));
    format!("{} ({low:.2} to {high:.2}; best {:.2})", ratio(median(ratios)), ours / theirs)
}

pub fn training_data(options: &Options, folder: &Path) -> Result<PathBuf> {
    let made_up = folder.join("sums.jsonl");
    write_sums(&made_up, 4 * usize::from(options.steps))?;
    Ok(options.data.clone().unwrap_or(made_up))
}

pub fn in_python(method: &str, options: &Options, data: &Path) -> Result<Command> {
    let mut command = peers::python("finetune.py")?;
    command.args(["--method", method, "--steps", &options.steps.to_string(), "--eval-rows", "1"]);
    command.arg("--data").arg(data).arg("--eval-data").arg(data);
    Ok(command)
}

pub fn training(options: &Options, folder: &Path) -> Result<()> {
    let (steps, data, mut commands) = (options.steps, &training_data(options, folder)?, Vec::new());
    for (_, flags) in OURS {
        let mut command = tightfit(&format!(
            "train {MODEL} {flags} --steps {steps} --lr 2e-4 --schedule constant --warmup-steps 0 --no-shuffle --no-checkpoints --overwrite"
        ))?;
        command.arg("--data").arg(data).arg("--out").arg(folder.join("adapter"));
        commands.push(command);
    }
    for (_, method) in THEIRS.iter().filter(|_| options.peers) {
        commands.push(in_python(method, options, data)?);
    }
    let (peak, results) = (median((0..21).map(|_| machine::peak())), in_rounds(options.rounds, &mut commands)?);
    let rates = results.iter().map(|results| figures(results, "/tokens_per_second")).collect::<Result<Vec<_>>>()?;
    println!(
        "\n| Training | Tokens/s | Peak RSS, MB | QLoRA's rate against it | Its rate against PEFT's QLoRA |\n|---|---|---|---|---|"
    );
    for (((name, _), results), own) in OURS.iter().chain(&THEIRS).zip(&results).zip(&rates) {
        let (rate, peak) = (median(own.iter().copied()), median(figures(results, "/peak_rss_bytes")?) / 1e6);
        let against_peer = rates.get(OURS.len()).map(|theirs| compared(own, theirs)).unwrap_or_default();
        println!("| {name} | {rate:.0} | {peak:.0} | {} | {against_peer} |", compared(&rates[0], own));
    }
    let nominal =
        median(rates[0].iter().copied()) * FLOP_PER_PARAMETER * figures(&results[0], "/plan/params")?[0] / 1e9;
    let (share, wait) = (
        nominal / median((0..21).map(|_| machine::peak())).max(peak),
        median(figures(&results[0], "/seconds_before_first_step")?),
    );
    println!(
        "\nAt {FLOP_PER_PARAMETER} FLOP a parameter and token, QLoRA comes to {nominal:.0} GFLOP/s: {:.0}% of the peak.",
        100.0 * share
    );
    println!("Its first step begins after {wait:.2} s.");
    Ok(())
}

pub fn generation(options: &Options, folder: &Path) -> Result<()> {
    const TOKENS: &str = "128";
    let mut commands = Vec::new();
    for quant in ["nf4", "int8", "none"] {
        commands.push(tightfit(&format!(
            "generate {MODEL} --quant {quant} --raw --prompt 1,2,3,4,5, --max-tokens {TOKENS}"
        ))?);
    }
    if options.peers {
        let (programs, [floats, packed]) = (peers::llama_cpp()?, ["f16.gguf", "q4.gguf"].map(|name| folder.join(name)));
        peers::output(tightfit(&format!("export {MODEL}"))?.arg("--out").arg(&floats))?;
        peers::output(Command::new(programs.join("llama-quantize")).args([&floats, &packed]).arg("Q4_0"))?;
        let mut timer = peers::llama_cpp_timer()?;
        timer.arg(packed).args([TOKENS, &rayon::current_num_threads().to_string()]);
        commands.push(timer);
    }
    let results = in_rounds(3 * options.rounds, &mut commands)?;
    // llama.cpp runs with and without flash attention, and the faster counts.
    let best = |results: &Vec<Value>| {
        let (plain, flash) = (figures(results, "/0")?, figures(results, "/1")?);
        anyhow::Ok(if median(plain.clone()) > median(flash.clone()) { plain } else { flash })
    };
    let theirs = results.get(3).map(best).transpose()?;
    println!("\n| Generating {TOKENS} tokens | Tokens/s | Against llama.cpp |\n|---|---|---|");
    for (name, results) in ["NF4", "INT8", "bf16"].into_iter().zip(&results) {
        let ours = figures(results, "/tokens_per_second")?;
        let against_peer = theirs.as_ref().map(|theirs| compared(&ours, theirs)).unwrap_or_default();
        println!("| {name} | {:.0} | {against_peer} |", median(ours));
    }
    theirs.into_iter().for_each(|theirs| println!("| llama.cpp, Q4_0 | {:.0} | |", median(theirs)));
    Ok(())
}
