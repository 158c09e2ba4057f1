//! Writing a quantized copy of a model.

use std::path::Path;

use tightfit_model::{Architecture, Checkpoint, CheckpointWriter, Storage, TensorSpec};
use tightfit_quant_core::{Deviation, Format, PackedTensor, Part, Scheme};

use crate::{Dataset, Error, calibration};

/// Bounds what describes one tensor in the headers that are read and written, where it may be six tensors.
const DESCRIPTION_BYTES: usize = 4096;
/// Bounds file buffers and the thread pool's queues.
const FIXED_BYTES: usize = 64 << 10;

/// What [`quantize`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuantizeFootprint {
    /// The most heap bytes that it holds at once, with the open checkpoint and without the data.
    pub memory_bytes: usize,
    /// The bytes of calibration's temporary file.
    pub disk_bytes: usize,
}

impl QuantizeFootprint {
    /// For quantizing a model of this architecture to `scheme`, on `threads` threads and calibrated on any `data`.
    ///
    /// # Errors
    ///
    /// If the scheme does not suit the model's shapes, or the data has no rows.
    pub fn new(
        architecture: &Architecture,
        scheme: Scheme,
        data: Option<&Dataset>,
        threads: usize,
    ) -> Result<Self, Error> {
        let storage = Storage::new(Some(scheme), None);
        let mut working = CheckpointWriter::WORKING_BYTES;
        for spec in architecture.tensors().iter().filter(|spec| spec.is_projection()) {
            // Writing INT8 converts the scales, in a copy.
            let writing = Format::from(scheme).part_bytes(&spec.shape, Part::Scales)?;
            working = working.max(storage.footprint(spec)? + storage.working_bytes(spec)?.max(writing));
        }
        let (calibrating, disk_bytes) = match data {
            Some(data) => calibration::footprint(architecture, scheme, data, threads)?,
            None => (0, 0),
        };
        let bookkeeping = DESCRIPTION_BYTES * architecture.tensors().len() + FIXED_BYTES;
        Ok(Self { memory_bytes: bookkeeping + working.max(calibrating), disk_bytes })
    }
}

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
/// It holds one tensor at a time or, to calibrate on `data`, half a layer: see [`QuantizeFootprint`]. `progress` is told
/// of each tensor.
///
/// # Errors
///
/// If the model is quantized already or has a value that is not finite, or a file cannot be read or written. An error
/// from `progress` ends the work. After any error, no file is left in `folder`.
pub fn quantize(
    checkpoint: &Checkpoint,
    scheme: Scheme,
    floats: Option<Format>,
    data: Option<&Dataset>,
    folder: &Path,
    progress: &mut dyn FnMut(QuantizedTensor) -> Result<(), Error>,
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
        })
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
        Some(data) => calibration::run(checkpoint, scheme, data, folder, &mut write)?,
        None => {
            let mut projections = specs.iter().filter(|spec| spec.is_projection());
            projections.try_for_each(|spec| write(spec, &checkpoint.read_packed(spec, scheme.into())?))?;
        }
    }
    Ok(writer.finish()?)
}
