//! Writing a Hugging Face folder, a tensor at a time.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tightfit_quant_core::{Format, PackedTensor, Part, Scheme};
use tightfit_store::{AtomicFile, Dtype, Error as FileError, TensorFileWriter, TensorInfo};

use crate::fingerprint::ORIGINAL_KEY;
use crate::values::read_transposed;
use crate::{CONFIG_FILE, Checkpoint, Error, Slot, Storage, TensorSpec, WEIGHTS_FILE, quantized};

/// Floats that are converted and written at a time.
const PIECE: usize = 1 << 16;

/// The same in whole rows of a matrix.
pub(crate) fn piece_len(spec: &TensorSpec) -> usize {
    let width: usize = spec.shape[1..].iter().product();
    spec.parameters().min((PIECE / width).max(1) * width)
}

/// Writes a changed copy of a checkpoint. Nothing appears until [`finish`](Self::finish).
#[derive(Debug)]
pub struct CheckpointWriter<'a> {
    source: &'a Checkpoint,
    folder: PathBuf,
    storage: Storage,
    weights: TensorFileWriter,
}

/// A float format's names in safetensors and in a config.
fn float_names(format: Format) -> (Dtype, &'static str) {
    match format {
        Format::F16 => (Dtype::F16, "float16"),
        Format::Bf16 => (Dtype::Bf16, "bfloat16"),
        _ => (Dtype::F32, "float32"),
    }
}

/// In memory vectors are f32, but in a file they take the type of the other floats.
fn file_format(storage: &Storage, spec: &TensorSpec) -> Format {
    if storage.quantization.is_none() && spec.stored.scheme().is_some() {
        return storage.floats.unwrap_or(Format::F32);
    }
    if spec.shape.len() == 1 { storage.floats.unwrap_or(spec.stored) } else { storage.format_of(spec) }
}

impl<'a> CheckpointWriter<'a> {
    /// Heap bytes that writing takes, beyond what describes the tensors.
    pub const WORKING_BYTES: usize = 2 * size_of::<f32>() * PIECE;

    /// The checks of [`create`](Self::create), to make before hours of work.
    pub fn check_destination(source: &Checkpoint, folder: &Path) -> Result<(), Error> {
        let (path, problem) = if folder
            .canonicalize()
            .is_ok_and(|folder| source.files.folder.canonicalize().is_ok_and(|source| source == folder))
        {
            (folder, "it is both the source and the output. Choose another folder for the output")
        } else if folder.join("adapter_config.json").exists() {
            (folder, "it holds an adapter, which transformers would load instead of the model. Choose another folder")
        } else {
            return Ok(());
        };
        Err(Error::Folder { path: path.into(), problem: problem.into() })
    }

    /// Starts a copy of `source` with the formats of `storage`. To be quantized, it must hold floats.
    pub fn create(source: &'a Checkpoint, folder: &Path, storage: Storage) -> Result<Self, Error> {
        if storage.quantization.and(source.architecture().quantization()).is_some() {
            let problem = "it is already quantized. Start from the unquantized model".into();
            return Err(Error::Folder { path: source.files.folder.clone(), problem });
        }
        Self::check_destination(source, folder)?;
        let mut tensors = Vec::new();
        for spec in source.architecture().tensors() {
            match file_format(&storage, spec) {
                Format::Quantized(scheme) => tensors.extend(quantized::layout(scheme).declare(spec, scheme)?),
                floats => tensors.push(TensorInfo::new(&spec.name, float_names(floats).0, &spec.float_shape())),
            }
        }
        let mut extra = Vec::new();
        if let Some(scheme) = storage.quantization {
            extra.extend(quantized::layout(scheme).metadata(scheme));
            // So that an adapter that was trained on the original is known to belong on this copy too.
            extra.push((ORIGINAL_KEY, source.weights_fingerprint()?.to_string()));
        }
        let metadata: Vec<_> =
            extra.iter().map(|(key, value)| (*key, value.as_str())).chain([("format", "pt")]).collect();
        let weights = TensorFileWriter::create(&folder.join(WEIGHTS_FILE), tensors, &metadata)?;
        Ok(Self { source, folder: folder.into(), storage, weights })
    }

    /// The format that a tensor has in the file.
    pub fn format_of(&self, spec: &TensorSpec) -> Format {
        file_format(&self.storage, spec)
    }

    /// Writes a quantized weight.
    pub fn write_packed(&mut self, spec: &TensorSpec, tensor: &PackedTensor<'_>) -> Result<(), Error> {
        tightfit_quant_core::Error::check_shape("the tensor", tensor.shape(), &spec.shape)?;
        let scheme: Option<Scheme> = tensor.format().scheme().filter(|_| tensor.format() == self.format_of(spec));
        let scheme =
            scheme.ok_or_else(|| self.error(spec, format!("is {}, not {}", tensor.format(), self.format_of(spec))))?;
        quantized::layout(scheme).write(spec, tensor, &mut self.weights)
    }

    /// Writes a tensor that stays in floats. `read(start, out)` fills `out` from row-major position `start`, in whole
    /// rows of a matrix.
    pub fn write_floats<E: From<Error>>(
        &mut self,
        spec: &TensorSpec,
        mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut buffer, mut whole) =
            (vec![0.0; piece_len(spec)], vec![0.0; spec.transposing_bytes() / size_of::<f32>()]);
        if spec.is_transposed {
            read(0, &mut whole)?;
        }
        for start in (0..spec.parameters()).step_by(buffer.len()) {
            let len = buffer.len().min(spec.parameters() - start);
            match spec.is_transposed {
                true => read_transposed(&whole, spec.shape[0], start, &mut buffer[..len]),
                false => read(start, &mut buffer[..len])?,
            }
            let failed = |cause| self.error(spec, format!("cannot be written: counting from value {start}, {cause}"));
            let piece = PackedTensor::pack(&buffer[..len], self.format_of(spec)).map_err(failed)?;
            self.weights.append(&spec.name, piece.part(Part::Codes)).map_err(Error::from)?;
        }
        Ok(())
    }

    fn error(&self, spec: &TensorSpec, problem: String) -> Error {
        FileError::Tensor { path: self.folder.join(WEIGHTS_FILE), tensor: spec.name.clone(), problem }.into()
    }

    /// Adds the config and the [`COMPANION_FILES`](crate::COMPANION_FILES), and puts everything in place, the config last.
    pub fn finish(self) -> Result<(), Error> {
        self.finish_with(&[])
    }

    /// The same, with some of those files given by their text.
    pub fn finish_with(self, given: &[(&str, String)]) -> Result<(), Error> {
        let (from, architecture) = (&self.source.files.folder, self.source.architecture());
        let mut config: Map<String, Value> = crate::config::read_config(&from.join(CONFIG_FILE))?;
        crate::rope::add_old_spelling(&mut config);
        let floats = float_names(self.format_of(&architecture.tensors()[0])).1;
        config.extend(["dtype", "torch_dtype"].map(|field| (field.into(), floats.into())));
        config.insert("tie_word_embeddings".into(), (architecture.head_slot() != Slot::Head).into());
        config.shift_remove(quantized::CONFIG_FIELD);
        config.extend(
            self.storage
                .quantization
                .map(|scheme| (quantized::CONFIG_FIELD.into(), quantized::layout(scheme).config(scheme))),
        );

        let weights = self.weights.finish()?;
        let companions = self.source.companions(&self.folder, given)?;
        let config = AtomicFile::with_json(&self.folder.join(CONFIG_FILE), &config)?;
        weights.commit()?;
        companions.commit()?;
        Ok(config.commit()?)
    }
}
