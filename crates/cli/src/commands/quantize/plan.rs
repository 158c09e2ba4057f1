//! The memory that `quantize` will take, and its refusal when that is too much.

use anyhow::Result;
use serde::Serialize;
use tightfit_model::Architecture;
use tightfit_planner::{Ceiling, Verdict};
use tightfit_quant_core::Scheme;
use tightfit_trainer::{Dataset, QuantizeFootprint};

use crate::process::{self, Limits};
use crate::report;
use crate::terminal::{bytes, print};

#[derive(Serialize)]
pub struct Plan {
    pub peak_bytes: usize,
    /// Calibration's temporary file.
    pub disk_bytes: usize,
    ceiling: Ceiling,
    verdict: Verdict,
}

/// The plan if it fits. Otherwise the command fails, after printing the plan if `json` is asked for.
pub fn fitting(
    architecture: &Architecture,
    scheme: Scheme,
    data: Option<&Dataset>,
    limits: Limits<'_>,
    json: bool,
) -> Result<Plan> {
    let Limits { ceiling, threads } = limits;
    let process_bytes = process::bytes_from_now(architecture.as_ref(), threads);
    let footprint = QuantizeFootprint::new(architecture, scheme, data, threads)?;
    let peak_bytes = (process_bytes + footprint.memory_bytes).max(process::peak_so_far().unwrap_or(0));
    let verdict = ceiling.judge(peak_bytes);
    let plan = Plan { peak_bytes, disk_bytes: footprint.disk_bytes, ceiling: ceiling.clone(), verdict };
    if verdict != Verdict::WontFit {
        return Ok(plan);
    }
    if json {
        print(serde_json::to_value(&plan)?)?;
    }
    let uncalibrated = process_bytes + QuantizeFootprint::new(architecture, scheme, None, threads)?.memory_bytes;
    let advice = if uncalibrated <= ceiling.bytes {
        format!("leave out --calibrate, which then needs {}", bytes(uncalibrated))
    } else {
        "choose a smaller model".into()
    };
    Err(report::will_not_fit(peak_bytes, process::VARIATION_BYTES, ceiling, &advice).into())
}
