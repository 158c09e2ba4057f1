//! The tensor source for a Hugging Face folder.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use tightfit_quant_core::{Format, PackedTensor};
use tightfit_store::internal::{TensorFile, TensorInfo};

use super::{ByteLayout, SafetensorsFiles, StoredTensor, TensorSource};
use crate::family::Wrapper;
use crate::quantized::{self, Fp8Weight, QuantizedWeight};
use crate::{Architecture, CONFIG_FILE, Error, Slot, TensorSpec};

/// Old checkpoints hold the rotary frequencies or the causal mask under these names. transformers ignores them too.
const IGNORED_SUFFIXES: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

/// A folder's safetensors files. A float weight is one of their tensors, and a quantized weight is several.
#[derive(Debug)]
pub(crate) struct SafetensorsSource {
    files: SafetensorsFiles,
    wrapper: Option<&'static Wrapper>,
    /// Finding a weight's parts allocates, which a read during a step must not, so they are all found at the start.
    quantized: HashMap<Slot, QuantizedWeight>,
    in_fp8: HashMap<Slot, Fp8Weight>,
}

impl SafetensorsSource {
    /// Reads the headers of the files in `folder`, which hold a model of this architecture.
    pub fn open(folder: &Path, architecture: &Architecture) -> Result<Self, Error> {
        let mut files = SafetensorsFiles::open(folder)?;
        let has_start =
            |files: &SafetensorsFiles, start| files.tensors().any(|(_, info)| info.name().starts_with(start));
        let prefix = architecture.text_family.prefix;
        match architecture.wrapper {
            Some(wrapper) => {
                for &(ours, theirs) in wrapper.spellings {
                    if has_start(&files, theirs) {
                        files.respell(ours, theirs);
                    }
                }
            }
            // A model that was saved without its head has no prefix.
            None if !has_start(&files, prefix) => files.respell(prefix, ""),
            None => {}
        }

        let mut quantized = HashMap::new();
        let mut in_fp8 = HashMap::new();
        for spec in architecture.tensors().iter().chain(&architecture.spare_head()) {
            if let Some(weight) = Fp8Weight::find(&files, spec)? {
                in_fp8.insert(spec.slot, weight);
            } else if files.contains(&spec.name)
                && let Some(weight) = quantized::find(&files, spec)?
            {
                quantized.insert(spec.slot, weight);
            }
        }
        Ok(Self { files, wrapper: architecture.wrapper, quantized, in_fp8 })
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
        if self.in_fp8.contains_key(&spec.slot) {
            return Ok(Some(Format::Bf16.into()));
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
        if let Some(weight) = self.in_fp8.get(&spec.slot) {
            return weight.read_bytes(&self.files, spec, start, out);
        }
        let (file, info) = self.files.require(&spec.name)?;
        Ok(file.read_bytes(info, start, out)?)
    }

    fn read_floats(&self, spec: &TensorSpec, start: usize, out: &mut [f32]) -> Result<(), Error> {
        if let Some(weight) = self.in_fp8.get(&spec.slot) {
            return weight.read(&self.files, spec, start, out);
        }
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
        let mut expected = HashSet::new();
        for spec in architecture.tensors() {
            let names = self.quantized.get(&spec.slot).map_or(std::slice::from_ref(&spec.name), |weight| &weight.names);
            let names = self.in_fp8.get(&spec.slot).map_or(names, |weight| &weight.names);
            expected.extend(names.iter().map(|name| self.files.stored_name(name).concat()));
        }
        for (file, info) in self.files.tensors() {
            let name = info.name();
            // Each name is removed as it is met, so a second tensor of that name is refused.
            let is_expected = expected.remove(name);
            let is_ignored = IGNORED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
                || architecture.leaves_out(name)
                || architecture.is_unused_by_borrower(name);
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

    fn published_name(&self, spec: &TensorSpec) -> String {
        if self.wrapper.is_some() { self.files.stored_name(&spec.name).concat() } else { spec.name.clone() }
    }

    fn left_out(&self) -> Vec<(&TensorFile, &TensorInfo)> {
        let is_left_out = |info: &TensorInfo| self.wrapper.is_some_and(|wrapper| wrapper.leaves_out(info.name()));
        self.files.tensors().filter(|(_, info)| is_left_out(info)).collect()
    }

    fn metadata(&self, key: &str) -> Option<&str> {
        self.files.metadata(key)
    }

    fn tensor_error(&self, spec: &TensorSpec, problem: String) -> Error {
        self.files.error(&spec.name, problem)
    }
}
