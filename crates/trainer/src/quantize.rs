//! Writing a quantized copy of a model.

use std::path::Path;

use tightfit_model::{Checkpoint, CheckpointWriter, Storage, TensorSpec};
use tightfit_quant_core::{Deviation, Format, PackedTensor, Scheme};

use crate::{Dataset, Error, calibration};

/// What became of one tensor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizedTensor {
    /// Its name in the checkpoint.
    pub name: String,
    /// Its number of values.
    pub parameters: usize,
    /// Its size as it was stored.
    pub bytes_before: usize,
    /// Its size now, scales included.
    pub bytes_after: usize,
    /// How far its values moved, unless it stayed in floats.
    pub deviation: Option<Deviation>,
}

/// Writes `checkpoint` to `folder` with its projections in `scheme` and its other tensors in `floats`, or as stored.
/// It holds one tensor at a time or, to calibrate on `data`, one layer. `progress` is told of each tensor.
pub fn quantize(
    checkpoint: &Checkpoint,
    (scheme, floats): (Scheme, Option<Format>),
    data: Option<&Dataset>,
    folder: &Path,
    progress: &mut dyn FnMut(QuantizedTensor),
) -> Result<(), Error> {
    let mut writer = CheckpointWriter::create(checkpoint, folder, Storage::new(Some(scheme), floats))?;
    let mut report = |spec: &TensorSpec, bytes_after, deviation| -> Result<(), Error> {
        let bytes_before = spec.stored.footprint(&spec.shape)?;
        progress(QuantizedTensor {
            name: spec.name.clone(),
            parameters: spec.parameters(),
            bytes_before,
            bytes_after,
            deviation,
        });
        Ok(())
    };
    let specs = checkpoint.architecture().tensors();
    for spec in specs.iter().filter(|spec| !spec.is_projection()) {
        let values = checkpoint.values(spec)?;
        writer.write_floats(spec, |start, out| values.read(start, out))?;
        report(spec, writer.format_of(spec).footprint(&spec.shape)?, None)?;
    }
    let mut write = |spec: &TensorSpec, tensor: &PackedTensor<'_>| {
        writer.write_packed(spec, tensor)?;
        let values = checkpoint.values(spec)?;
        report(spec, tensor.bytes(), Some(tensor.deviation_with(|start, out| values.read(start, out))?))
    };
    match data {
        Some(data) => calibration::run(checkpoint, scheme, data, &mut write)?,
        None => {
            let mut projections = specs.iter().filter(|spec| spec.is_projection());
            projections.try_for_each(|spec| write(spec, &checkpoint.read_packed(spec, scheme.into())?))?;
        }
    }
    Ok(writer.finish()?)
}
