//! The safetensors files of a model's folder, as one set of tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tightfit_quant_core::Format;
use tightfit_store::{Dtype, TensorFile, TensorInfo};

use crate::{CONFIG_FILE, Error};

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

/// Whether all of a model's safetensors files are in its folder.
pub fn has_weights(folder: &Path) -> bool {
    weight_files(folder).is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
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

#[derive(Debug)]
pub(crate) struct Files {
    pub folder: PathBuf,
    files: Vec<TensorFile>,
    /// What the names lack in a checkpoint that was saved without its head.
    pub missing_prefix: &'static str,
}

impl Files {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let files =
            weight_files(folder)?.iter().map(|name| TensorFile::open(&folder.join(name))).collect::<Result<_, _>>()?;
        Ok(Self { folder: folder.into(), files, missing_prefix: "" })
    }

    pub fn single(path: &Path) -> Result<Self, Error> {
        Ok(Self { folder: path.into(), files: vec![TensorFile::open(path)?], missing_prefix: "" })
    }

    /// The format of a tensor that is there, as floats.
    pub fn float_format(&self, name: &str) -> Option<Format> {
        match self.find(name)?.1.dtype() {
            Dtype::F32 => Some(Format::F32),
            Dtype::F16 => Some(Format::F16),
            Dtype::Bf16 => Some(Format::Bf16),
            _ => None,
        }
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.files.iter().find_map(|file| file.header().metadata(key))
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&TensorFile, &TensorInfo)> {
        self.files.iter().flat_map(|file| file.header().tensors().iter().map(move |info| (file, info)))
    }

    pub fn find(&self, name: &str) -> Option<(&TensorFile, &TensorInfo)> {
        let name = name.strip_prefix(self.missing_prefix).unwrap_or(name);
        self.files.iter().find_map(|file| Some((file, file.header().get(name)?)))
    }

    pub fn locate(&self, name: &str) -> Result<(&TensorFile, &TensorInfo), Error> {
        self.find(name).ok_or_else(|| {
            let problem = format!("tensor `{name}` is missing. Check that the weights belong with this {CONFIG_FILE}");
            Error::Folder { path: self.folder.clone(), problem }
        })
    }

    /// An error that names a tensor and the file that it is in.
    pub fn error(&self, name: &str, problem: impl ToString) -> Error {
        self.locate(name).map_or_else(|missing| missing, |(file, _)| file.tensor_error(name, problem).into())
    }

    pub fn require_dtype(&self, name: &str, dtype: Dtype) -> Result<(), Error> {
        match self.locate(name)?.1.dtype() {
            actual if actual == dtype => Ok(()),
            actual => Err(self.error(name, format!("is {actual:?}, but must be {dtype:?}"))),
        }
    }

    pub fn require_shape(&self, name: &str, expected: &[usize]) -> Result<(), Error> {
        let actual = self.locate(name)?.1.shape();
        if actual == expected {
            return Ok(());
        }
        let problem = format!(
            "has shape {actual:?}, but {CONFIG_FILE} calls for {expected:?}. Check that the two belong together"
        );
        Err(self.error(name, problem))
    }

    pub fn bytes(&self, name: &str) -> Result<Vec<u8>, Error> {
        let (file, info) = self.locate(name)?;
        Ok(file.read_all(info)?)
    }

    /// The bytes of a tensor that holds settings, and so has no reason to be large.
    pub fn small_bytes(&self, name: &str) -> Result<Vec<u8>, Error> {
        match self.locate(name)?.1.bytes() {
            ..=4096 => self.bytes(name),
            bytes => Err(self.error(name, format!("has {bytes} bytes, far more than its settings take"))),
        }
    }

    /// A float tensor's values, which must be finite.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>, Error> {
        let (file, info) = self.locate(name)?;
        Ok(file.read_finite(info)?)
    }

    pub fn table<const N: usize>(&self, name: &str) -> Result<[f32; N], Error> {
        match self.locate(name)?.1.shape() {
            shape if shape == [N] => Ok(self.floats(name)?.try_into().expect("of this shape")),
            shape => Err(self.error(name, format!("has shape {shape:?}, but must have [{N}]"))),
        }
    }
}
