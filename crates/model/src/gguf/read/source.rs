//! The tensor source for GGUF files. It undoes llama.cpp's orders as it reads, and leaves each block as it is.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Map, Value};
use tightfit_quant_core::internal::HeadOrder;
use tightfit_quant_core::{BlockType, Format, PackedTensor, Part};
use tightfit_store::internal::WatchedFile;

use super::header::TensorEntry;
use super::{GgufModel, tensor_error};
use crate::gguf::conversion::Conversion;
use crate::gguf::tensors::{Adjustment, Order};
use crate::gguf::types::format_of_id;
use crate::writer::safetensors_dtype;
use crate::{Architecture, ByteLayout, Error, Slot, StoredTensor, TensorSource, TensorSpec};

/// The starts of the names of tensors outside the text model. Ollama's files have their image and sound encoders.
const LEFT_OUT: [&str; 7] = ["v.", "mm.", "a.", "model.vision_tower.", "model.audio_tower.", "mtp.", "rope_"];
/// Ends of llama.cpp's names, each with what Ollama's files may have in its place.
const OLLAMAS_NAMES: [(&str, &str); 2] = [("ssm_dt.bias", "ssm_dt"), ("token_embd_norm.weight", "output_norm.weight")];
/// The values that are decoded at a time, from bytes on the stack.
const CHUNK: usize = 8192;

#[derive(Debug)]
pub(super) struct GgufSource {
    files: Vec<WatchedFile>,
    tensors: HashMap<Slot, Stored>,
    config: Map<String, Value>,
    /// The start of the text model's names here, and that in a folder which has no other model.
    prefixes: [&'static str; 2],
}

/// Where one tensor is, and how llama.cpp has changed it.
#[derive(Debug)]
struct Stored {
    name: String,
    file: usize,
    offset: u64,
    format: Format,
    rows: Order,
    columns: Order,
    adjustment: Adjustment,
}

impl GgufSource {
    pub fn new(mut model: GgufModel, architecture: &Architecture, config: Map<String, Value>) -> Result<Self, Error> {
        let conversion = Conversion::new(architecture)?;
        let mut tensors = HashMap::new();
        for spec in architecture.tensors() {
            let name = conversion.tensor_name(spec);
            let in_ollama =
                OLLAMAS_NAMES.iter().find_map(|(usual, own)| Some(format!("{}{own}", name.strip_suffix(usual)?)));
            let Some((file, entry)) = model.tensors.get(&name).or_else(|| model.tensors.get(&in_ollama?)) else {
                return Err(tensor_error(model.path(), &name, "is missing"));
            };
            let [rows, columns] = conversion.orders(spec);
            let format = checked_format(entry, &conversion.shape(spec), columns)
                .map_err(|problem| tensor_error(model.files[*file].path(), &entry.name, problem))?;
            let adjustment = conversion.adjustment(spec);
            let earlier_experts = spec.slot.expert().map_or(0, |(expert, _)| expert);
            let offset = entry.offset.saturating_add(format.code_bytes(earlier_experts * spec.parameters()) as u64);
            tensors.insert(
                spec.slot,
                Stored { name: entry.name.clone(), file: *file, offset, format, rows, columns, adjustment },
            );
        }
        for stored in tensors.values() {
            model.tensors.remove(&stored.name);
        }
        if let Some(name) = model.tensors.keys().filter(|name| !is_left_out(name, architecture, &model)).min() {
            return Err(tensor_error(model.path(), name, format!("has no place in a {} model", conversion.family)));
        }
        let prefix = architecture.text_family.prefix;
        let prefixes = [prefix, if architecture.wrapper.is_some() { "model." } else { prefix }];
        Ok(Self { files: model.files, tensors, config, prefixes })
    }

    fn find(&self, spec: &TensorSpec) -> Result<(&Stored, &WatchedFile), Error> {
        let stored = self.tensors.get(&spec.slot).ok_or_else(|| Error::NotLoaded(spec.name.clone()))?;
        Ok((stored, &self.files[stored.file]))
    }
}

/// Whether the text model can do without the tensor of this name, as llama.cpp does.
fn is_left_out(name: &str, architecture: &Architecture, model: &GgufModel) -> bool {
    let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let Some((Ok(layer), module)) = in_layer.map(|(number, module)| (number.parse::<usize>(), module)) else {
        return LEFT_OUT.iter().any(|start| name.starts_with(start));
    };
    match architecture.layers().get(layer) {
        // Such layers only guess further tokens.
        None => model.metadata.keys().any(|key| key.ends_with(".nextn_predict_layers")),
        Some(spec) => {
            let borrows_keys = spec.mixer.attention().is_some_and(|attention| attention.borrows_keys());
            borrows_keys && ["attn_k.", "attn_v.", "attn_k_norm."].iter().any(|start| module.starts_with(start))
        }
    }
}

/// The format of a tensor that must have this `shape`. The error continues the sentence "tensor `name` …".
fn checked_format(entry: &TensorEntry, shape: &[usize], columns: Order) -> Result<Format, String> {
    let without_ones = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&side| side != 1));
    if without_ones(&entry.shape) != without_ones(shape) {
        return Err(format!("has shape {:?}, but the file's metadata call for {shape:?}", entry.shape));
    }
    let format = match (format_of_id(entry.type_id)?, columns) {
        (Format::Blocks(blocks), Order::ValueHeads { head_size, sizes, .. }) => {
            let [groups, group_heads, head_size] = [sizes.key_heads, sizes.group(), head_size].map(|size| size as u16);
            Format::Blocks(blocks.with_head_order(HeadOrder { groups, group_heads, head_size }))
        }
        (format, _) => format,
    };
    format.footprint(shape).map_err(|cause| format!("cannot be read: {cause}"))?;
    Ok(format)
}

