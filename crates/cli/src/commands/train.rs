//! `tightfit train`.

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
    if is_leader { console.print(&outcome, summary) } else { Ok(()) }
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

fn summary(outcome: &TrainOutcome) -> String {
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
    if let (Some(before), Some(after)) = (&outcome.accuracy_before, &outcome.accuracy_after) {
        lines.push(report::accuracy_text(&[(" before", before), (" after", after)]));
    }

    let measured = outcome.peak_rss_bytes.map_or("not".into(), bytes);
    lines.push(format!("Peak memory: {} planned, {measured} measured", bytes(outcome.planned_peak_bytes)));
    if let (Some(planned), Some(measured)) = (outcome.planned_gpu_bytes, outcome.peak_gpu_bytes) {
        lines.push(format!("Peak on the GPU: {} planned, {} measured", bytes(planned), bytes(measured)));
    }
    let output = if outcome.plan.plan.job.method == Method::Full { "model" } else { "adapter" };
    lines.push(format!("The {output} is in {}", outcome.out.display()));
    if outcome.fits_gguf_base {
        let [folder, file] = [&outcome.out, &outcome.out.with_extension("lora.gguf")].map(shell_word);
        lines.push(format!("To put it on its base in llama.cpp or Ollama, run\n  tightfit export {folder} --to gguf-adapter --out {file}"));
    }
    lines.join("\n")
}
