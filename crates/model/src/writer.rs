//! Writing a Hugging Face folder, a tensor at a time.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tightfit_quant_core::{Format, PackedTensor, Part};
use tightfit_store::Error as FileError;
use tightfit_store::internal::{AtomicFile, Dtype, TensorFileWriter, TensorInfo};

use crate::fingerprint::ORIGINAL_KEY;
use crate::source::read_transposed;
use crate::{CONFIG_FILE, Checkpoint, Error, SchemeWriter, Slot, Storage, TensorSpec, WEIGHTS_FILE, quantized, rope};

/// About this many floats are converted and written at a time.
const CHUNK: usize = 1 << 16;

/// The number of a tensor's values to write at a time: as many whole rows as fit in a chunk, and at least one.
pub(crate) fn chunk_len(spec: &TensorSpec) -> usize {
    let row_len: usize = spec.shape[1..].iter().product();
    let rows = (CHUNK / row_len).max(1);
    spec.parameters().min(rows * row_len)
}

/// A float format as safetensors names it.
pub(crate) fn safetensors_dtype(format: Format) -> Dtype {
    match format {
        Format::F16 => Dtype::F16,
        Format::Bf16 => Dtype::Bf16,
        _ => Dtype::F32,
    }
}

/// A float format as a config names it.
fn config_dtype(format: Format) -> &'static str {
    match format {
        Format::F16 => "float16",
        Format::Bf16 => "bfloat16",
        _ => "float32",
    }
}

/// The format that a tensor has in a file that is written with `storage`.
fn file_format(storage: &Storage, spec: &TensorSpec) -> Format {
    if !spec.stored.is_float() && storage.quantization.is_none() {
        // A copy in floats decodes what was quantized.
        storage.floats.unwrap_or(Format::F32)
    } else if spec.is_vector() {
        // Vectors are f32 in memory, but in a file they take the type of the other floats.
        storage.floats.unwrap_or(spec.stored)
    } else {
        storage.format_of(spec)
    }
}

/// `spec` with the name that it has in a copy of `original`.
fn published(original: &Checkpoint, spec: &TensorSpec) -> TensorSpec {
    TensorSpec { name: original.source.published_name(spec), ..spec.clone() }
}

fn is_same_folder(one: &Path, other: &Path) -> bool {
    match (one.canonicalize(), other.canonicalize()) {
        (Ok(one), Ok(other)) => one == other,
        _ => false,
    }
}

/// Writes a changed copy of a checkpoint. Nothing appears in the folder until [`finish`](Self::finish).
#[derive(Debug)]
pub struct CheckpointWriter<'a> {
    original: &'a Checkpoint,
    folder: PathBuf,
    storage: Storage,
    weights: TensorFileWriter,
}

impl<'a> CheckpointWriter<'a> {
    /// The heap bytes that writing takes, beyond what describes the tensors.
    pub const WORKING_BYTES: usize = 2 * size_of::<f32>() * CHUNK;

    /// Checks `folder` as [`create`](Self::create) does, so that a mistake shows before hours of work.
    ///
    /// # Errors
    /// If it is the folder of `original`, or holds an adapter.
    pub fn check_destination(original: &Checkpoint, folder: &Path) -> Result<(), Error> {
        let refuse = |problem: &str| Err(Error::Folder { path: folder.into(), problem: problem.into() });
        if is_same_folder(folder, original.source.path()) {
            return refuse("it is both the source and the output. Choose another folder for the output");
        }
        if folder.join("adapter_config.json").exists() {
            return refuse(
                "it holds an adapter, which transformers would load instead of the model. Choose another folder",
            );
        }
        Ok(())
    }

