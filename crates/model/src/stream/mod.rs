//! Weights that stay out of memory, and are read when a pass needs them.
//!
//! A tensor that its source holds in the needed format is read from there. Any other is packed once, into a temporary
//! file.

mod read_ahead;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Format, PackedTensor, Part, Quantizer};
use tightfit_store::internal::TemporaryFile;
use xxhash_rust::xxh3::Xxh3Default;

use crate::progress::TensorCounter;
use crate::{
    ByteLayout, Checkpoint, Error, Layer, LayerSlot, Projection, Slot, Slots, Storage, Streamed, Tensor, TensorSource,
    TensorSpec,
};
pub(crate) use read_ahead::ReadAhead;

/// The number of floats that are converted or checked at a time.
const CHUNK: usize = 1 << 17;
/// The parts that a streamed table can have, in order. Each has the same number of bytes for every row.
const TABLE_PARTS: [Part; 2] = [Part::Codes, Part::Scales];

/// Where a streamed tensor is read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Location {
    Source,
    /// `hash` is that of its bytes in the temporary file.
    Spill {
        offset: u64,
        hash: u64,
    },
}

#[derive(Debug)]
struct StreamedTensor {
    spec: TensorSpec,
    /// The format that it has in memory.
    format: Format,
    location: Location,
}

/// Reads the tensors that are streamed into buffers that its caller owns.
#[derive(Debug)]
pub(crate) struct StreamedTensors {
    source: Arc<dyn TensorSource>,
    spill: TemporaryFile,
    tensors: Slots<Box<StreamedTensor>>,
    /// The slot of the gate projection of every expert of the model, in order.
    experts: Vec<Slot>,
}

impl StreamedTensors {
    /// The heap bytes that [`prepare`](Self::prepare) takes for a moment, beyond one packed projection.
    pub const WORKING_BYTES: usize = size_of::<f32>() * CHUNK;

    /// Reads each tensor that is `streamed` once, which refuses what loading would refuse, unless hashing has done so
    /// already. Those that the source cannot give in the formats of `storage` go into a temporary file in `folder`.
    pub fn prepare(
        checkpoint: &Checkpoint,
        storage: &Storage,
        streamed: Streamed,
        folder: &Path,
        counter: &TensorCounter<'_>,
    ) -> Result<Self, Error> {
        let source = checkpoint.source.clone();
        let mut spill = TemporaryFile::new(folder);
        let mut tensors = Slots::new(checkpoint.architecture());
        let mut experts = Vec::new();
        let specs = checkpoint.architecture().tensors().iter().enumerate();
        for (index, spec) in specs.filter(|(_, spec)| streamed.covers(spec)) {
            let format = storage.format_of(spec);
            let is_ready = format == spec.stored && source.byte_layout(spec) == ByteLayout::Packed;
            let mut location = Location::Source;
            // A vector is small enough to convert each time that it is read.
            if !is_ready && !spec.is_vector() {
                location = spill_tensor(checkpoint, spec, format, &mut spill)?;
            } else if !checkpoint.is_known_to_be_sound(index) {
                // Decoding blocks checks them, and packing them again would take far longer.
                let checked = if format.block_type().is_some() { Format::F32 } else { format };
                pack_in_pieces(checkpoint, spec, checked, |_| Ok(()))?;
            }
            tensors.insert(spec.slot, Box::new(StreamedTensor { spec: spec.clone(), format, location }));
            if matches!(spec.slot.expert(), Some((_, Projection::Gate))) {
                experts.push(spec.slot);
            }
            counter.advance()?;
        }
        Ok(Self { source, spill, tensors, experts })
    }

    /// The hash of a tensor's bytes, if it is in the temporary file.
    pub fn spilled_hash(&self, slot: Slot) -> Option<u64> {
        match self.tensors.get(slot)?.location {
            Location::Spill { hash, .. } => Some(hash),
            Location::Source => None,
        }
    }

    /// Reads layer `index`, without its experts, over what `layer` holds. Only a tensor whose format or shape differs is
    /// allocated anew.
    pub fn read_layer(&self, index: usize, layer: &mut Layer<Tensor>) -> Result<(), Error> {
        for tensor in self.tensors.layers()[index].own_values() {
            let Slot::Layer(_, slot) = tensor.spec.slot else { unreachable!("it is in a layer") };
            self.read_tensor(tensor, layer.entry(slot).expect("a decoder's tensors have slots"))?;
        }
        Ok(())
    }

    pub fn has_experts(&self) -> bool {
        !self.experts.is_empty()
    }

    /// The index of a layer's expert among all of the model's.
    pub fn expert_index(&self, layer: usize, expert: usize) -> Option<usize> {
        let place = |slot: &Slot| (slot.layer(), slot.expert().map(|(own, _)| own));
        self.experts.binary_search_by_key(&(Some(layer), Some(expert)), place).ok()
    }

    /// Reads the expert with such an index as if it were the MLP of `layer`.
    pub fn read_expert(&self, index: usize, layer: &mut Layer<Tensor>) -> Result<(), Error> {
        let Slot::Layer(its_layer, LayerSlot::Expert(expert, _)) = self.experts[index] else {
            unreachable!("it is an expert's")
        };
        for projection in Projection::OF_EXPERT {
            let tensor = self.tensors.get(Slot::Layer(its_layer, LayerSlot::Expert(expert, projection)));
            let buffer = layer.entry(LayerSlot::Weight(projection)).expect("a layer has that slot");
            self.read_tensor(tensor.expect("an expert has all three"), buffer)?;
        }
        Ok(())
    }

