//! The table of contents of a safetensors file.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::Error;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
pub(crate) const METADATA_KEY: &str = "__metadata__";

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Dtype {
    Bool,
    U8,
    I8,
    #[serde(rename = "F8_E4M3")]
    F8E4M3,
    #[serde(rename = "F8_E5M2")]
    F8E5M2,
    U16,
    I16,
    F16,
    Bf16,
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
}

impl Dtype {
    /// Bytes in an element.
    pub fn size(self) -> usize {
        use Dtype::*;
        match self {
            Bool | U8 | I8 | F8E4M3 | F8E5M2 => 1,
            U16 | I16 | F16 | Bf16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 => 8,
        }
    }
}

/// A tensor's name, type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    pub(crate) offset: u64,
}

impl TensorInfo {
    /// Describes a tensor to write.
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), offset: 0 }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its size, or `usize::MAX` if that overflows.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &side| bytes.saturating_mul(side))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data_offsets: [u64; 2],
}

#[derive(Default)]
struct Entries {
    tensors: Vec<(String, Entry)>,
    metadata: Option<BTreeMap<String, String>>,
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                self.metadata = map.next_value()?;
            } else {
                let entry = map.next_value().map_err(|error| A::Error::custom(format!("tensor `{name}`: {error}")))?;
                self.tensors.push((name, entry));
            }
        }
        Ok(self)
    }
}

/// The tensors of a file, checked to lie end to end.
#[derive(Clone, Debug)]
pub struct Header {
    /// In file order, with offsets from the start of the file.
    tensors: Vec<TensorInfo>,
    by_name: Vec<usize>,
    metadata: BTreeMap<String, String>,
    pub(crate) file_bytes: u64,
}

impl Header {
    /// Reads a header, leaving `reader` at the first tensor's bytes. `path` names the source in errors.
    pub fn read(mut reader: impl Read, path: &Path) -> Result<Self, Error> {
        let malformed = |reason| Error::Malformed { path: path.into(), format: "safetensors", reason };
        let mut take = |before: u64, count: u64| {
            let mut bytes = Vec::new();
            reader.by_ref().take(count).read_to_end(&mut bytes).map_err(Error::reading(path))?;
            let (expected, actual) = (before + count, before + bytes.len() as u64);
            if actual < expected {
                return Err(Error::CutOff { path: path.into(), inside: "its header".into(), expected, actual });
            }
            Ok(bytes)
        };
        let start = take(0, 8)?;
        let length = bytemuck::pod_read_unaligned::<u64>(&start);
        if start == b"version " {
            return Err(malformed("it is a Git LFS pointer. Run `git lfs pull` to get the real file".into()));
        }
        if length > MAX_HEADER_BYTES {
            return Err(malformed(format!("its header claims {length} bytes. Download or copy it again")));
        }
        let json = take(8, length)?;
        let mut parser = serde_json::Deserializer::from_slice(&json);
        let entries = parser.deserialize_map(Entries::default()).and_then(|entries| parser.end().map(|()| entries));
        Self::check(entries.map_err(|error| malformed(error.to_string()))?, 8 + length).map_err(malformed)
    }

    fn check(mut entries: Entries, data_start: u64) -> Result<Self, String> {
        entries.tensors.sort_by_key(|(_, entry)| entry.data_offsets);
        let (mut tensors, mut end) = (Vec::with_capacity(entries.tensors.len()), 0);
        for (name, Entry { dtype, shape, data_offsets: [from, to] }) in entries.tensors {
            let info = TensorInfo { name, dtype, shape, offset: data_start + end };
            if from != end {
                return Err(format!("tensor `{}` starts at byte {from}, but the one before ends at {end}", info.name));
            }
            if to.checked_sub(from) != Some(info.bytes() as u64) || to > u64::MAX / 2 {
                let TensorInfo { name, shape, .. } = info;
                return Err(format!("tensor `{name}` is {dtype:?} {shape:?}, which cannot fill bytes {from} to {to}"));
            }
            tensors.push(info);
            end = to;
        }
        let mut by_name: Vec<usize> = (0..tensors.len()).collect();
        by_name.sort_by_key(|&index| &tensors[index].name);
        if let Some(pair) = by_name.windows(2).find(|pair| tensors[pair[0]].name == tensors[pair[1]].name) {
            return Err(format!("tensor `{}` is listed twice", tensors[pair[0]].name));
        }
        Ok(Self { tensors, by_name, metadata: entries.metadata.unwrap_or_default(), file_bytes: data_start + end })
    }

    /// The tensors in file order.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&TensorInfo> {
        let place = self.by_name.binary_search_by_key(&name, |&index| self.tensors[index].name()).ok()?;
        Some(&self.tensors[self.by_name[place]])
    }

    /// One of the file's text entries.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }
}
