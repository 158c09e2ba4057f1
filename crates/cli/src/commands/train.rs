//! `tightfit train`.

use std::path::Path;

use anyhow::Result;
use tightfit_planner::Method;
use tightfit_trainer::internal::{bytes, count, shell_word};
use tightfit_trainer::options::TrainOptions;
use tightfit_trainer::{DryRun, TrainOutcome};

use super::Console;
use crate::progress::Progress;
use crate::terminal::{self, duration};
use crate::{flags, report};

pub fn run(options: &TrainOptions, console: &Console<'_>) -> Result<()> {
    let mut progress = Progress::new(flags::spelled);
    let mut runner = console.runner().with_stop(console.signals.stop_signal()).on_event(move |event| {
        console.signals.observe(&event);
        progress.show(&event);
    });
    let host = console.host;
    if let Some(peers) = host.peers {
        runner = runner.with_peers(peers, host.local_count);
    }
    // Of several processes, only the first prints.
    let is_leader = host.peers.is_none_or(|peers| peers.rank() == 0);
    terminal::set_quiet(!is_leader);

    if options.dry_run {
        let dry_run = runner.dry_run(options)?;
        return if is_leader { console.print(&dry_run, dry_run_text) } else { Ok(()) };
    }
    let outcome = runner.train(options)?;
    if is_leader { console.print(&outcome, |outcome| summary(outcome, options)) } else { Ok(()) }
}

fn dry_run_text(dry_run: &DryRun) -> String {
    let time = duration(dry_run.estimated_seconds);
    let mut text = format!("{}\nTime       about {time} for the steps", report::training_plan_text(&dry_run.plan));
    if let Some(speed) = dry_run.bytes_read_per_second {
        let reading = duration(dry_run.reading_seconds);
        text += &format!(", which read for {reading} at {} a second", bytes(speed as usize));
    }
    text
}

fn summary(outcome: &TrainOutcome, options: &TrainOptions) -> String {
    let mut lines = Vec::new();
    if outcome.resumed_after_step == outcome.steps {
        lines.push("\nThe run had ended already".into());
    } else {
        lines.push(format!(
            "\nTrained on {} tokens in {}, at {:.0} tokens/s",
            count(outcome.tokens_in_call),
            duration(outcome.seconds_in_steps),
            outcome.tokens_per_second
        ));
    }
    if let Some(step) = outcome.best_step {
        lines.push(format!("The best evaluation was after step {}, and that is kept", count(step)));
    }
    if let Some(is_on_training_rows) = outcome.eval_is_on_training_rows {
        let before = outcome.eval_loss_before.unwrap_or(f64::NAN);
        let after = outcome.eval_loss_after.unwrap_or(f64::NAN);
        lines.push(format!("{}: {before:.4} before, {after:.4} after", report::loss_name(is_on_training_rows)));
    }
    if let Some(reason) = &outcome.no_accuracy_reason {
        lines.push(format!("Accuracy is not measured, as {reason}"));
    }
    match (&outcome.preferences_before, &outcome.preferences) {
        (Some(before), Some(after)) => lines.push(report::preferences_text(&[(" before", before), (" after", after)])),
        (None, Some(recent)) => lines.push(report::preferences_text(&[(" in the last steps", recent)])),
        _ => {}
    }
    if let (Some(before), Some(after)) = (&outcome.accuracy_before, &outcome.accuracy_after) {
        lines.push(report::accuracy_text(&[(" before", before), (" after", after)]));
        lines.extend(report::wrong_rows_text(&outcome.wrong_rows, after));
    }

    let measured = outcome.peak_rss_bytes.map_or("not".into(), bytes);
    lines.push(format!("Peak memory: {} planned, {measured} measured", bytes(outcome.planned_peak_bytes)));
    if let (Some(planned), Some(measured)) = (outcome.planned_gpu_bytes, outcome.peak_gpu_bytes) {
        lines.push(format!("Peak on the GPU: {} planned, {} measured", bytes(planned), bytes(measured)));
    }
    let output = if outcome.plan.plan.job.method == Method::Full { "model" } else { "adapter" };
    lines.push(format!("The {output} is in {}", outcome.out.display()));
    lines.push(next_commands(outcome, options));
    lines.join("\n")
}

/// The commands that try, judge and export the result.
fn next_commands(outcome: &TrainOutcome, options: &TrainOptions) -> String {
    let folder = shell_path(&outcome.out);
    let trying = if outcome.is_chat { format!("chat {folder}") } else { format!("generate {folder} --prompt TEXT") };

    let TrainOptions { answers, reading, job, .. } = options;
    let mut judging = format!("eval {folder}");
    let mut flags = vec![
        ("answer-pattern", answers.answer_pattern.clone()),
        ("max-tokens", answers.max_tokens.map(|tokens| tokens.to_string())),
    ];
    // Held-out rows are read as in training, and other rows as the flags say.
    if options.eval_split.is_none() {
        let files = outcome.eval_files.iter().map(shell_path).collect::<Vec<_>>();
        judging += &format!(" --data {}", if files.is_empty() { "FILE".into() } else { files.join(" --data ") });
        flags.extend([
            ("objective", job.loss.objective.map(|objective| objective.to_string())),
            ("encoding", reading.encoding.clone()),
            ("seq-len", job.seq_len.first().map(usize::to_string)),
            ("eval-rows", options.eval_rows.map(|rows| rows.to_string())),
        ]);
        judging += if reading.skip_bad_rows { " --skip-bad-rows" } else { "" };
    }
    for (flag, value) in flags {
        judging.extend(value.map(|value| format!(" --{flag}={}", shell_word(value))));
    }

    // A name such as `run-0.5` keeps its last part.
    let name = outcome
        .out
        .canonicalize()
        .ok()
        .filter(|_| outcome.out.file_name().is_none())
        .unwrap_or(outcome.out.components().collect());
    if outcome.accuracy_after.is_some() {
        judging += &format!(" --out {}", shell_path(name.with_added_extension("predictions.csv")));
    }
    let exporting = if outcome.fits_gguf_base {
        format!("export {folder} --to gguf-adapter --out {}", shell_path(name.with_added_extension("lora.gguf")))
    } else {
        format!("export {folder} --out {}", shell_path(name.with_added_extension("gguf")))
    };
    format!("\nTry it:     tightfit {trying}\nJudge it:   tightfit {judging}\nExport it:  tightfit {exporting}")
}

/// A path as a word that is not taken for a flag.
fn shell_path(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    if path.as_os_str().as_encoded_bytes().starts_with(b"-") {
        shell_word(Path::new(".").join(path))
    } else {
        shell_word(path)
    }
}
