//! A good file in a folder of its own, part of which an input replaces.

use std::fs;
use std::path::{Path, PathBuf};

use tightfit_testkit::{Tensors, copy_fixture};

/// Reads the file at a path, or the folder that it is in.
pub type Reader = fn(&Path) -> anyhow::Result<()>;

enum Place {
    Whole,
    /// A safetensors file's JSON, before these bytes. Its length is kept right, as a fuzzer would seldom manage that.
    Header(Vec<u8>),
    Tensor(Tensors, &'static str),
}

pub struct Sample {
    pub seed: Vec<u8>,
    place: Place,
    path: PathBuf,
    reader: Reader,
    _folder: tempfile::TempDir,
}

impl Sample {
    pub fn new(file: &str, seed: impl Into<Vec<u8>>, reader: Reader) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { seed: seed.into(), place: Place::Whole, path: folder.path().join(file), reader, _folder: folder }
    }

    /// The same, among the files of a fixture.
    pub fn beside(self, fixture: &str) -> Self {
        copy_fixture(fixture, self.path.parent().unwrap());
        self
    }

    pub fn of(fixture: &str, file: &str, reader: Reader) -> Self {
        let sample = Self::new(file, [], reader).beside(fixture);
        Self { seed: fs::read(&sample.path).unwrap(), ..sample }
    }

    pub fn header(self) -> Self {
        let (len, rest) = self.seed.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        Self { seed: header.into(), place: Place::Header(data.into()), ..self }
    }

    pub fn tensor(self, name: &'static str) -> Self {
        let tensors = Tensors::open(&self.path);
        Self { seed: tensors.bytes(name).into(), place: Place::Tensor(tensors, name), ..self }
    }

    pub fn read(&self, bytes: &[u8]) -> anyhow::Result<()> {
        // A new file is much quicker to write than one that is truncated.
        let _ = fs::remove_file(&self.path);
        match &self.place {
            Place::Whole => fs::write(&self.path, bytes).unwrap(),
            Place::Header(data) => {
                fs::write(&self.path, [&(bytes.len() as u64).to_le_bytes(), bytes, data].concat()).unwrap()
            }
            Place::Tensor(tensors, name) => tensors.save_replaced(&self.path, name, "U8", bytes),
        }
        (self.reader)(&self.path)
    }
}
