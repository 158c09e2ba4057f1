//! Training on llama.cpp's blocks against training on NF4.

use std::path::Path;

use anyhow::Result;

use super::rounds::run_in_rounds;
use super::training::{our_run, training_data};
use super::{MODEL, Options};
use crate::measure::{compare_rates, median, print_headings};
use crate::peers::{output, tightfit};

const TYPES: [&str; 3] = ["q4_k_m", "q4_0", "q8_0"];

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    let data = training_data(options, folder)?;
    let mut commands = vec![our_run(MODEL.as_ref(), "--method qlora", options, &data, folder)?];
    for dtype in TYPES {
        let file = folder.join(dtype).with_extension("gguf");
        output(tightfit(&format!("export {MODEL} --dtype {dtype} --no-modelfile"))?.arg("--out").arg(&file))?;
        commands.push(our_run(&file, "", options, &data, folder)?);
    }
    let results = run_in_rounds(options.rounds, &mut commands)?;

    let on_nf4 = results[0].tokens_per_second()?;
    println!();
    print_headings(&["Base", "Tokens/s", "Peak RSS, MB", "Against NF4"]);
    for (name, results) in ["nf4"].iter().chain(&TYPES).zip(&results) {
        let rates = results.tokens_per_second()?;
        println!(
            "| {name} | {:.0} | {:.0} | {} |",
            median(&rates),
            results.peak_megabytes()?,
            compare_rates(&rates, &on_nf4)
        );
    }
    Ok(())
}
