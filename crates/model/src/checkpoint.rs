//! A Hugging Face folder of safetensors files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Format, Quantizer};
use tightfit_store::{Dtype, TensorFile, TensorInfo};

use crate::{Architecture, CONFIG_FILE, Error, Slot, Storage, Tensor, TensorSpec, Weights};

/// The weights of a model in one file.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The list of a sharded model's files.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The files that a shard index names. None may lie outside its folder.
pub fn shard_names(index: &Path) -> Result<Vec<String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = tightfit_store::read_json::<Index>(index)?.weight_map.into_values().collect();
    match names.iter().find(|name| name.contains(['/', '\\', ':']) || !name.ends_with(".safetensors")) {
        Some(name) => {
            let problem = format!("names \"{name}\", which is not a safetensors file in the model's own folder");
            Err(Error::Config { path: index.into(), field: "weight_map".into(), problem })
        }
        None => Ok(names.into_iter().collect()),
    }
}

/// An open model folder, checked to hold exactly the tensors that its config calls for.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    architecture: Architecture,
    files: Vec<TensorFile>,
}

impl Checkpoint {
    /// Reads the config and the files' headers.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let architecture = Architecture::read(&folder.join(CONFIG_FILE))?;
        let files =
            weight_files(folder)?.iter().map(|name| TensorFile::open(&folder.join(name))).collect::<Result<_, _>>()?;
        let mut checkpoint = Self { folder: folder.into(), architecture, files };
        let mut specs = checkpoint.architecture.tensors.clone();
        let head = checkpoint.architecture.spec(Slot::Head, Format::F32);
        // As in transformers, a head that differs from the embedding stays untied, whatever the config says.
        if checkpoint.architecture.head_slot() != Slot::Head && checkpoint.holds_and_differs(&head, &specs[0])? {
            specs.push(head.clone());
        }
        for spec in &mut specs {
            spec.stored = checkpoint.stored_format(spec)?;
        }
        checkpoint.refuse_others(specs.iter().chain([&head]).map(|spec| spec.name.as_str()).collect())?;
        checkpoint.architecture.tensors = specs;
        Ok(checkpoint)
    }

    /// The architecture, with each tensor's format as the files have it.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Reads every weight. Beyond the result, it holds only the scales of one tensor and a slice for each thread.
    pub fn load(&self, storage: &Storage) -> Result<Weights, Error> {
        let mut weights = Weights::new(&self.architecture);
        for spec in self.architecture.tensors() {
            weights.insert(spec.slot, self.read(spec, storage.format_of(spec))?);
        }
        Ok(weights)
    }

    fn read(&self, spec: &TensorSpec, format: Format) -> Result<Tensor, Error> {
        let (file, info) = self.locate(&spec.name)?;
        if let [len] = spec.shape[..] {
            return Ok(Tensor::Dense(
                Array2::from_shape_vec((1, len), file.read_finite(info)?).expect("checked when opened"),
            ));
        }
        let packed =
            Quantizer::new(format).pack_with(&spec.shape, |start, out| Ok(file.read_floats(info, start, out)?));
        packed.map(|tensor| Tensor::Packed(tensor.into())).map_err(|error| match error {
            Error::Format(cause) => {
                file.tensor_error(&spec.name, format!("cannot be loaded as {format}: {cause}")).into()
            }
            other => other,
        })
    }

    fn find(&self, name: &str) -> Option<(&TensorFile, &TensorInfo)> {
        self.files.iter().find_map(|file| Some((file, file.header().get(name)?)))
    }

    fn locate(&self, name: &str) -> Result<(&TensorFile, &TensorInfo), Error> {
        self.find(name).ok_or_else(|| {
            let problem = format!("tensor `{name}` is missing. Check that the weights belong with this {CONFIG_FILE}");
            Error::Folder { path: self.folder.clone(), problem }
        })
    }

    fn stored_format(&self, spec: &TensorSpec) -> Result<Format, Error> {
        let (file, info) = self.locate(&spec.name)?;
        let problem = match info.dtype() {
            _ if info.shape() != spec.shape => format!(
                "has shape {:?}, but {CONFIG_FILE} calls for {:?}. Check that the two belong together",
                info.shape(),
                spec.shape
            ),
            Dtype::F32 => return Ok(Format::F32),
            Dtype::F16 => return Ok(Format::F16),
            Dtype::Bf16 => return Ok(Format::Bf16),
            other => format!("is {other:?}. Use a checkpoint in F32, F16 or BF16"),
        };
        Err(file.tensor_error(&spec.name, problem).into())
    }

    fn holds_and_differs(&self, spec: &TensorSpec, other: &TensorSpec) -> Result<bool, Error> {
        const CHUNK: usize = 8192;
        let Some((file, info)) = self.find(&spec.name) else { return Ok(false) };
        let (other_file, other_info) = self.locate(&other.name)?;
        self.stored_format(spec).and(self.stored_format(other))?;
        let (mut ours, mut theirs) = ([0.0; CHUNK], [0.0; CHUNK]);
        for start in (0..spec.parameters()).step_by(CHUNK) {
            let len = CHUNK.min(spec.parameters() - start);
            file.read_floats(info, start, &mut ours[..len])?;
            other_file.read_floats(other_info, start, &mut theirs[..len])?;
            if ours != theirs {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn refuse_others<'a>(&'a self, mut expected: HashSet<&'a str>) -> Result<(), Error> {
        for file in &self.files {
            // Old checkpoints hold the rotary frequencies, which transformers works out afresh too.
            let mut names = file.header().tensors().iter().map(TensorInfo::name);
            if let Some(name) = names.find(|name| !expected.remove(name) && !name.ends_with(".rotary_emb.inv_freq")) {
                let family = self.architecture.family();
                let problem = format!(
                    "has no place in the {family} model that {CONFIG_FILE} describes, or is there twice. \
                     Check that the two belong together"
                );
                return Err(file.tensor_error(name, problem).into());
            }
        }
        Ok(())
    }
}

fn weight_files(folder: &Path) -> Result<Vec<String>, Error> {
    let has = |name| folder.join(name).exists();
    let problem = if has(WEIGHTS_FILE) {
        return Ok(vec![WEIGHTS_FILE.into()]);
    } else if has(INDEX_FILE) {
        return shard_names(&folder.join(INDEX_FILE));
    } else if has("pytorch_model.bin") || has("pytorch_model.bin.index.json") {
        "its weights are pickle files, which can run code and are never loaded. Load the model with transformers and \
         call `save_pretrained` to convert them"
            .into()
    } else {
        format!("it has no {WEIGHTS_FILE}. Download the model's weights into it")
    };
    Err(Error::Folder { path: folder.into(), problem })
}
