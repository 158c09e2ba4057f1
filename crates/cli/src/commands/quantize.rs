//! `tightfit quantize`.

use anyhow::Result;
use tightfit_planner::Format;
use tightfit_trainer::internal::{bytes, counted};
use tightfit_trainer::options::QuantizeOptions;
use tightfit_trainer::{QuantizeOutcome, QuantizedLayout};

use super::Console;

pub fn run(options: &QuantizeOptions, console: &Console<'_>) -> Result<()> {
    let outcome = console.runner().quantize(options)?;
    console.print(&outcome, summary)
}

fn summary(outcome: &QuantizeOutcome) -> String {
    let tensors = counted(outcome.tensors.len(), "tensor");
    let format = Format::from(outcome.scheme);
    let mut lines = vec![
        format!("{tensors} in {format}, at {:.3} bits a weight; the rest stay in floats", outcome.bits_per_weight),
        format!("Size: {} before, {} after", bytes(outcome.bytes_before), bytes(outcome.bytes_after)),
    ];
    if let Some(worst) = outcome.tensors.iter().max_by(|one, other| one.relative_error.total_cmp(&other.relative_error))
    {
        lines.push(format!(
            "Relative error of the weights: {:.2}% on average, and at most {:.2}%, in {}",
            100.0 * outcome.relative_error,
            100.0 * worst.relative_error,
            worst.name
        ));
    }
    if let Some(peak) = outcome.peak_rss_bytes {
        lines.push(format!("Peak memory: {} planned, {} measured", bytes(outcome.planned_peak_bytes), bytes(peak)));
    }
    if outcome.calibration_tokens.is_some() {
        lines.push(
            "Calibration moves the weights further in order to move the outputs less: compare with `tightfit eval`"
                .into(),
        );
    }
    let readers = match outcome.layout {
        QuantizedLayout::Bitsandbytes => "transformers and tightfit load",
        _ => "only tightfit loads, as bitsandbytes lacks the format",
    };
    lines.push(format!("{} is a model that {readers}", outcome.out.display()));
    lines.join("\n")
}