    fn read_tensor(&self, tensor: &StreamedTensor, buffer: &mut Option<Tensor>) -> Result<(), Error> {
        // The old buffer is freed before the new one is allocated, as a plan counts only one.
        if buffer.as_ref().is_some_and(|held| !tensor.fits(held)) {
            *buffer = None;
        }
        let buffer = match buffer {
            Some(held) => held,
            empty => empty.insert(tensor.new_buffer()?),
        };
        match buffer {
            Tensor::Dense(vector) => {
                let values = vector.as_slice_mut().expect("a vector is contiguous");
                self.source.read_floats(&tensor.spec, 0, values)
            }
            Tensor::Packed(matrix) => {
                let mut start = 0;
                for part in matrix.parts_mut() {
                    self.read_bytes(tensor, start, part)?;
                    start += part.len();
                }
                Ok(())
            }
        }
    }

    /// A buffer for `rows` rows of a table, if that is streamed.
    pub fn table_buffer(&self, slot: Slot, rows: usize) -> Result<Option<PackedTensor<'static>>, Error> {
        let Some(table) = self.tensors.get(slot) else { return Ok(None) };
        let (all_rows, columns) = table.spec.matrix_shape();
        Ok(Some(PackedTensor::blank(&[rows.min(all_rows), columns], table.format, 0)?))
    }

    /// Reads rows of a table into the `buffer` that [`table_buffer`](Self::table_buffer) gave for it.
    pub fn read_rows(&self, slot: Slot, rows: Range<usize>, buffer: &mut PackedTensor<'static>) -> Result<(), Error> {
        let table = self.tensors.get(slot).expect("only a streamed table has a buffer");
        let (all_rows, columns) = table.spec.matrix_shape();
        if rows.end > all_rows || rows.len() > buffer.shape()[0] {
            let beyond = tightfit_quant_core::Error::OutOfRange { start: rows.start, end: rows.end, len: all_rows };
            return Err(beyond.into());
        }
        let mut part_start = 0;
        for (part, bytes) in TABLE_PARTS.into_iter().zip(buffer.parts_mut()) {
            let row_bytes = table.format.part_bytes(&[columns], part)?;
            if row_bytes > 0 {
                self.read_bytes(table, part_start + rows.start * row_bytes, &mut bytes[..rows.len() * row_bytes])?;
            }
            part_start += all_rows * row_bytes;
        }
        Ok(())
    }

    fn read_bytes(&self, tensor: &StreamedTensor, start: usize, out: &mut [u8]) -> Result<(), Error> {
        match tensor.location {
            Location::Source => self.source.read_bytes(&tensor.spec, start, out),
            Location::Spill { offset, .. } => Ok(self.spill.read(offset + start as u64, out)?),
        }
    }
}

impl StreamedTensor {
    /// Whether it can be read into the memory of `buffer`.
    fn fits(&self, buffer: &Tensor) -> bool {
        match buffer {
            Tensor::Dense(vector) => self.spec.is_vector() && vector.len() == self.spec.parameters(),
            Tensor::Packed(matrix) => {
                let footprint = self.format.footprint(&self.spec.shape);
                let has_same_size = footprint.is_ok_and(|bytes| bytes + self.spec.extra_bytes == matrix.bytes());
                matrix.format() == self.format && matrix.shape() == self.spec.shape && has_same_size
            }
        }
    }

    fn new_buffer(&self) -> Result<Tensor, Error> {
        if self.spec.is_vector() {
            return Ok(Tensor::Dense(Array2::zeros(self.spec.matrix_shape())));
        }
        Ok(Tensor::Packed(PackedTensor::blank(&self.spec.shape, self.format, self.spec.extra_bytes)?.into()))
    }
}

/// Appends a tensor to the temporary file, and hashes it on the way, which spares reading it again for a fingerprint.
fn spill_tensor(
    checkpoint: &Checkpoint,
    spec: &TensorSpec,
    format: Format,
    spill: &mut TemporaryFile,
) -> Result<Location, Error> {
    let offset = spill.reserved();
    let mut hasher = Xxh3Default::new();
    pack_in_pieces(checkpoint, spec, format, |bytes| {
        hasher.update(bytes);
        Ok(spill.append(bytes)?)
    })?;
    Ok(Location::Spill { offset, hash: hasher.digest() })
}

/// Gives `write` the bytes that a tensor has in `format`, in order. A quantized projection is packed whole, and any
/// other tensor a chunk at a time.
fn pack_in_pieces(
    checkpoint: &Checkpoint,
    spec: &TensorSpec,
    format: Format,
    mut write: impl FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    if format.scheme().is_some() && spec.layer().is_some() {
        return checkpoint.read_packed(spec, format)?.parts_mut().try_for_each(|part| write(part));
    }
    let values = checkpoint.values(spec)?;
    // A table's scales follow all of its codes. Packing it a second time for them spares keeping them.
    for part in TABLE_PARTS {
        if format.part_bytes(&spec.shape, part)? == 0 {
            continue;
        }
        for start in (0..spec.parameters()).step_by(CHUNK) {
            let len = CHUNK.min(spec.parameters() - start);
            match Quantizer::new(format).pack_with(&[len], |offset, out| values.read(start + offset, out)) {
                Ok(chunk) => write(chunk.part(part))?,
                Err(Error::Format(cause)) => {
                    let problem = format!("cannot be loaded as {format}: from value {start} on, {cause}");
                    return Err(checkpoint.source.tensor_error(spec, problem));
                }
                Err(other) => return Err(other),
            }
        }
    }
    Ok(())
}
