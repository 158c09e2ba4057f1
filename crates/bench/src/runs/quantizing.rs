//! `tightfit quantize` against its plan.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use tightfit_model::Checkpoint;
use tightfit_planner::Phase;
use tightfit_trainer::{Dataset, QuantizeFootprint, Reading, Tokenizer, quantize};

use crate::report::error;
use crate::{CountingAllocator, Process, Row, Usage, synthetic};

const CASES: [(&str, &str); 3] = [
    ("quantizing to NF4", "--quant nf4"),
    ("calibrating NF4", "--quant nf4 --calibrate rows.jsonl"),
    ("calibrating INT8, tiny rows", "--quant int8 --calibrate tiny.jsonl"),
];

/// Quantizes the model in `folder` in each way: with `command` for the process's peak, and here for the heap's.
pub(super) fn measure(
    allocator: &CountingAllocator,
    folder: &Path,
    model: &str,
    command: &dyn Fn(&str) -> Result<Value>,
) -> Result<Vec<Row>> {
    let (source, out) = (folder.join("model"), folder.join("quantized"));
    let tokenizer = Tokenizer::load(&source, synthetic::WORDS)?;
    let mut rows = Vec::new();
    for (case, flags) in CASES {
        let result = command(&format!("quantize model --out quantized --overwrite {flags}"))?;
        let scheme = serde_json::from_value(result["scheme"].clone())?;
        let data = match flags.split_once("--calibrate ") {
            Some((_, file)) => Some(Dataset::read(&folder.join(file), &tokenizer, &Reading::new(512))?.0),
            None => None,
        };
        let (footprint, whole) = allocator.measure(|| {
            let checkpoint = Checkpoint::open(&source)?;
            quantize(&checkpoint, scheme, None, data.as_ref(), &out, &mut |_| Ok(()))?;
            QuantizeFootprint::new(checkpoint.architecture(), scheme, data.as_ref(), rayon::current_num_threads())
        });
        let row = Row::new(&format!("Training {model}"), case, footprint?.memory_bytes, whole, Usage::default());
        let planned_bytes = result["planned_peak_bytes"].as_u64().context("quantize gave no plan")? as usize;
        let process = result["peak_rss_bytes"].as_u64().map(|rss_bytes| Process {
            planned_bytes,
            rss_bytes: rss_bytes as usize,
            error: error(planned_bytes, rss_bytes as usize),
            phase: Phase::Save,
            tokens_per_second: None,
        });
        rows.push(Row { process, ..row });
    }
    Ok(rows)
}
