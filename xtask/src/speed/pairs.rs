//! The speed and memory of DPO, against supervised training and against TRL.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tightfit_quant_core::{Isa, Precision};

use super::rounds::run_in_rounds;
use super::training::{ROWS_PER_STEP, our_run, training_data};
use super::{MODEL, Options};
use crate::measure::{compare_rates, median, print_headings};
use crate::peers;

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    let count = ROWS_PER_STEP * usize::from(options.steps);
    let [pairs, joined] = ["pairs.jsonl", "joined.jsonl"].map(|name| folder.join(name));
    write_pairs(&training_data(options, folder)?, count, &pairs, &joined)?;

    let mut names = vec!["Supervised, on rows with both answers".to_owned()];
    let mut commands = vec![our_run(MODEL.as_ref(), "--method qlora", options, &joined, folder)?];
    let precisions: Vec<Precision> = Isa::current().precisions().collect();
    for precision in &precisions {
        names.push(format!("DPO in {precision}"));
        commands.push(our_run(
            MODEL.as_ref(),
            &format!("--method qlora --precision {precision}"),
            options,
            &pairs,
            folder,
        )?);
    }
    let our_runs = commands.len();
    for precision in precisions.iter().filter(|&&precision| options.peers && precision != Precision::Int8) {
        names.push(format!("TRL in {precision}"));
        let mut command = peers::python("finetune_pairs.py")?;
        command.args(["--steps", &options.steps.to_string(), "--dtype", &precision.to_string(), "--data"]).arg(&pairs);
        commands.push(command);
    }
    let results = run_in_rounds(options.rounds, &mut commands)?;

    let mut rates = Vec::new();
    for ours in &results[..our_runs] {
        let [tokens, speeds, ahead] =
            ["/train_tokens", "/tokens_per_second", "/reference_seconds"].map(|key| ours.numbers(key));
        let seconds =
            tokens?.into_iter().zip(speeds?).zip(ahead?).map(|((tokens, speed), ahead)| tokens / speed + ahead);
        rates.push(Vec::from_iter(seconds.map(|seconds| count as f64 / seconds)));
    }
    for theirs in &results[our_runs..] {
        rates.push(theirs.numbers("/pairs_per_second")?);
    }
    let fastest_peer = rates[our_runs..].iter().max_by(|one, other| median(one).total_cmp(&median(other)));
    println!();
    print_headings(&["Run", "Pairs/s", "Peak RSS, MB", "Against TRL in that precision", "Against TRL's fastest"]);
    for ((name, results), own) in names.iter().zip(&results).zip(&rates) {
        let alike = name
            .strip_prefix("DPO")
            .and_then(|precision| names.iter().position(|other| *other == format!("TRL{precision}")));
        let [alike, fastest] = [alike.map(|index| &rates[index]), fastest_peer]
            .map(|peer| peer.map(|peer| compare_rates(own, peer)).unwrap_or_default());
        println!("| {name} | {:.2} | {:.0} | {alike} | {fastest} |", median(own), results.peak_megabytes()?);
    }
    Ok(())
}

/// Makes `count` pairs of questions and answers, in which the next row's answer is the rejected one. `joined` gets the same text as
/// rows for supervised training.
fn write_pairs(source: &Path, count: usize, pairs: &Path, joined: &Path) -> Result<()> {
    let text = std::fs::read_to_string(source)?;
    let rows: Vec<Value> = text.lines().take(count).map(serde_json::from_str).collect::<Result<_, _>>()?;
    let (mut pair_lines, mut joined_lines) = (String::new(), String::new());
    for (row, next) in rows.iter().zip(rows.iter().cycle().skip(1)) {
        let (chosen, rejected) =
            row["answer"].as_str().zip(next["answer"].as_str()).context("a row has no `answer`")?;
        pair_lines += &format!("{}\n", json!({"prompt": row["question"], "chosen": chosen, "rejected": rejected}));
        joined_lines +=
            &format!("{}\n", json!({"prompt": row["question"], "completion": format!("{chosen}\n{rejected}")}));
    }
    std::fs::write(pairs, pair_lines)?;
    Ok(std::fs::write(joined, joined_lines)?)
}
