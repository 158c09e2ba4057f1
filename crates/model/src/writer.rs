//! Writing a Hugging Face folder, a tensor at a time.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tightfit_quant_core::{Format, PackedTensor, Quantizer, Scheme};
use tightfit_store::{AtomicFile, Dtype, Error as FileError, TensorFileWriter, TensorInfo};

use crate::{CONFIG_FILE, Checkpoint, Error, Slot, Storage, TensorSpec, WEIGHTS_FILE, quantized};

/// The files that go with a model's weights, and are copied with them where they exist.
pub const COMPANION_FILES: &[&str] = &[
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.model",
];

/// Floats that are converted and written at a time.
const PIECE: usize = 1 << 17;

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
    if spec.shape.len() == 1 { storage.floats.unwrap_or(spec.stored) } else { storage.format_of(spec) }
}

impl<'a> CheckpointWriter<'a> {
    /// Heap bytes that writing takes, beyond what describes the tensors.
    pub const WORKING_BYTES: usize = 4 * PIECE;

    /// The checks of [`create`](Self::create), to make before hours of work.
    pub fn check_destination(source: &Checkpoint, folder: &Path) -> Result<(), Error> {
        let (path, problem) = if source.architecture().quantization().is_some() {
            (&*source.files.folder, "it is already quantized. Start from the unquantized model")
        } else if folder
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

    /// Starts a copy of `source`, which must hold floats, with the formats of `storage`.
    pub fn create(source: &'a Checkpoint, folder: &Path, storage: Storage) -> Result<Self, Error> {
        Self::check_destination(source, folder)?;
        let mut tensors = Vec::new();
        for spec in source.architecture().tensors() {
            match file_format(&storage, spec) {
                Format::Quantized(scheme) => tensors.extend(quantized::layout(scheme).declare(spec, scheme)?),
                floats => tensors.push(TensorInfo::new(&spec.name, float_names(floats).0, &spec.shape)),
            }
        }
        let extra = storage.quantization.map(|scheme| quantized::layout(scheme).metadata(scheme)).unwrap_or_default();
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

    /// Writes a tensor that stays in floats. `read(start, out)` fills `out` from row-major position `start`.
    pub fn write_floats(
        &mut self,
        spec: &TensorSpec,
        read: impl Fn(usize, &mut [f32]) -> Result<(), Error> + Sync,
    ) -> Result<(), Error> {
        let quantizer = Quantizer::new(self.format_of(spec));
        for start in (0..spec.parameters()).step_by(PIECE) {
            let piece = quantizer.pack_with(&[PIECE.min(spec.parameters() - start)], |at, out| read(start + at, out));
            let piece = piece.map_err(|error| match error {
                Error::Format(cause) => {
                    self.error(spec, format!("cannot be written: counting from value {start}, {cause}"))
                }
                other => other,
            })?;
            self.weights.append(&spec.name, piece.part(tightfit_quant_core::Part::Codes))?;
        }
        Ok(())
    }

    fn error(&self, spec: &TensorSpec, problem: String) -> Error {
        FileError::Tensor { path: self.folder.join(WEIGHTS_FILE), tensor: spec.name.clone(), problem }.into()
    }

    /// Adds the config and the [`COMPANION_FILES`], and puts everything in place, the config last.
    pub fn finish(self) -> Result<(), Error> {
        let (from, architecture) = (&self.source.files.folder, self.source.architecture());
        let mut config: Map<String, Value> = crate::config::read_config(&from.join(CONFIG_FILE))?;
        let floats = float_names(self.format_of(&architecture.tensors()[0])).1;
        config.extend(["dtype", "torch_dtype"].map(|field| (field.into(), floats.into())));
        config.insert("tie_word_embeddings".into(), (architecture.head_slot() != Slot::Head).into());
        config.extend(
            self.storage
                .quantization
                .map(|scheme| (quantized::CONFIG_FIELD.into(), quantized::layout(scheme).config(scheme))),
        );

        let mut files = vec![self.weights.finish()?];
        let (present, absent): (Vec<_>, Vec<_>) = COMPANION_FILES.iter().partition(|name| from.join(name).exists());
        for (original, path) in present.iter().map(|name: &&&str| (from.join(name), self.folder.join(name))) {
            let (mut original, mut copy) =
                (File::open(&original).map_err(FileError::reading(&original))?, AtomicFile::create(&path)?);
            std::io::copy(&mut original, &mut copy).map_err(FileError::writing(&path))?;
            files.push(copy);
        }
        files.push(AtomicFile::with_json(&self.folder.join(CONFIG_FILE), &config)?);
        // Another model's template, left in the folder, would be taken for this one's.
        for path in absent.iter().map(|name| self.folder.join(name)).filter(|path| path.exists()) {
            std::fs::remove_file(&path).map_err(FileError::writing(&path))?;
        }
        Ok(files.into_iter().try_for_each(AtomicFile::commit)?)
    }
}
