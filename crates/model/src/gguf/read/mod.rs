//! A model that is stored as GGUF. It is described by a config and tokenizer files, as one in a folder is.

mod config;
mod header;
mod source;
mod tokenizer;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};
use tightfit_store::Error as FileError;
use tightfit_store::internal::WatchedFile;

use crate::config::Fields;
use crate::{Architecture, Checkpoint, Error};
use header::{Header, MAGIC, TensorEntry, Vocabulary};
use source::GgufSource;

/// Whether `path` is a file that is named or starts as GGUF files do. Ollama's have no extension.
pub fn is_gguf(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let is_named_so = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"));
    path.is_file()
        && (is_named_so || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *MAGIC)
}

/// The names of all files of the model that the file with this `name` is a part of, such as `m-00002-of-00003.gguf`.
pub fn gguf_parts(name: &str) -> Vec<String> {
    let split = || {
        let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let parse = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
        let count = parse(count)?;
        (1..=count).contains(&parse(number)?).then_some((stem, count))
    };
    let Some((stem, count)) = split() else { return vec![name.into()] };
    (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
}

/// Reads the header of the GGUF file at `path` from `reader`, and not a byte more.
///
/// # Errors
/// If it cannot be read, or is damaged.
pub fn read_gguf_header(reader: impl Read, path: &Path) -> Result<(), Error> {
    Ok(Header::read(reader, path, None).map(drop)?)
}

/// The open files of a model in GGUF. They may be only their headers, until a [`checkpoint`](Self::checkpoint) is asked for.
#[derive(Debug)]
pub struct GgufModel {
    files: Vec<WatchedFile>,
    metadata: Map<String, Value>,
    /// Each tensor by its name, with the index of its file.
    tensors: HashMap<String, (usize, TensorEntry)>,
}

impl GgufModel {
    /// The paths of all parts of the model that has a part at `path`.
    pub fn paths(path: &Path) -> Vec<PathBuf> {
        match path.file_name().and_then(|name| name.to_str()) {
            Some(name) => gguf_parts(name).into_iter().map(|part| path.with_file_name(part)).collect(),
            None => vec![path.into()],
        }
    }

    /// Reads the header of a file or, if it is a part of a split one, those of all parts.
    ///
    /// # Errors
    /// If a file is missing or damaged, or holds no language model.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut model = Self { files: Vec::new(), metadata: Map::new(), tensors: HashMap::new() };
        let paths = Self::paths(path);
        for (index, path) in paths.iter().enumerate() {
            let file = WatchedFile::open(path)?;
            let header = Header::read(BufReader::new(file.file()), path, None)?;
            let fields = Fields { path, parent: None, map: &header.metadata };
            let [count, number] = [fields.count_or_zero("split.count")?.max(1), fields.count_or_zero("split.no")?];
            if [count, number] != [paths.len(), index] {
                let problem = format!(
                    "it is part {} of {count}. Give the parts names that end in -00001-of-{count:05}.gguf and so on",
                    number + 1
                );
                return Err(Error::Folder { path: path.clone(), problem });
            }
            for entry in header.tensors {
                if let Some((_, twin)) = model.tensors.insert(entry.name.clone(), (index, entry)) {
                    return Err(tensor_error(path, &twin.name, "is there twice"));
                }
            }
            if index == 0 {
                model.metadata = header.metadata;
            }
            model.files.push(file);
        }
        Ok(model)
    }

    /// The path of its first file.
    pub fn path(&self) -> &Path {
        self.files[0].path()
    }

    fn fields(&self) -> Fields<'_> {
        Fields { path: self.path(), parent: None, map: &self.metadata }
    }

    fn has(&self, tensor: &str) -> bool {
        self.tensors.contains_key(tensor)
    }

    /// The architecture, with each tensor's format as it is stored. The headers are enough for this.
    ///
    /// # Errors
    /// If tightfit cannot run the model, or its tensors are not those that its metadata call for.
    pub fn architecture(self) -> Result<Architecture, Error> {
        Ok(self.unchecked_checkpoint()?.architecture().clone())
    }

    /// The model with its weights.
    ///
    /// # Errors
    /// As for [`architecture`](Self::architecture), and if a file is cut off.
    pub fn checkpoint(self) -> Result<Checkpoint, Error> {
        for (index, file) in self.files.iter().enumerate() {
            let own = self.tensors.values().filter(|(its_file, _)| *its_file == index);
            let ends = own.filter_map(|(_, entry)| Some((entry.end()?, &entry.name)));
            let actual = file.bytes();
            if let Some((_, name)) = ends.clone().filter(|(end, _)| *end > actual).min() {
                let expected = ends.map(|(end, _)| end).max().unwrap_or(0);
                let inside = format!("tensor `{}`", name.escape_debug());
                return Err(FileError::CutOff { path: file.path().into(), inside, expected, actual }.into());
            }
        }
        self.unchecked_checkpoint()
    }

    fn unchecked_checkpoint(self) -> Result<Checkpoint, Error> {
        let config = config::read(&self)?;
        let architecture = Architecture::from_config(&config::as_published(&config), self.path())?;
        let source = GgufSource::new(self, &architecture, config)?;
        Checkpoint::from_source(architecture, Arc::new(source))
    }

    /// The names and texts of the files that would describe its tokenizer in a folder. They give llama.cpp's token ids.
    ///
    /// # Errors
    /// If the file cannot be read, or has a kind of tokenizer that tightfit does not know.
    pub fn tokenizer_files(&self) -> Result<Vec<(&'static str, String)>, Error> {
        let mut vocabulary = Vocabulary::default();
        let file = File::open(self.path()).map_err(FileError::reading(self.path()))?;
        Header::read(BufReader::new(file), self.path(), Some(&mut vocabulary))?;
        // Ollama's files may list tokens that the embedding has no rows for.
        vocabulary.tokens.truncate(self.embedding_rows()?);
        tokenizer::files(self.fields(), &vocabulary)
    }

    fn embedding_rows(&self) -> Result<usize, Error> {
        const NAME: &str = "token_embd.weight";
        let rows = self.tensors.get(NAME).and_then(|(_, entry)| entry.shape.first());
        rows.copied().ok_or_else(|| tensor_error(self.path(), NAME, "is missing"))
    }
}

impl TensorEntry {
    /// Where its bytes end in the file, if it is in a format that can be read.
    fn end(&self) -> Option<u64> {
        let bytes = super::types::format_of_id(self.type_id).ok()?.footprint(&self.shape).ok()?;
        Some(self.offset.saturating_add(bytes as u64))
    }
}

fn tensor_error(path: &Path, name: &str, problem: impl ToString) -> Error {
    FileError::Tensor { path: path.into(), tensor: name.escape_debug().to_string(), problem: problem.to_string() }
        .into()
}
