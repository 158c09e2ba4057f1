//! What `train` prints of a run, before and after.

use serde_json::json;
use tightfit_planner::{Job, Method, Plan};
use tightfit_quant_core::Isa;
use tightfit_trainer::{Curriculum, Settings};

use super::prepare::Prepared;
use super::run::{Marks, Run};
use super::team::Team;
use crate::terminal::{bytes, count, counted, duration};
use crate::{process, report};

pub fn run_text(curriculum: &Curriculum<'_>, settings: &Settings, job: &Job, team: Team<'_>) -> String {
    let processes = if team.count() > 1 { format!("{} processes of ", team.count()) } else { String::new() };
    let (steps, epochs) = (curriculum.steps(), curriculum.steps() as f64 / curriculum.steps_per_epoch() as f64);
    format!(
        "Training   {} ({epochs:.2} epochs), rate {:e}, {} schedule, {}, seed {}; {processes}{}, {}",
        counted(steps, "step"),
        settings.learning_rate,
        settings.schedule,
        counted(settings.warmup(steps), "warm-up step"),
        settings.seed,
        counted(job.threads, "thread"),
        Isa::current().name()
    )
}

pub fn json(run: &Run<'_>, plan: &Plan, after: Option<&Marks>, prepared: &Prepared) -> serde_json::Value {
    let data = &prepared.data_report;
    let evaluation = prepared.evaluation.as_ref();
    let before = run.notes.before.as_ref();
    json!({
        "out": run.folder.to_string_lossy(),
        "steps": run.trainer.steps_done(),
        "resumed_after_step": run.trainer.steps_done() - run.pace.steps,
        "best_step": run.notes.best.as_ref().map(|best| best.step),
        "skipped_steps": run.journal.skipped,
        "train_tokens": run.journal.tokens,
        "tokens_per_second": run.pace.tokens_per_second(),
        "trainable_params": plan.trainable_params,
        "truncated_rows": data.truncated_rows,
        "dropped_rows": data.dropped_rows,
        "skipped_rows": data.skipped_rows,
        "losses": run.journal.losses,
        "eval_loss_before": before.and_then(|marks| marks.loss),
        "eval_loss_after": after.and_then(|marks| marks.loss),
        "eval_rows": evaluation.map(|evaluation| evaluation.data.rows()),
        "eval_rows_in_training": evaluation.map(|evaluation| evaluation.training_rows),
        "eval_is_on_training_rows": evaluation.map(|evaluation| evaluation.is_training_data),
        "no_accuracy_reason": evaluation.and_then(|evaluation| evaluation.no_accuracy_reason.as_ref()),
        "accuracy_before": before.map(|marks| &marks.accuracy),
        "accuracy_after": after.map(|marks| &marks.accuracy),
        "planned_peak_bytes": plan.peak_bytes,
        "peak_rss_bytes": process::peak_resident_bytes(),
    })
}

pub fn summary(run: &Run<'_>, plan: &Plan, after: Option<&Marks>, prepared: &Prepared) -> String {
    let (pace, peak) = (run.pace, process::peak_resident_bytes().map_or("not".into(), bytes));
    let mut lines = vec![match pace.steps {
        0 => "\nThe run had ended already".into(),
        _ => format!(
            "\nTrained on {} tokens in {}, at {:.0} tokens/s",
            count(pace.tokens),
            duration(pace.time),
            pace.tokens_per_second()
        ),
    }];
    lines.extend(
        run.notes
            .best
            .iter()
            .map(|best| format!("The best evaluation was after step {}, and that is kept", count(best.step))),
    );
    if let Some((before, after)) = run.notes.before.as_ref().zip(after) {
        let [from, to] = [before, after].map(|marks| marks.loss.unwrap_or(f64::NAN));
        lines.push(format!("{}: {from:.4} before, {to:.4} after", run.loss_name));
        let reason = prepared.evaluation.as_ref().and_then(|evaluation| evaluation.no_accuracy_reason.as_ref());
        lines.extend(reason.map(|reason| format!("Accuracy is not measured, as {reason}")));
        let both = before.accuracy.as_ref().zip(after.accuracy.as_ref());
        lines.extend(both.map(|(before, after)| report::accuracy_text(&[(" before", before), (" after", after)])));
    }
    lines.push(format!("Peak memory: {} planned, {peak} measured", bytes(plan.peak_bytes)));
    lines.push(format!(
        "The {} is in {}",
        if plan.job.method == Method::Full { "model" } else { "adapter" },
        run.folder.display()
    ));
    lines.join("\n")
}
