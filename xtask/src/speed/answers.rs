//! The speed of answering the rows of a file side by side, against answering them one at a time.

use std::path::Path;

use anyhow::Result;

use super::generation::RUNS;
use super::rounds::run_in_rounds;
use super::training::write_sums;
use super::{MODEL, Options};
use crate::measure::{compare_rates, median, print_headings};
use crate::peers::tightfit;

const ROWS: usize = 48;
const MOST_TOKENS: usize = 64;

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    let questions = folder.join("questions.jsonl");
    match &options.data {
        Some(path) => {
            let text = std::fs::read_to_string(path)?;
            std::fs::write(&questions, text.split_inclusive('\n').take(ROWS).collect::<String>())?;
        }
        None => write_sums(&questions, ROWS)?,
    }
    let mut commands = Vec::new();
    for (_, flags) in RUNS {
        for batch in ["", "--batch-size 1"] {
            let mut command = tightfit(&format!("generate {MODEL} {flags} {batch} --max-tokens {MOST_TOKENS}"))?;
            command.arg("--data").arg(&questions).arg("--overwrite").arg("--out").arg(folder.join("answers.jsonl"));
            commands.push(command);
        }
    }
    let results = run_in_rounds(options.rounds, &mut commands)?;

    println!();
    print_headings(&[&format!("Answering {ROWS} rows"), "Tokens/s", "Against one at a time"]);
    for ((name, _), [together, apart]) in RUNS.iter().zip(results.as_chunks().0) {
        let rates = together.tokens_per_second()?;
        println!("| {name} | {:.0} | {} |", median(&rates), compare_rates(&rates, &apart.tokens_per_second()?));
    }
    Ok(())
}
