//! `tightfit quantize` against its plan.

use anyhow::{Context, Result};
use tightfit_model::internal::CONFIG_FILE;
use tightfit_model::{Architecture, Checkpoint};
use tightfit_planner::Phase;
use tightfit_trainer::{Dataset, QuantizeFootprint, Reading, Tokenizer, quantize};

use super::{Workspace, process};
use crate::{Row, Usage, synthetic};

/// The name of each case, and its flags.
const CASES: [(&str, &str); 3] = [
    ("quantizing to NF4", "--quant nf4"),
    ("calibrating NF4", "--quant nf4 --calibrate rows.jsonl"),
    ("calibrating INT8, tiny rows", "--quant int8 --calibrate tiny.jsonl"),
];

/// Quantizes the workspace's model in each way, first as a process and then on this process's heap.
pub(super) fn measure(workspace: &Workspace<'_>) -> Result<Vec<Row>> {
    let folder = workspace.folder;
    let source = folder.join("model");
    let out = folder.join("quantized");
    let tokenizer = Tokenizer::load(&source, synthetic::WORDS)?;
    let mut rows = Vec::new();
    let can_calibrate = Architecture::read(&source.join(CONFIG_FILE))?.dimensions().has_plain_layers();
    for (case, flags) in CASES.into_iter().filter(|(_, flags)| can_calibrate || !flags.contains("--calibrate")) {
        let result = workspace.run_command(&format!("quantize model --out quantized --overwrite {flags}"))?;
        let scheme = serde_json::from_value(result["scheme"].clone())?;
        let data = match flags.split_once("--calibrate ") {
            Some((_, file)) => Some(Dataset::read(&folder.join(file), &tokenizer, &Reading::new(512))?.0),
            None => None,
        };
        let (footprint, whole) = workspace.allocator.measure(|| {
            let checkpoint = Checkpoint::open(&source)?;
            quantize(&checkpoint, scheme, None, data.as_ref(), &out, &mut |_| Ok(()))?;
            QuantizeFootprint::new(checkpoint.architecture(), scheme, data.as_ref(), rayon::current_num_threads())
        });
        let row = Row::new(&workspace.section, case, footprint?.memory_bytes, whole, Usage::default());
        let planned_bytes = result["planned_peak_bytes"].as_u64().context("quantize gave no plan")? as usize;
        rows.push(Row { process: process(&result, planned_bytes, Phase::Save), ..row });
    }
    Ok(rows)
}