    /// Starts a copy of `original` with the formats of `storage`.
    ///
    /// # Errors
    /// If `storage` would quantize a model that is already quantized, the folder is refused by
    /// [`check_destination`](Self::check_destination), or a file cannot be read or written.
    pub fn create(original: &'a Checkpoint, folder: &Path, storage: Storage) -> Result<Self, Error> {
        let architecture = original.architecture();
        if storage.quantization.is_some() && architecture.is_quantized() {
            let problem = "it is already quantized. Start from the unquantized model".into();
            return Err(Error::Folder { path: original.source.path().into(), problem });
        }
        Self::check_destination(original, folder)?;

        let mut tensors = Vec::new();
        for spec in architecture.tensors() {
            let spec = &published(original, spec);
            match file_format(&storage, spec) {
                Format::Quantized(scheme) => tensors.extend(SchemeWriter(scheme).declare(spec)?),
                floats => tensors.push(TensorInfo::new(&spec.name, safetensors_dtype(floats), &spec.float_shape())),
            }
        }

        for (file, info) in original.source.left_out() {
            // Their config would no longer say how they are quantized.
            if architecture.quantization().is_some() && matches!(info.dtype(), Dtype::U8 | Dtype::I8)
                || info.dtype() == Dtype::F8E4M3
            {
                let problem = "is quantized, and lies outside the text model. Start from the unquantized model";
                return Err(file.tensor_error(info.name(), problem).into());
            }
            tensors.push(TensorInfo::new(info.name(), info.dtype(), info.shape()));
        }

        let mut metadata = vec![("format", "pt".to_owned())];
        if let Some(scheme) = storage.quantization {
            metadata.extend(SchemeWriter(scheme).metadata());
            // This shows that an adapter which was trained on the original belongs on the copy too.
            metadata.push((ORIGINAL_KEY, original.weights_fingerprint()?.to_string()));
        }
        let metadata: Vec<_> = metadata.iter().map(|(key, value)| (*key, value.as_str())).collect();

        let weights = TensorFileWriter::create(&folder.join(WEIGHTS_FILE), tensors, &metadata)?;
        Ok(Self { original, folder: folder.into(), storage, weights })
    }

    /// The format that a tensor has in the file.
    pub fn format_of(&self, spec: &TensorSpec) -> Format {
        file_format(&self.storage, spec)
    }

    /// Writes a quantized weight.
    ///
    /// # Errors
    /// If `tensor` lacks the shape and the format that the file has for `spec`, or cannot be written.
    pub fn write_packed(&mut self, spec: &TensorSpec, tensor: &PackedTensor<'_>) -> Result<(), Error> {
        tightfit_quant_core::Error::check_shape("the tensor", tensor.shape(), &spec.shape)?;
        let spec = &published(self.original, spec);
        let expected = self.format_of(spec);
        match expected.scheme() {
            Some(scheme) if tensor.format() == expected => SchemeWriter(scheme).write(spec, tensor, &mut self.weights),
            _ => Err(self.tensor_error(spec, format!("is {}, not {expected}", tensor.format()))),
        }
    }

    /// Writes a tensor that stays in floats. `read(start, out)` must fill `out` from row-major position `start`, and is
    /// asked for whole rows of a matrix.
    ///
    /// # Errors
    /// If `read` fails, a value does not fit the file's format, or the file cannot be written.
    pub fn write_floats<E: From<Error>>(
        &mut self,
        spec: &TensorSpec,
        mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let spec = &published(self.original, spec);
        let chunk_len = chunk_len(spec);
        let mut buffer = vec![0.0; chunk_len];
        // Each row of the transpose has a value from every row, so such a tensor is read whole.
        let mut whole = Vec::new();
        if spec.is_transposed {
            whole = vec![0.0; spec.parameters()];
            read(0, &mut whole)?;
        }
        for start in (0..spec.parameters()).step_by(chunk_len) {
            let chunk = &mut buffer[..chunk_len.min(spec.parameters() - start)];
            if spec.is_transposed {
                read_transposed(&whole, spec.shape[0], start, chunk);
            } else {
                read(start, chunk)?;
            }
            self.append_floats(spec, start, chunk)?;
        }
        Ok(())
    }

