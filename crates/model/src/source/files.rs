//! The safetensors files of a model's folder, as one set of named tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tightfit_quant_core::Format;
use tightfit_store::internal::{Dtype, TensorFile, TensorInfo};

use super::missing_tensor;
use crate::{CONFIG_FILE, Error};

/// The name of the file that holds the weights of a model that is not sharded.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The name of the file that lists a sharded model's files.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The most bytes that a tensor of settings may have.
const MAX_SETTINGS_BYTES: usize = 4096;

/// The names of the files that a shard index lists, sorted.
///
/// # Errors
/// If the index cannot be read, or it names anything but safetensors files in its own folder.
pub fn shard_names(index: &Path) -> Result<Vec<String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Index { weight_map } = tightfit_store::internal::read_json(index)?;
    let names: BTreeSet<String> = weight_map.into_values().collect();
    for name in &names {
        if name.contains(['/', '\\', ':']) || !name.ends_with(".safetensors") {
            let problem = format!("names \"{name}\", which is not a safetensors file in the model's own folder");
            return Err(Error::Config { path: index.into(), field: "weight_map".into(), problem });
        }
    }
    Ok(names.into_iter().collect())
}

/// Whether all of a model's safetensors files are in its folder.
pub fn has_weights(folder: &Path) -> bool {
    weight_files(folder).is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
}

fn weight_files(folder: &Path) -> Result<Vec<String>, Error> {
    let has = |name| folder.join(name).exists();
    if has(WEIGHTS_FILE) {
        return Ok(vec![WEIGHTS_FILE.into()]);
    }
    if has(INDEX_FILE) {
        return shard_names(&folder.join(INDEX_FILE));
    }
    let problem = if has("pytorch_model.bin") || has("pytorch_model.bin.index.json") {
        "its weights are pickle files, which can run code and are never loaded. Load the model with transformers and \
         call `save_pretrained` to convert them"
            .into()
    } else {
        format!("it has no {WEIGHTS_FILE}. Download the model's weights into it")
    };
    Err(Error::Folder { path: folder.into(), problem })
}

/// The format of a tensor of this type, if that is a type of float that tightfit reads.
pub(crate) fn float_format(dtype: Dtype) -> Option<Format> {
    match dtype {
        Dtype::F32 => Some(Format::F32),
        Dtype::F16 => Some(Format::F16),
        Dtype::Bf16 => Some(Format::Bf16),
        _ => None,
    }
}

/// Which file a tensor is in, and its place in that file's header.
#[derive(Clone, Copy, Debug)]
struct Position {
    file: usize,
    tensor: usize,
}

impl Position {
    fn get(self, files: &[TensorFile]) -> (&TensorFile, &TensorInfo) {
        let file = &files[self.file];
        (file, &file.header().tensors()[self.tensor])
    }

    fn name(self, files: &[TensorFile]) -> &str {
        let (_, info) = self.get(files);
        info.name()
    }
}

/// One or more open safetensors files.
#[derive(Debug)]
pub(crate) struct SafetensorsFiles {
    /// Their folder, or the file itself if it was opened alone.
    pub path: PathBuf,
    /// Starts of our names for tensors, each with what the files have in its place.
    spellings: Vec<(&'static str, &'static str)>,
    files: Vec<TensorFile>,
    /// Every tensor, sorted by name. Each read looks one up, so the search must not grow with the number of shards.
    by_name: Vec<Position>,
}

