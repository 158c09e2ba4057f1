//! Writing models and adapters for llama.cpp.

mod container;
mod layout;

use std::path::Path;

use tightfit_quant_core::ndarray::ArrayView2;

use crate::writer::piece_len;
use crate::{Architecture, Error, Slot, TensorSpec};
use container::{Container, Entry};
pub use container::{GgufMetadata, GgufType};
use layout::Layout;

/// Writes a model as GGUF, a piece of a tensor at a time. Nothing appears until [`finish`](Self::finish).
#[derive(Debug)]
pub struct GgufWriter<'a> {
    layout: Layout<'a>,
    kind: GgufType,
    container: Container,
    remaining: &'a [TensorSpec],
}

/// One adapted weight: `W + scale · b · a`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct GgufAdapter<'a> {
    pub spec: &'a TensorSpec,
    pub a: ArrayView2<'a, f32>,
    pub b: ArrayView2<'a, f32>,
    pub scale: f32,
}

fn type_of(spec: &TensorSpec, kind: GgufType) -> GgufType {
    match spec.shape[..] {
        [_, width] if spec.slot != Slot::Positions => kind.for_rows_of(width),
        _ => GgufType::F32,
    }
}

impl<'a> GgufWriter<'a> {
    /// Refuses a model that llama.cpp would run differently. Returns the context that it is limited to, if llama.cpp
    /// ignores its sliding window.
    pub fn check(architecture: &Architecture) -> Result<Option<usize>, Error> {
        let layout = Layout::new(architecture)?;
        layout.settings().map(|_| layout.ignored_window())
    }

    /// Starts a file with its matrices in `kind`. `extra` has its name and its tokenizer.
    pub fn create(
        architecture: &'a Architecture,
        path: &Path,
        kind: GgufType,
        extra: &GgufMetadata,
    ) -> Result<Self, Error> {
        const FACTORS: &str = "rope_freqs.weight";
        let (layout, mut general) = (Layout::new(architecture)?, GgufMetadata::default());
        general.add("general.architecture", layout.name);
        general.add("general.type", "model");
        general.add("general.file_type", kind.numbers().1);
        general.add("general.quantization_version", 2u32);
        let (factors, mut entries) = (layout.rope_factors(), Vec::new());
        entries.extend(factors.iter().map(|all| Entry {
            name: FACTORS.into(),
            shape: vec![all.len()],
            kind: GgufType::F32,
        }));
        for spec in architecture.tensors() {
            entries.push(Entry {
                name: layout.tensor_name(spec),
                shape: spec.shape.clone(),
                kind: type_of(spec, kind),
            });
        }
        let mut container = Container::create(path, &[&general, &layout.settings()?, extra], &entries)?;
        factors
            .iter()
            .try_for_each(|all| container.append(FACTORS, GgufType::F32, all).and_then(|()| container.align()))?;
        Ok(Self { layout, kind, container, remaining: architecture.tensors() })
    }

    /// The tensor that is due.
    pub fn next_tensor(&self) -> Option<&'a TensorSpec> {
        self.remaining.first()
    }

    /// Writes that tensor. `read(start, out)` fills `out` from row-major position `start`, in whole rows of a matrix.
    pub fn write<E: From<Error>>(&mut self, mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>) -> Result<(), E> {
        let Some(spec) = self.remaining.split_off_first() else { return Ok(()) };
        let (layout, width, mut buffer) = (self.layout, spec.shape[1..].iter().product(), vec![0.0; piece_len(spec)]);
        for start in (0..spec.parameters()).step_by(buffer.len()) {
            let len = buffer.len().min(spec.parameters() - start);
            let piece = &mut buffer[..len];
            if layout.is_interleaved(spec) {
                let mut rows = (start / width..).zip(piece.chunks_mut(width));
                rows.try_for_each(|(row, out)| read(layout.source_of(row) * width, out))?;
            } else {
                read(start, piece)?;
            }
            if let Some((offset, factor)) = layout.adjustment(spec) {
                piece.iter_mut().for_each(|value| *value = (*value + offset) * factor);
            }
            self.container.append(&spec.name, type_of(spec, self.kind), piece)?;
        }
        Ok(self.container.align()?)
    }

    /// Puts the file in place, once every tensor is written.
    pub fn finish(self) -> Result<(), Error> {
        self.next_tensor().map_or_else(|| self.container.finish(), |spec| Err(Error::NotLoaded(spec.name.clone())))
    }

    /// Writes a file for llama.cpp's `--lora`.
    pub fn write_adapter(
        architecture: &Architecture,
        path: &Path,
        kind: GgufType,
        adapters: &[GgufAdapter<'_>],
    ) -> Result<(), Error> {
        let (layout, mut metadata, mut entries) = (Layout::new(architecture)?, GgufMetadata::default(), Vec::new());
        let alpha = adapters
            .first()
            .map(|first| first.scale * first.a.nrows() as f32)
            .filter(|alpha| alpha.is_normal())
            .unwrap_or(1.0);
        metadata.add("general.architecture", layout.name);
        metadata.add("general.type", "adapter");
        metadata.add("adapter.type", "lora");
        metadata.add("adapter.lora.alpha", alpha);
        for GgufAdapter { spec, a, b, .. } in adapters {
            tightfit_quant_core::Error::check_shape("the adapter's update", &[b.nrows(), a.ncols()], &spec.shape)?;
            for (suffix, matrix) in [("lora_a", a), ("lora_b", b)] {
                let name = format!("{}.{suffix}", layout.tensor_name(spec));
                entries.push(Entry { name, shape: matrix.shape().into(), kind: kind.for_rows_of(matrix.ncols()) });
            }
        }
        let mut container = Container::create(path, &[&metadata], &entries)?;
        for (GgufAdapter { spec, a, b, scale }, entries) in adapters.iter().zip(entries.chunks(2)) {
            // llama.cpp has one alpha, and divides it by each rank. B makes up any difference.
            let factor = scale * a.nrows() as f32 / alpha;
            let rows = (0..b.nrows()).map(|row| if layout.is_interleaved(spec) { layout.source_of(row) } else { row });
            let b: Vec<f32> = rows.flat_map(|row| b.row(row)).map(|value| value * factor).collect();
            for (entry, values) in entries.iter().zip([a.iter().copied().collect(), b]) {
                container.append(&entry.name, entry.kind, &values)?;
                container.align()?;
            }
        }
        container.finish()
    }
}
