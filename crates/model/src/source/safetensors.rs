//! The tensor source for a Hugging Face folder.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use tightfit_quant_core::PackedTensor;

use super::{ByteLayout, SafetensorsFiles, StoredTensor, TensorSource};
use crate::quantized::{self, QuantizedWeight};
use crate::{Architecture, CONFIG_FILE, Error, Slot, TensorSpec};

/// Old checkpoints hold the rotary frequencies or the causal mask under these names. transformers ignores them too.
const IGNORED_SUFFIXES: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

/// A folder's safetensors files. A float weight is one of their tensors, and a quantized weight is several.
#[derive(Debug)]
pub(crate) struct SafetensorsSource {
    files: SafetensorsFiles,
    /// Finding a weight's parts allocates, which a read during a step must not, so they are all found at the start.
    quantized: HashMap<Slot, QuantizedWeight>,
}

impl SafetensorsSource {
    /// Reads the headers of the files in `folder`, which hold a model of this architecture.
    pub fn open(folder: &Path, architecture: &Architecture) -> Result<Self, Error> {
        let mut files = SafetensorsFiles::open(folder)?;
        let prefix = architecture.table_entry().prefix;
        let has_prefix = files.tensors().any(|(_, info)| info.name().starts_with(prefix));
        if !has_prefix {
            files.omitted_prefix = prefix;
        }

        let mut quantized = HashMap::new();
        for spec in architecture.tensors().iter().chain(&architecture.spare_head()) {
            if files.contains(&spec.name)
                && let Some(weight) = quantized::find(&files, spec)?
            {
                quantized.insert(spec.slot, weight);
            }
        }
        Ok(Self { files, quantized })
    }
}

impl TensorSource for SafetensorsSource {
    fn path(&self) -> &Path {
        &self.files.path
    }

    fn describe(&self, spec: &TensorSpec) -> Result<Option<StoredTensor>, Error> {
        let Some((_, info)) = self.files.find(&spec.name) else { return Ok(None) };
        if let Some(weight) = self.quantized.get(&spec.slot) {
            return Ok(Some(weight.stored()));
        }
        let Some(format) = self.files.float_format(&spec.name) else {
            let dtype = info.dtype();
            let problem =
                format!("is {dtype:?}, and has no quantization state beside it. Use a checkpoint in F32, F16 or BF16");
            return Err(self.tensor_error(spec, problem));
        };
        self.files.require_shape(&spec.name, &spec.float_shape())?;
        Ok(Some(format.into()))
    }

    fn byte_layout(&self, spec: &TensorSpec) -> ByteLayout {
        if spec.is_transposed && !spec.is_quantized() { ByteLayout::Transposed } else { ByteLayout::Packed }
    }

    fn read_bytes(&self, spec: &TensorSpec, start: usize, out: &mut [u8]) -> Result<(), Error> {
        if let Some(weight) = self.quantized.get(&spec.slot) {
            return weight.read_bytes(&self.files, spec, start, out);
        }
        let (file, info) = self.files.require(&spec.name)?;
        Ok(file.read_bytes(info, start, out)?)
    }

    fn read_floats(&self, spec: &TensorSpec, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let (file, info) = self.files.require(&spec.name)?;
        Ok(file.read_floats(info, start, out)?)
    }

    fn read_quantized(&self, spec: &TensorSpec) -> Result<PackedTensor<'static>, Error> {
        match self.quantized.get(&spec.slot) {
            Some(weight) => weight.read(&self.files, spec),
            None => Err(self.tensor_error(spec, "has no quantization state beside it".into())),
        }
    }

    fn refuse_unknown_tensors(&self, architecture: &Architecture) -> Result<(), Error> {
        let mut expected: HashSet<&str> = HashSet::new();
        for spec in architecture.tensors() {
            match self.quantized.get(&spec.slot) {
                Some(weight) => expected.extend(weight.names.iter().map(String::as_str)),
                None => expected.extend([spec.name.as_str()]),
            }
        }
        for (file, info) in self.files.tensors() {
            let name = info.name();
            let full_name = format!("{}{name}", self.files.omitted_prefix);
            // Each name is removed as it is met, so a second tensor of that name is refused.
            let is_expected = expected.remove(name) || expected.remove(full_name.as_str());
            let is_ignored = IGNORED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
            if !is_expected && !is_ignored {
                let family = architecture.family();
                let problem = format!(
                    "has no place in the {family} model that {CONFIG_FILE} describes, or is there twice. Check that \
                     the two belong together"
                );
                return Err(file.tensor_error(name, problem).into());
            }
        }
        Ok(())
    }

    fn metadata(&self, key: &str) -> Option<&str> {
        self.files.metadata(key)
    }

    fn tensor_error(&self, spec: &TensorSpec, problem: String) -> Error {
        self.files.error(&spec.name, problem)
    }
}