    /// Appends the values that start at position `start` of a tensor.
    fn append_floats(&mut self, spec: &TensorSpec, start: usize, values: &[f32]) -> Result<(), Error> {
        let packed = PackedTensor::pack(values, self.format_of(spec)).map_err(|cause| {
            self.tensor_error(spec, format!("cannot be written: counting from value {start}, {cause}"))
        })?;
        Ok(self.weights.append(&spec.name, packed.part(Part::Codes))?)
    }

    fn tensor_error(&self, spec: &TensorSpec, problem: String) -> Error {
        FileError::Tensor { path: self.folder.join(WEIGHTS_FILE), tensor: spec.name.clone(), problem }.into()
    }

    /// Adds the config and the [`COMPANION_FILES`](crate::COMPANION_FILES), and puts every file in place. The config
    /// comes last, so a folder that has it is whole.
    ///
    /// # Errors
    /// If a tensor was not written in full, or a file cannot be read or written.
    pub fn finish(self) -> Result<(), Error> {
        self.finish_with(&[])
    }

    /// Like [`finish`](Self::finish), with the name and the text of companion files that replace the original's.
    ///
    /// # Errors
    /// As for [`finish`](Self::finish).
    pub fn finish_with(mut self, replacements: &[(&str, String)]) -> Result<(), Error> {
        self.copy_left_out()?;
        let config = self.config()?;
        let weights = self.weights.finish()?;
        let companions = self.original.companions(&self.folder, replacements)?;
        let config = AtomicFile::with_json(&self.folder.join(CONFIG_FILE), &config)?;
        weights.commit()?;
        companions.commit()?;
        Ok(config.commit()?)
    }

    /// Copies the tensors outside the text model as they are.
    fn copy_left_out(&mut self) -> Result<(), Error> {
        let mut buffer = Vec::new();
        for (file, info) in self.original.source.left_out() {
            for start in (0..info.bytes()).step_by(Self::WORKING_BYTES / 2) {
                buffer.resize((info.bytes() - start).min(Self::WORKING_BYTES / 2), 0);
                file.read_bytes(info, start, &mut buffer)?;
                self.weights.append(info.name(), &buffer)?;
            }
        }
        Ok(())
    }

    /// The original's config, changed to describe the copy.
    fn config(&self) -> Result<Map<String, Value>, Error> {
        let architecture = self.original.architecture();
        let mut config = self.original.source.config()?;
        self.describe_text_model(&mut config);
        if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
            self.describe_text_model(text_config);
        }

        config.shift_remove(quantized::CONFIG_FIELD);
        if let Some(scheme) = self.storage.quantization {
            SchemeWriter(scheme).add_to_config(&mut config);
            let left_out = architecture.wrapper.iter().flat_map(|wrapper| wrapper.left_out);
            let left_out = left_out.flat_map(|module| [module.to_string(), format!("model.{module}")]);
            let unquantized =
                architecture.tensors().iter().filter(|spec| spec.adapter_sides.is_some() && !spec.is_projection());
            let mut in_floats = left_out.chain(unquantized.map(|spec| spec.module().into())).peekable();
            if in_floats.peek().is_some() {
                config[quantized::CONFIG_FIELD]["llm_int8_skip_modules"] =
                    in_floats.chain(["lm_head".into()]).collect();
            }
        }
        Ok(config)
    }

    fn describe_text_model(&self, config: &mut Map<String, Value>) {
        let architecture = self.original.architecture();
        rope::add_old_spelling(config);
        let embedding = &architecture.tensors()[0];
        let dtype = config_dtype(self.format_of(embedding));
        config.insert("dtype".into(), dtype.into());
        config.insert("torch_dtype".into(), dtype.into());
        if architecture.outline.tables.vocabulary > 0 && !config.contains_key("text_config") {
            config.insert("vocab_size".into(), architecture.dimensions().vocabulary.into());
        }
        let is_tied = architecture.head_slot() != Slot::Head;
        for field in ["tie_word_embeddings", architecture.text_family.spell("tie_word_embeddings")] {
            config.insert(field.into(), is_tied.into());
        }
    }
}
