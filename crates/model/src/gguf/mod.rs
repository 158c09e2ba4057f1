//! Writing models and adapters for llama.cpp.

mod container;
mod conversion;
mod metadata;
mod types;

use std::path::Path;

use tightfit_quant_core::ndarray::ArrayView2;

use crate::writer::chunk_len;
use crate::{Architecture, Error, Slot, TensorSpec};
use container::{Container, TensorEntry};
use conversion::Conversion;
pub use metadata::GgufMetadata;
pub use types::GgufType;

/// The name of the tensor that holds Llama 3's rotary scaling.
const ROPE_FACTORS: &str = "rope_freqs.weight";

/// Writes a model as GGUF, a few rows of a tensor at a time. Nothing appears until [`finish`](Self::finish).
#[derive(Debug)]
pub struct GgufWriter<'a> {
    conversion: Conversion<'a>,
    dtype: GgufType,
    container: Container,
    remaining: &'a [TensorSpec],
}

/// The adapter on one weight `W`, which turns it into `W + scale · b · a`.
#[derive(Clone, Copy, Debug)]
pub struct GgufAdapter<'a> {
    /// The weight that it adapts.
    pub spec: &'a TensorSpec,
    /// Its shape is `[rank, inputs]`.
    pub a: ArrayView2<'a, f32>,
    /// Its shape is `[outputs, rank]`.
    pub b: ArrayView2<'a, f32>,
    /// What the product is multiplied by.
    pub scale: f32,
}

impl GgufAdapter<'_> {
    /// The alpha that gives its scale in llama.cpp, which divides by the rank.
    fn alpha(&self) -> f32 {
        self.scale * self.a.nrows() as f32
    }
}

/// The type that a tensor takes in a file of `dtype`. llama.cpp needs vectors and learned positions in f32.
fn tensor_type(spec: &TensorSpec, dtype: GgufType) -> GgufType {
    match spec.shape[..] {
        [_, columns] if spec.slot != Slot::Positions => dtype.for_columns(columns),
        _ => GgufType::F32,
    }
}

impl<'a> GgufWriter<'a> {
    /// Checks that a model can be written. If llama.cpp ignores its sliding window, this returns the number of tokens
    /// that its context is limited to.
    ///
    /// # Errors
    /// If llama.cpp would run the model differently from transformers.
    pub fn check(architecture: &Architecture) -> Result<Option<usize>, Error> {
        let conversion = Conversion::new(architecture)?;
        conversion.settings()?;
        Ok(conversion.ignored_window())
    }

    /// Starts a file with its matrices in `dtype`. `extra` holds the model's name and its tokenizer.
    ///
    /// # Errors
    /// If [`check`](Self::check) refuses the model, or the file cannot be written.
    pub fn create(
        architecture: &'a Architecture,
        path: &Path,
        dtype: GgufType,
        extra: &GgufMetadata,
    ) -> Result<Self, Error> {
        let conversion = Conversion::new(architecture)?;
        let mut general = GgufMetadata::default();
        general.add("general.architecture", conversion.family);
        general.add("general.type", "model");
        general.add("general.file_type", dtype.file_type_id());
        general.add("general.quantization_version", 2u32);

        let rope_factors = conversion.rope_factors();
        let mut entries = Vec::new();
        if let Some(factors) = &rope_factors {
            entries.push(TensorEntry { name: ROPE_FACTORS.into(), shape: vec![factors.len()], dtype: GgufType::F32 });
        }
        for spec in architecture.tensors() {
            let name = conversion.tensor_name(spec);
            entries.push(TensorEntry { name, shape: spec.shape.clone(), dtype: tensor_type(spec, dtype) });
        }

        let mut container = Container::create(path, &[&general, &conversion.settings()?, extra], &entries)?;
        if let Some(factors) = &rope_factors {
            container.append_tensor(ROPE_FACTORS, GgufType::F32, factors)?;
        }
        Ok(Self { conversion, dtype, container, remaining: architecture.tensors() })
    }

