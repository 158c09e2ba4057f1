//! Writes a quantized copy of a model.

use std::path::Path;

use tightfit_model::internal::{CheckpointWriter, GgufModel, Storage, TensorSpec, is_gguf};
use tightfit_model::{Architecture, Checkpoint};
use tightfit_quant_core::{Deviation, Format, PackedTensor, Part, Scheme};

use crate::{Dataset, Error, calibration};

/// The most memory that describes one tensor, in the headers that are read and written. Once it is quantized, a tensor
/// may be stored as six.
const DESCRIPTION_BYTES: usize = 4096;
/// The most memory for file buffers and the thread pool's queues.
const FIXED_BYTES: usize = 64 << 10;

/// The memory and the temporary space that [`quantize`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuantizeFootprint {
    /// The most heap bytes that it holds at once, with the open checkpoint and without the data.
    pub memory_bytes: usize,
    /// The bytes of calibration's temporary file.
    pub disk_bytes: usize,
}

impl QuantizeFootprint {
    /// The footprint of quantizing a model of this architecture to `scheme`, on `threads` threads, and calibrated on
    /// `data` if that is given.
    ///
    /// # Errors
    /// If the scheme does not suit the model's shapes, or the data has no rows.
    pub fn new(
        architecture: &Architecture,
        scheme: Scheme,
        data: Option<&Dataset>,
        threads: usize,
    ) -> Result<Self, Error> {
        let storage = Storage::new(Some(scheme), None);
        // One tensor is held at a time, so the largest counts.
        let mut tensor_bytes = CheckpointWriter::WORKING_BYTES;
        for spec in architecture.tensors().iter().filter(|spec| spec.is_projection()) {
            let packing_bytes = storage.working_bytes(spec)?;
            // Writing INT8 converts the scales, in a copy.
            let writing_bytes = Format::from(scheme).part_bytes(&spec.shape, Part::Scales)?;
            tensor_bytes = tensor_bytes.max(storage.footprint(spec)? + packing_bytes.max(writing_bytes));
        }
        let (calibration_bytes, disk_bytes) = match data {
            Some(data) => calibration::footprint(architecture, scheme, data, threads)?,
            None => (0, 0),
        };
        let bookkeeping_bytes = DESCRIPTION_BYTES * architecture.tensors().len() + FIXED_BYTES;
        Ok(Self { memory_bytes: bookkeeping_bytes + tensor_bytes.max(calibration_bytes), disk_bytes })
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

impl QuantizedTensor {
    fn new(spec: &TensorSpec, bytes_after: usize, deviation: Option<Deviation>) -> Result<Self, Error> {
        let bytes_before = spec.stored.footprint(&spec.shape)?;
        Ok(Self { name: spec.name.clone(), parameters: spec.parameters(), bytes_before, bytes_after, deviation })
    }
}

/// Writes `checkpoint` to `folder` with its projections quantized to `scheme`. Its other tensors are converted to
/// `floats`, or else stay as they are stored. `progress` is told of each tensor once that is written.
///
/// It holds one tensor at a time or, to calibrate on `data`, half a layer: see [`QuantizeFootprint`].
///
/// # Errors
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
    let specs = checkpoint.architecture().tensors();
    for spec in specs.iter().filter(|spec| !spec.is_projection()) {
        let values = checkpoint.values(spec)?;
        writer.write_floats(spec, |start, out| values.read(start, out))?;
        let bytes_after = writer.format_of(spec).footprint(&spec.shape)?;
        progress(QuantizedTensor::new(spec, bytes_after, None)?)?;
    }

    let mut write_projection = |spec: &TensorSpec, tensor: &PackedTensor<'_>| -> Result<(), Error> {
        writer.write_packed(spec, tensor)?;
        let original = checkpoint.values(spec)?;
        let deviation = tensor.deviation_with(|start, out| original.read(start, out))?;
        progress(QuantizedTensor::new(spec, tensor.bytes(), Some(deviation))?)
    };
    if let Some(data) = data {
        calibration::run(checkpoint, scheme, data, folder, &mut write_projection)?;
    } else {
        for spec in specs.iter().filter(|spec| spec.is_projection()) {
            write_projection(spec, &checkpoint.read_packed(spec, scheme.into())?)?;
        }
    }
    let source = checkpoint.path();
    let tokenizer_files = if is_gguf(source) { GgufModel::open(source)?.tokenizer_files()? } else { Vec::new() };
    Ok(writer.finish_with(&tokenizer_files)?)
}
