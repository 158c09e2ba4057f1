//! A valid file in a temporary folder, part of which a fuzzer's input replaces.

use std::fs;
use std::path::{Path, PathBuf};

use tightfit_testkit::{Tensors, copy_fixture};

/// Reads the file at a path, or the folder that it is in.
pub type Reader = fn(&Path) -> anyhow::Result<()>;

/// The part of the file that an input replaces.
enum FuzzedPart {
    WholeFile,
    /// The JSON of a safetensors file, which comes before `data`. The length before the JSON is kept right, as a fuzzer
    /// would seldom manage that.
    Header {
        data: Vec<u8>,
    },
    /// What comes before the `rest`.
    Start {
        rest: Vec<u8>,
    },
    /// The bytes of one tensor in a safetensors file.
    Tensor {
        file: Tensors,
        name: &'static str,
    },
}

pub struct Sample {
    /// The valid bytes of the fuzzed part.
    pub seed: Vec<u8>,
    part: FuzzedPart,
    path: PathBuf,
    reader: Reader,
    folder: tempfile::TempDir,
}

impl Sample {
    /// A file called `file`, alone in its folder.
    pub fn new(file: &str, seed: impl Into<Vec<u8>>, reader: Reader) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { seed: seed.into(), part: FuzzedPart::WholeFile, path: folder.path().join(file), reader, folder }
    }

    /// One of the files of a fixture, with the others beside it.
    pub fn from_fixture(fixture: &str, file: &str, reader: Reader) -> Self {
        let sample = Self::new(file, [], reader).beside(fixture);
        Self { seed: fs::read(&sample.path).unwrap(), ..sample }
    }

    /// Copies the files of a fixture into its folder.
    pub fn beside(self, fixture: &str) -> Self {
        copy_fixture(fixture, self.folder.path());
        self
    }

    /// Fuzzes only the header of a safetensors file.
    pub fn only_header(self) -> Self {
        let (len, rest) = self.seed.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        Self { seed: header.into(), part: FuzzedPart::Header { data: data.into() }, ..self }
    }

    /// Fuzzes only this many bytes at the start.
    pub fn only_start(mut self, len: usize) -> Self {
        Self { part: FuzzedPart::Start { rest: self.seed.split_off(len) }, ..self }
    }

    /// Fuzzes only one tensor of a fixture's safetensors file.
    pub fn only_tensor(self, name: &'static str) -> Self {
        let file = Tensors::open(&self.path);
        Self { seed: file.bytes(name).into(), part: FuzzedPart::Tensor { file, name }, ..self }
    }

    /// Writes the file with `bytes` as its fuzzed part, and gives it to the reader.
    pub fn read(&self, bytes: &[u8]) -> anyhow::Result<()> {
        // A new file is much quicker to write than one that is truncated.
        let _ = fs::remove_file(&self.path);
        match &self.part {
            FuzzedPart::WholeFile => fs::write(&self.path, bytes).unwrap(),
            FuzzedPart::Header { data } => {
                let len = (bytes.len() as u64).to_le_bytes();
                fs::write(&self.path, [&len, bytes, data].concat()).unwrap();
            }
            FuzzedPart::Start { rest } => fs::write(&self.path, [bytes, rest].concat()).unwrap(),
            FuzzedPart::Tensor { file, name } => file.save_replaced(&self.path, name, "U8", bytes),
        }
        (self.reader)(&self.path)
    }
}
