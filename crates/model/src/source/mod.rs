//! Where a model's tensors come from. Loading, streaming, hashing and exporting all read through [`TensorSource`].

mod files;
mod safetensors;
mod values;

use std::fmt::Debug;
use std::path::Path;

use serde_json::{Map, Value};
use tightfit_quant_core::{Format, PackedTensor};
use tightfit_store::internal::{TensorFile, TensorInfo};

use crate::config::read_config;
use crate::{Architecture, Error, TensorSpec};
pub use files::{INDEX_FILE, WEIGHTS_FILE, has_weights, shard_names};
pub(crate) use files::{SafetensorsFiles, float_format};
pub(crate) use safetensors::SafetensorsSource;
pub use values::Values;
pub(crate) use values::{read_all_floats, read_transposed};

/// A model's stored tensors, in some file format or in memory.
///
/// A source is asked for a tensor by its [`TensorSpec`], which has transformers' name and shape. A format with other
/// conventions translates them here. [`Checkpoint::from_source`](crate::Checkpoint::from_source) makes a model of a
/// source, and the rest of tightfit then works on it without knowing which source it is.
///
/// Every read says where it starts and takes `&self`, so that several threads can read at once. Streaming calls
/// [`read_bytes`](Self::read_bytes) and [`read_floats`](Self::read_floats) during a step, so those must not allocate.
pub trait TensorSource: Debug + Send + Sync {
    /// The file or folder that errors name. A model's tokenizer is copied from it, if it is a folder.
    fn path(&self) -> &Path;

    /// The config for a copy of the model.
    ///
    /// # Errors
    /// If it cannot be read.
    fn config(&self) -> Result<Map<String, Value>, Error> {
        read_config(&self.path().join(crate::CONFIG_FILE))
    }

    /// How a tensor is stored, or `None` if the source lacks it. The other methods are given specs whose
    /// [`stored`](TensorSpec::stored) is the format that this returned.
    ///
    /// # Errors
    /// If the tensor has another shape than `spec`, or a type that cannot be read.
    fn describe(&self, spec: &TensorSpec) -> Result<Option<StoredTensor>, Error>;

    /// How a tensor's bytes are arranged.
    fn byte_layout(&self, spec: &TensorSpec) -> ByteLayout;

    /// Fills `out` with a tensor's bytes, from its byte `start`. Its [`ByteLayout`] says what those bytes are.
    ///
    /// # Errors
    /// If they cannot be read, or the range goes beyond them.
    fn read_bytes(&self, spec: &TensorSpec, start: usize, out: &mut [u8]) -> Result<(), Error>;

    /// Fills `out` with the values of a tensor that is stored as floats or in blocks, in the order of its bytes and from its value
    /// `start`.
    ///
    /// # Errors
    /// If they cannot be read, or the range goes beyond them.
    fn read_floats(&self, spec: &TensorSpec, start: usize, out: &mut [f32]) -> Result<(), Error>;

    /// Reads the whole of a tensor that is stored quantized, without decoding it.
    ///
    /// # Errors
    /// If it cannot be read, or its scales are not valid.
    fn read_quantized(&self, spec: &TensorSpec) -> Result<PackedTensor<'static>, Error>;

    /// Checks that the source holds no tensor that the architecture has no place for.
    ///
    /// # Errors
    /// If it holds one, since ignoring it could change what the model computes.
    fn refuse_unknown_tensors(&self, architecture: &Architecture) -> Result<(), Error>;

    /// The name that a tensor should have in a copy of the model.
    fn published_name(&self, spec: &TensorSpec) -> String {
        spec.name.clone()
    }

    /// The tensors beside the text model, such as an image encoder's, which only a copy of the model reads.
    fn left_out(&self) -> Vec<(&TensorFile, &TensorInfo)> {
        Vec::new()
    }

    /// A text entry that is stored with the tensors.
    fn metadata(&self, _key: &str) -> Option<&str> {
        None
    }

    /// An error that names a tensor and where it is. `problem` continues the sentence "tensor `name` …".
    fn tensor_error(&self, spec: &TensorSpec, problem: String) -> Error {
        tightfit_store::Error::Tensor { path: self.path().into(), tensor: spec.name.clone(), problem }.into()
    }
}

/// How a [`TensorSource`] stores one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredTensor {
    /// Its type of float, or its quantization.
    pub format: Format,
    /// The bytes that it takes beyond its format's footprint, which are those of its own table of nested levels.
    pub extra_bytes: usize,
}

impl From<Format> for StoredTensor {
    fn from(format: Format) -> Self {
        Self { format, extra_bytes: 0 }
    }
}

/// What [`TensorSource::read_bytes`] gives for a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteLayout {
    /// The buffers of its [`PackedTensor`], one after another. For floats, that is the values in row-major order.
    /// Such a tensor is streamed straight from the source, and any other through a temporary file.
    Packed,
    /// The floats of its transpose. Only a tensor with [`transposing_bytes`](TensorSpec::transposing_bytes) may be
    /// stored so, as plans count the memory to transpose no other.
    Transposed,
}

/// The error for a tensor that a model's config calls for and its weights lack.
pub(crate) fn missing_tensor(path: &Path, name: &str) -> Error {
    let config = crate::CONFIG_FILE;
    let problem = format!("tensor `{name}` is missing. Check that the weights belong with this {config}");
    Error::Folder { path: path.into(), problem }
}
