//! The speed of generation, against llama.cpp's.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::rounds::{Results, run_in_rounds};
use super::{MODEL, Options};
use crate::measure::{compare_rates, median, print_headings};
use crate::peers::{self, tightfit};

/// The number of tokens to generate.
const TOKENS: usize = 128;
/// The name and the flags of each run.
pub const RUNS: [(&str, &str); 4] = [
    ("NF4, in int8", "--quant nf4 --precision int8"),
    ("bf16, in int8", "--precision int8"),
    ("NF4, in f32", "--quant nf4 --precision f32"),
    ("bf16, in f32", "--precision f32"),
];

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    let mut commands = Vec::new();
    for (_, flags) in RUNS {
        let arguments = format!("generate {MODEL} {flags} --raw --prompt 1,2,3,4,5, --max-tokens {TOKENS}");
        commands.push(tightfit(&arguments)?);
    }
    if options.peers {
        commands.push(llama_cpp_run(folder)?);
    }
    // These runs are short, so they are repeated more often.
    let results = run_in_rounds(3 * options.rounds, &mut commands)?;
    let llama_cpp = results.get(RUNS.len()).map(llama_cpp_rates).transpose()?;

    println!();
    print_headings(&[&format!("Generating {TOKENS} tokens"), "Tokens/s", "Against llama.cpp"]);
    for ((name, _), results) in RUNS.iter().zip(&results) {
        let ours = results.tokens_per_second()?;
        let against_llama_cpp = llama_cpp.as_ref().map(|theirs| compare_rates(&ours, theirs)).unwrap_or_default();
        println!("| {name} | {:.0} | {against_llama_cpp} |", median(&ours));
    }
    if let Some(theirs) = llama_cpp {
        println!("| llama.cpp, Q4_0 | {:.0} | |", median(&theirs));
    }
    Ok(())
}

/// Converts the model to Q4_0 in `folder`, and returns the command that times llama.cpp on it.
fn llama_cpp_run(folder: &Path) -> Result<Command> {
    let programs = peers::llama_cpp()?;
    let floats = folder.join("f16.gguf");
    let quantized = folder.join("q4.gguf");
    peers::output(tightfit(&format!("export {MODEL}"))?.arg("--out").arg(&floats))?;
    peers::output(Command::new(programs.join("llama-quantize")).args([&floats, &quantized]).arg("Q4_0"))?;
    let mut timer = peers::llama_cpp_timer()?;
    timer.arg(quantized).arg(TOKENS.to_string()).arg(rayon::current_num_threads().to_string());
    Ok(timer)
}

/// llama.cpp is timed without and with flash attention, and the faster of the two counts.
fn llama_cpp_rates(results: &Results) -> Result<Vec<f64>> {
    let plain = results.numbers("/0")?;
    let flash = results.numbers("/1")?;
    Ok(if median(&plain) > median(&flash) { plain } else { flash })
}
