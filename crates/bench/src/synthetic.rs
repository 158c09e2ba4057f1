//! Models and data with made-up values.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;
use tightfit_model::{Architecture, CONFIG_FILE, WEIGHTS_FILE};
use tightfit_quant_core::Random;
use tightfit_quant_core::half::bf16;
use tightfit_store::{AtomicFile, Dtype, TensorInfo, TensorWriter};
use tightfit_trainer::Dataset;

/// Writes a model's folder with random bf16 weights.
pub fn write_model(folder: &Path, config: &Value, seed: u64) -> Result<()> {
    tightfit_store::write_json(&folder.join(CONFIG_FILE), config)?;
    let architecture = Architecture::read(&folder.join(CONFIG_FILE))?;
    let tensors = architecture.tensors().iter().map(|spec| TensorInfo::new(&spec.name, Dtype::Bf16, &spec.shape));
    let mut writer = TensorWriter::new(AtomicFile::create(&folder.join(WEIGHTS_FILE))?, tensors, &[("format", "pt")])?;
    for spec in architecture.tensors() {
        let (random, centre) = (Random::new(seed).named(&spec.name), if spec.shape.len() == 1 { 1.0 } else { 0.0 });
        for at in 0..spec.parameters() as u64 {
            writer.write_all(&bf16::from_f32(centre + (random.uniform(at) - 0.5) / 16.0).to_le_bytes())?;
        }
    }
    Ok(writer.finish()?.commit()?)
}

/// Rows of from half to all of `longest` tokens, whose second halves are targets.
pub(crate) fn data(rows: usize, longest: usize, vocabulary: usize) -> Dataset {
    let mut data = Dataset::default();
    for row in 0..rows {
        let (random, len) = (Random::new(row as u64), longest - row * longest / (2 * rows));
        data.push_row((0..len).map(|at| ((random.bits(at as u64) % vocabulary as u64) as u32, at >= len / 2)));
    }
    data
}