impl SafetensorsFiles {
    /// Opens the weights of the model in `folder`.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let mut files = Vec::new();
        for name in weight_files(folder)? {
            files.push(TensorFile::open(&folder.join(name))?);
        }
        Ok(Self::new(folder, files))
    }

    /// Opens one file of any name.
    pub fn open_file(path: &Path) -> Result<Self, Error> {
        Ok(Self::new(path, vec![TensorFile::open(path)?]))
    }

    fn new(path: &Path, files: Vec<TensorFile>) -> Self {
        let mut by_name = Vec::with_capacity(files.iter().map(|file| file.header().tensors().len()).sum());
        for (index, file) in files.iter().enumerate() {
            let tensors = 0..file.header().tensors().len();
            by_name.extend(tensors.map(|tensor| Position { file: index, tensor }));
        }
        by_name.sort_unstable_by_key(|position| (position.name(&files), position.file));
        Self { path: path.into(), spellings: Vec::new(), files, by_name }
    }

    /// A text entry of the first file that has it.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.files.iter().find_map(|file| file.header().metadata(key))
    }

    /// Every tensor with its file, in the order in which they are stored.
    pub fn tensors(&self) -> impl Iterator<Item = (&TensorFile, &TensorInfo)> {
        self.files.iter().flat_map(|file| file.header().tensors().iter().map(move |info| (file, info)))
    }

    /// Has our names that start with `ours` stand for those that start with `theirs`.
    pub fn respell(&mut self, ours: &'static str, theirs: &'static str) {
        self.spellings.push((ours, theirs));
    }

    /// What the files call one of our tensors, in two pieces.
    pub fn stored_name<'n>(&self, name: &'n str) -> [&'n str; 2] {
        let respelled = self.spellings.iter().find_map(|&(ours, theirs)| Some([theirs, name.strip_prefix(ours)?]));
        respelled.unwrap_or(["", name])
    }

    /// The tensor that we call `name`, from the first file that has it.
    pub fn find(&self, name: &str) -> Option<(&TensorFile, &TensorInfo)> {
        let [start, rest] = self.stored_name(name);
        let compare = |other: &str| other.bytes().cmp(start.bytes().chain(rest.bytes()));
        let index = self.by_name.partition_point(|position| compare(position.name(&self.files)).is_lt());
        let (file, info) = self.by_name.get(index)?.get(&self.files);
        compare(info.name()).is_eq().then_some((file, info))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// Like [`find`](Self::find), for a tensor that must be there.
    pub fn require(&self, name: &str) -> Result<(&TensorFile, &TensorInfo), Error> {
        self.find(name).ok_or_else(|| missing_tensor(&self.path, name))
    }

    /// An error that names a tensor and the file that it is in.
    pub fn error(&self, name: &str, problem: impl ToString) -> Error {
        match self.require(name) {
            Ok((file, _)) => file.tensor_error(name, problem).into(),
            Err(missing) => missing,
        }
    }

    /// The format of a tensor, if it is there and holds floats of a type that tightfit reads.
    pub fn float_format(&self, name: &str) -> Option<Format> {
        let (_, info) = self.find(name)?;
        float_format(info.dtype())
    }

    pub fn require_dtype(&self, name: &str, expected: Dtype) -> Result<(), Error> {
        let (_, info) = self.require(name)?;
        let actual = info.dtype();
        if actual != expected {
            return Err(self.error(name, format!("is {actual:?}, but must be {expected:?}")));
        }
        Ok(())
    }

    pub fn require_shape(&self, name: &str, expected: &[usize]) -> Result<(), Error> {
        let (_, info) = self.require(name)?;
        let actual = info.shape();
        if actual != expected {
            let problem = format!(
                "has shape {actual:?}, but {CONFIG_FILE} calls for {expected:?}. Check that the two belong together"
            );
            return Err(self.error(name, problem));
        }
        Ok(())
    }

    /// Reads all of a tensor's bytes.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>, Error> {
        let (file, info) = self.require(name)?;
        Ok(file.read_all(info)?)
    }

    /// Reads the bytes of a tensor that holds settings, and so has no reason to be large.
    pub fn settings_bytes(&self, name: &str) -> Result<Vec<u8>, Error> {
        let (_, info) = self.require(name)?;
        if info.bytes() > MAX_SETTINGS_BYTES {
            return Err(self.error(name, format!("has {} bytes, far more than its settings take", info.bytes())));
        }
        self.bytes(name)
    }

    /// Reads a float tensor's values, which must be finite.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>, Error> {
        let (file, info) = self.require(name)?;
        Ok(file.read_finite(info)?)
    }

    /// Reads a vector of exactly `N` floats.
    pub fn float_array<const N: usize>(&self, name: &str) -> Result<[f32; N], Error> {
        let (_, info) = self.require(name)?;
        if info.shape() != [N] {
            return Err(self.error(name, format!("has shape {:?}, but must have [{N}]", info.shape())));
        }
        Ok(self.floats(name)?.try_into().expect("its shape was checked"))
    }
}