impl Stored {
    /// Where the `unit` at `position` lies in the file's tensor, and how many from there on follow each other in both. A
    /// row is `row_len` units, and a column is `column_len`.
    fn stretch(&self, position: usize, row_len: usize, column_len: Option<usize>) -> (usize, usize) {
        let (row, rows) = self.rows.stored(position / row_len);
        let within = position % row_len;
        match column_len.filter(|_| self.columns != Order::Same) {
            None => (row * row_len + within, rows.saturating_mul(row_len) - within),
            Some(len) => {
                let (column, columns) = self.columns.stored(within / len);
                (row * row_len + column * len + within % len, columns * len - within % len)
            }
        }
    }

    /// Fills `out` with the values from `start` in the file's order.
    fn decode(&self, file: &WatchedFile, block_type: BlockType, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let format = Format::from(block_type);
        // No block takes two bytes a value, which leaves room for those that are cut at either end.
        let mut buffer = [0; 2 * CHUNK];
        for (start, out) in (start..).step_by(CHUNK).zip(out.chunks_mut(CHUNK)) {
            let skipped = start % block_type.values();
            let len = (skipped + out.len()).next_multiple_of(block_type.values());
            let bytes = &mut buffer[..format.code_bytes(len)];
            file.read_bytes(self.offset + format.code_bytes(start - skipped) as u64, bytes)?;
            let blocks = PackedTensor::from_parts(&[len], format, [(Part::Codes, &*bytes)]);
            let problem = "is damaged: it has a scale that is not finite";
            blocks.map_err(|_| tensor_error(file.path(), &self.name, problem))?.decode_into(skipped, out)?;
        }
        Ok(())
    }
}

impl TensorSource for GgufSource {
    fn path(&self) -> &Path {
        self.files[0].path()
    }

    fn config(&self) -> Result<Map<String, Value>, Error> {
        Ok(self.config.clone())
    }

    fn describe(&self, spec: &TensorSpec) -> Result<Option<StoredTensor>, Error> {
        Ok(self.tensors.get(&spec.slot).map(|stored| stored.format.into()))
    }

    fn byte_layout(&self, _spec: &TensorSpec) -> ByteLayout {
        ByteLayout::Packed
    }

    fn read_bytes(&self, spec: &TensorSpec, mut start: usize, mut out: &mut [u8]) -> Result<(), Error> {
        let (stored, file) = self.find(spec)?;
        if start.saturating_add(out.len()) > stored.format.code_bytes(spec.parameters()) {
            return Err(self.tensor_error(spec, "has fewer bytes than were asked for".into()));
        }
        let row_bytes = stored.format.code_bytes(spec.shape[1..].iter().product());
        // Blocks keep the file's order of columns, which their format tells.
        let column_bytes = stored.format.is_float().then(|| stored.format.code_bytes(1));
        while !out.is_empty() {
            let (position, len) = stored.stretch(start, row_bytes, column_bytes);
            let stretch = out.split_off_mut(..len.min(out.len())).expect("it has that many");
            file.read_bytes(stored.offset + position as u64, stretch)?;
            start += stretch.len();
        }
        Ok(())
    }

    fn read_floats(&self, spec: &TensorSpec, mut start: usize, mut out: &mut [f32]) -> Result<(), Error> {
        let (stored, file) = self.find(spec)?;
        if start.saturating_add(out.len()) > spec.parameters() {
            return Err(self.tensor_error(spec, "has fewer values than were asked for".into()));
        }
        while !out.is_empty() {
            let (position, len) = stored.stretch(start, spec.shape[1..].iter().product(), Some(1));
            let stretch = out.split_off_mut(..len.min(out.len())).expect("it has that many");
            match stored.format.block_type() {
                Some(block_type) => stored.decode(file, block_type, position, stretch)?,
                None => {
                    let offset = stored.offset + stored.format.code_bytes(position) as u64;
                    file.read_floats(safetensors_dtype(stored.format), offset, stretch)?;
                }
            }
            stored.adjustment.undo(stretch);
            start += stretch.len();
        }
        Ok(())
    }

    fn read_quantized(&self, spec: &TensorSpec) -> Result<PackedTensor<'static>, Error> {
        let mut tensor = PackedTensor::blank(&spec.shape, spec.stored, 0)?;
        self.read_bytes(spec, 0, tensor.parts_mut().next().expect("the blocks come first"))?;
        match PackedTensor::from_parts(&spec.shape, spec.stored, [(Part::Codes, tensor.part(Part::Codes))]) {
            Ok(_) => Ok(tensor),
            Err(cause) => Err(self.tensor_error(spec, format!("is damaged: {cause}"))),
        }
    }

    fn refuse_unknown_tensors(&self, _architecture: &Architecture) -> Result<(), Error> {
        // Opening it has done so.
        Ok(())
    }

    fn published_name(&self, spec: &TensorSpec) -> String {
        let [own, published] = self.prefixes;
        spec.name.strip_prefix(own).map_or(spec.name.clone(), |rest| format!("{published}{rest}"))
    }

    fn tensor_error(&self, spec: &TensorSpec, problem: String) -> Error {
        match self.tensors.get(&spec.slot) {
            Some(stored) => tensor_error(self.files[stored.file].path(), &stored.name, problem),
            None => tensor_error(self.path(), &spec.name, problem),
        }
    }
}
