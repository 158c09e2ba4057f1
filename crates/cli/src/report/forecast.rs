//! The end of a plan: the job's speed, and the command that starts it.

use tightfit_planner::Verdict;
use tightfit_trainer::internal::{bytes, count, counted};
use tightfit_trainer::{Forecast, PlanOutcome};

use crate::terminal::duration;

pub fn forecast_text(outcome: &PlanOutcome, forecast: &Forecast) -> String {
    let plan = &outcome.first.plan;
    let fits = plan.verdict != Verdict::WontFit;
    let device = if plan.job.on_gpu { "GPU" } else { "CPU" };
    let mut speed = match rate(forecast) {
        Some(rate) => format!("Speed      roughly {rate} tokens/s with this machine's {device}"),
        None => "Speed      not known; train --dry-run estimates it on a machine that has the GPU".into(),
    };
    if let Some(seconds) = forecast.seconds_per_1000_rows {
        speed += &format!(", or {} for 1,000 rows of {}", duration(seconds), counted(plan.job.seq_len, "token"));
    }
    if !fits && rate(forecast).is_some() {
        speed += ", if it had the memory";
    }
    let mut lines = vec![speed];
    if forecast.takes_days && fits {
        lines.push("           This job would take days. Fewer or shorter rows, or a smaller model, take less.".into());
    }
    if outcome.download_bytes > 0 {
        lines.push(format!("Download   {} of weights", bytes(outcome.download_bytes)));
    }
    let needed = plan.disk_bytes + outcome.download_bytes;
    if let Some(free) = forecast.free_disk_bytes.filter(|&free| free < needed) {
        let files =
            if outcome.download_bytes > 0 { "the download and any temporary files" } else { "the temporary files" };
        lines.push(format!("Room       only {} is free here, and {files} take {}", bytes(free), bytes(needed)));
    }
    if let Some(command) = &forecast.command {
        let lead = match outcome.first.fitting_remedy().filter(|_| !fits) {
            Some(remedy) => format!("To run it with {}, which fits", remedy.flags),
            None => "To run it".into(),
        };
        lines.push(command_text(&lead, command));
    }
    lines.join("\n")
}

/// The rate to two digits, which is more than is known of it. It is `None` if nothing is.
pub(super) fn rate(forecast: &Forecast) -> Option<String> {
    let rate = Some(forecast.tokens_per_second).filter(|rate| !rate.is_nan())?;
    let last_digit = rate.log10().floor() as i32 - 1;
    if last_digit < 0 {
        return Some(format!("{rate:.*}", last_digit.unsigned_abs() as usize));
    }
    let unit = 10f64.powi(last_digit);
    Some(count(((rate / unit).round() * unit) as usize))
}

/// A command, under a line that starts with `lead` and says what the user must put into it.
pub(super) fn command_text(lead: &str, command: &str) -> String {
    let has = |word: &str| command.split(' ').any(|own| own == word);
    let placeholders: Vec<_> =
        [Forecast::ANY_MODEL, Forecast::DATA_FILE].into_iter().filter(|word| has(word)).collect();
    if placeholders.is_empty() {
        return format!("\n{lead}:\n  {command}");
    }
    format!("\n{lead} (with your own in place of {}):\n  {command}", placeholders.join(" and "))
}