    /// The tensor that [`write`](Self::write) will write, or `None` once all are written.
    pub fn next_tensor(&self) -> Option<&'a TensorSpec> {
        self.remaining.first()
    }

    /// Writes the next tensor. `read(start, out)` must fill `out` from row-major position `start`, and is asked for
    /// whole rows of a matrix.
    ///
    /// # Errors
    /// If `read` fails, a value does not fit the file's type, or the file cannot be written.
    pub fn write<E: From<Error>>(&mut self, mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>) -> Result<(), E> {
        let Some(spec) = self.remaining.split_off_first() else { return Ok(()) };
        let row_len: usize = spec.shape[1..].iter().product();
        let chunk_len = chunk_len(spec);
        let mut buffer = vec![0.0; chunk_len];
        for start in (0..spec.parameters()).step_by(chunk_len) {
            let chunk = &mut buffer[..chunk_len.min(spec.parameters() - start)];
            if self.conversion.is_interleaved(spec) {
                let first_row = start / row_len;
                for (index, row) in chunk.chunks_mut(row_len).enumerate() {
                    read(self.conversion.original_row(spec, first_row + index) * row_len, row)?;
                }
            } else {
                read(start, chunk)?;
            }
            self.conversion.adjust(spec, chunk);
            self.container.append_rows(&spec.name, tensor_type(spec, self.dtype), chunk)?;
        }
        Ok(self.container.align()?)
    }

    /// Puts the file in place.
    ///
    /// # Errors
    /// If a tensor has not been written, or the file cannot be.
    pub fn finish(self) -> Result<(), Error> {
        match self.next_tensor() {
            Some(spec) => Err(Error::NotLoaded(spec.name.clone())),
            None => self.container.finish(),
        }
    }

    /// Writes a file of adapters, which llama.cpp puts on a base model.
    ///
    /// # Errors
    /// If llama.cpp cannot run the model, an adapter does not fit its weight, or the file cannot be written.
    pub fn write_adapter(
        architecture: &Architecture,
        path: &Path,
        dtype: GgufType,
        adapters: &[GgufAdapter<'_>],
    ) -> Result<(), Error> {
        let conversion = Conversion::new(architecture)?;
        // The file has one alpha. An adapter with another makes up the difference in its B.
        let alpha = adapters.first().map(GgufAdapter::alpha).filter(|alpha| alpha.is_normal()).unwrap_or(1.0);
        let mut metadata = GgufMetadata::default();
        metadata.add("general.architecture", conversion.family);
        metadata.add("general.type", "adapter");
        metadata.add("adapter.type", "lora");
        metadata.add("adapter.lora.alpha", alpha);

        let mut entries = Vec::new();
        for GgufAdapter { spec, a, b, .. } in adapters {
            tightfit_quant_core::Error::check_shape("the adapter's update", &[b.nrows(), a.ncols()], &spec.shape)?;
            for (suffix, matrix) in [("lora_a", a), ("lora_b", b)] {
                let name = format!("{}.{suffix}", conversion.tensor_name(spec));
                let dtype = dtype.for_columns(matrix.ncols());
                entries.push(TensorEntry { name, shape: matrix.shape().into(), dtype });
            }
        }

        let mut container = Container::create(path, &[&metadata], &entries)?;
        let (entry_pairs, _) = entries.as_chunks();
        for (adapter, [a_entry, b_entry]) in adapters.iter().zip(entry_pairs) {
            let a: Vec<f32> = adapter.a.iter().copied().collect();
            container.append_tensor(&a_entry.name, a_entry.dtype, &a)?;

            let factor = adapter.alpha() / alpha;
            let mut b = Vec::with_capacity(adapter.b.len());
            for row in 0..adapter.b.nrows() {
                let original = adapter.b.row(conversion.original_row(adapter.spec, row));
                b.extend(original.iter().map(|value| value * factor));
            }
            container.append_tensor(&b_entry.name, b_entry.dtype, &b)?;
        }
        container.finish()
    }
}
