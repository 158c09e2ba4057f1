//! The Python package inside PyTorch, against torchao, bitsandbytes and PEFT.

use std::path::Path;

use anyhow::Result;

use super::jobs::{THEIRS, compared, figures, in_python, in_rounds, training_data};
use super::{Options, median};
use crate::{peers, python};

const OPTIMIZERS: [(&str, &str); 3] = [
    ("tightfit's AdamW4bit", "adamw4_tightfit"),
    ("torchao's AdamW4bit", "adamw4_torchao"),
    ("Fused AdamW", "adamw32_fused"),
];

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    python::install_wheel()?;
    let (data, methods) = (training_data(options, folder)?, [("tightfit's layers", "tightfit"), THEIRS[0], THEIRS[1]]);
    let mut commands =
        methods.iter().map(|(_, method)| in_python(method, options, &data)).collect::<Result<Vec<_>>>()?;
    let mut rates = peers::python("rates.py")?;
    rates.arg("--with-tightfit");
    commands.push(rates);
    let results = in_rounds(options.rounds, &mut commands)?;

    println!("\n| Training in transformers | Tokens/s | Peak RSS, MB | Ours against it |\n|---|---|---|---|");
    let ours = figures(&results[0], "/tokens_per_second")?;
    for ((name, _), results) in methods.iter().zip(&results) {
        let (rates, peak) = (figures(results, "/tokens_per_second")?, median(figures(results, "/peak_rss_bytes")?));
        println!("| {name} | {:.0} | {:.0} | {} |", median(rates.clone()), peak / 1e6, compared(&ours, &rates));
    }
    println!("\n| Optimizer | Million weights a second | Ours against it |\n|---|---|---|");
    let rates_of = |key| figures(&results[methods.len()], &format!("/{key}_melem_s"));
    for (name, key) in OPTIMIZERS {
        println!(
            "| {name} | {:.0} | {} |",
            median(rates_of(key)?),
            compared(&rates_of(OPTIMIZERS[0].1)?, &rates_of(key)?)
        );
    }
    Ok(())
}
