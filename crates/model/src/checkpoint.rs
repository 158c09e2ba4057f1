//! A model's architecture together with the source of its weights.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use tightfit_quant_core::ndarray::{Array2, ShapeBuilder};
use tightfit_quant_core::{Format, PackedTensor, Quantizer};

use crate::fingerprint::TensorHash;
use crate::gguf::{GgufModel, is_gguf};
use crate::source::{SafetensorsSource, missing_tensor, read_all_floats};
use crate::{Architecture, ByteLayout, CONFIG_FILE, Error, Storage, Tensor, TensorSource, TensorSpec, Values, Weights};

/// An open model, checked to hold exactly the tensors that its config calls for. Its weights are read on demand.
#[derive(Debug)]
pub struct Checkpoint {
    architecture: Architecture,
    pub(crate) source: Arc<dyn TensorSource>,
    /// A hash of each tensor, from the first time that a fingerprint is asked for.
    pub(crate) tensor_hashes: OnceLock<Vec<TensorHash>>,
    /// The model as its files have it, if this one has other tables.
    pub(crate) unchanged: Option<Box<Checkpoint>>,
}

impl Checkpoint {
    /// Opens a Hugging Face folder or a GGUF file, by reading its config and its headers.
    ///
    /// # Errors
    /// If a file is missing or damaged, tightfit cannot run the model, or the tensors do not match the config.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if is_gguf(path) {
            return GgufModel::open(path)?.checkpoint();
        }
        let architecture = Architecture::read(&path.join(CONFIG_FILE))?;
        let source = SafetensorsSource::open(path, &architecture)?;
        Self::from_source(architecture, Arc::new(source))
    }

    /// Opens a model of this architecture whose weights are in `source`.
    ///
    /// # Errors
    /// If the source lacks a tensor, has one of another shape, or has one that the architecture has no place for.
    #[doc(hidden)]
    pub fn from_source(mut architecture: Architecture, source: Arc<dyn TensorSource>) -> Result<Self, Error> {
        let mut has_spare_head = false;
        if let Some(head) = architecture.spare_head()
            && source.describe(&head)?.is_some()
        {
            architecture.outline.tensors.push(head);
            has_spare_head = true;
        }

        for spec in &mut architecture.outline.tensors {
            let stored = source.describe(spec)?.ok_or_else(|| missing_tensor(source.path(), &spec.name))?;
            spec.set_stored(stored);
        }
        source.refuse_unknown_tensors(&architecture)?;

        let mut checkpoint = Self { architecture, source, tensor_hashes: OnceLock::new(), unchanged: None };
        // As in transformers, a head that differs from the embedding stays untied, whatever the config says.
        if has_spare_head && checkpoint.head_equals_embedding()? {
            checkpoint.architecture.outline.tensors.pop();
        }
        Ok(checkpoint)
    }

    pub(crate) fn changed_from(unchanged: Self, architecture: Architecture, source: Arc<dyn TensorSource>) -> Self {
        Self { architecture, source, tensor_hashes: OnceLock::new(), unchanged: Some(unchanged.into()) }
    }

    /// Its folder, or its GGUF file.
    pub fn path(&self) -> &Path {
        self.source.path()
    }

    /// The architecture, with each tensor's format as it is stored.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Reads every weight into the formats of `storage`. Beyond the result, it holds only the scales of one tensor and
    /// a slice for each thread.
    ///
    /// # Errors
    /// If a tensor cannot be read, has a value that is not finite, or cannot take its format.
    #[doc(hidden)]
    pub fn load(&self, storage: &Storage) -> Result<Weights, Error> {
        self.load_some(storage, |_| true)
    }

    /// Like [`load`](Self::load), for only the weights that pass `is_needed`.
    ///
    /// # Errors
    /// As for [`load`](Self::load).
    #[doc(hidden)]
    pub fn load_some(&self, storage: &Storage, is_needed: impl Fn(&TensorSpec) -> bool) -> Result<Weights, Error> {
        self.load_each(storage, is_needed, || Ok(()))
    }

    /// Like [`load_some`](Self::load_some), and calls `on_loaded` after each tensor.
    pub(crate) fn load_each(
        &self,
        storage: &Storage,
        is_needed: impl Fn(&TensorSpec) -> bool,
        on_loaded: impl Fn() -> Result<(), Error>,
    ) -> Result<Weights, Error> {
        let mut weights = Weights::new(&self.architecture);
        for spec in self.architecture.tensors().iter().filter(|spec| is_needed(spec)) {
            let tensor = if spec.is_vector() {
                Tensor::Dense(self.read_dense(spec)?)
            } else {
                Tensor::Packed(self.read_packed(spec, storage.format_of(spec))?.into())
            };
            weights.insert(spec.slot, tensor);
            on_loaded()?;
        }
        Ok(weights)
    }

    /// Reads a tensor in `format`. One that is stored as floats is packed as it is read.
    ///
    /// # Errors
    /// If it cannot be read, has a value that is not finite, or is stored quantized in another format.
    #[doc(hidden)]
    pub fn read_packed(&self, spec: &TensorSpec, format: Format) -> Result<PackedTensor<'static>, Error> {
        if !format.is_float() && format == spec.stored {
            return self.source.read_quantized(spec);
        }
        let values = self.values(spec)?;
        let packed = Quantizer::new(format).pack_with(&spec.shape, |start, out| values.read(start, out));
        packed.map_err(|error| match error {
            Error::Format(cause) => self.source.tensor_error(spec, format!("cannot be loaded as {format}: {cause}")),
            other => other,
        })
    }

    /// Reads a tensor that is stored as floats into a row-major matrix. A vector becomes one row.
    ///
    /// # Errors
    /// If it cannot be read, has a value that is not finite, or is stored quantized.
    #[doc(hidden)]
    pub fn read_dense(&self, spec: &TensorSpec) -> Result<Array2<f32>, Error> {
        let values = read_all_floats(self.source.as_ref(), spec)?;
        let is_column_major = self.source.byte_layout(spec) == ByteLayout::Transposed;
        let shape = spec.matrix_shape().set_f(is_column_major);
        let matrix = Array2::from_shape_vec(shape, values).expect("there is a value for each parameter");
        Ok(if is_column_major { matrix.as_standard_layout().into_owned() } else { matrix })
    }

    /// A reader for slices of a tensor that is stored as floats.
    ///
    /// # Errors
    /// If the tensor is stored quantized, or is stored transposed and cannot be read.
    #[doc(hidden)]
    pub fn values(&self, spec: &TensorSpec) -> Result<Values<'_>, Error> {
        Values::new(self.source.as_ref(), spec)
    }

    /// Whether the first tensor and the last are both stored as floats, and have the same values.
    fn head_equals_embedding(&self) -> Result<bool, Error> {
        const CHUNK: usize = 8192;
        let [embedding, .., head] = self.architecture.tensors() else { return Ok(false) };
        if embedding.is_quantized() || head.is_quantized() {
            return Ok(false);
        }
        let embedding_values = self.values(embedding)?;
        let head_values = self.values(head)?;
        let mut embedding_chunk = [0.0; CHUNK];
        let mut head_chunk = [0.0; CHUNK];
        for start in (0..embedding.parameters()).step_by(CHUNK) {
            let len = CHUNK.min(embedding.parameters() - start);
            embedding_values.read(start, &mut embedding_chunk[..len])?;
            head_values.read(start, &mut head_chunk[..len])?;
            if embedding_chunk[..len] != head_chunk[..len] {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
