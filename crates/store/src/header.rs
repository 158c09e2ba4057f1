//! The table of contents of a safetensors file.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::Error;

/// A file starts with the length of its header's JSON, in this many bytes.
pub(crate) const LENGTH_BYTES: u64 = 8;
/// The format's own limit on that length.
const MAX_JSON_BYTES: u64 = 100_000_000;
/// The key of the header's one entry that is not a tensor.
pub(crate) const METADATA_KEY: &str = "__metadata__";

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
#[allow(missing_docs, reason = "these are the names that safetensors uses")]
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
    /// The bytes in one element.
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
    /// Where its bytes start in the file that it was read from.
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

    /// Its size in bytes, or `usize::MAX` if that overflows.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &side| bytes.saturating_mul(side))
    }
}

/// One tensor as the header's JSON describes it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Its first byte and the one after its last, counted from the end of the header.
    pub data_offsets: [u64; 2],
}

/// A header as it was parsed. The tensors are a list, because a map would hide a name that is there twice.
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

impl Entries {
    fn parse(json: &[u8]) -> serde_json::Result<Self> {
        let mut parser = serde_json::Deserializer::from_slice(json);
        let entries = parser.deserialize_map(Self::default())?;
        parser.end()?;
        Ok(entries)
    }
}

/// Reads `count` bytes of a header, after the `before` bytes that were already read.
fn read_header_bytes(reader: &mut impl Read, path: &Path, before: u64, count: u64) -> Result<Vec<u8>, Error> {
    // The buffer grows as bytes arrive, so a damaged length allocates no more than the file holds.
    let mut bytes = Vec::new();
    reader.take(count).read_to_end(&mut bytes).map_err(Error::reading(path))?;
    let expected = before + count;
    let actual = before + bytes.len() as u64;
    if actual < expected {
        return Err(Error::CutOff { path: path.into(), inside: "its header".into(), expected, actual });
    }
    Ok(bytes)
}

/// The tensors of a file, checked to have different names and to lie end to end.
#[derive(Clone, Debug)]
pub struct Header {
    /// In the order of their bytes in the file.
    tensors: Vec<TensorInfo>,
    /// The indices of `tensors`, sorted by name.
    by_name: Vec<usize>,
    metadata: BTreeMap<String, String>,
    /// The length that the whole file must have.
    pub(crate) file_bytes: u64,
}

impl Header {
    /// Reads a header, and leaves `reader` at the first tensor's bytes. `path` names the reader in errors.
    ///
    /// # Errors
    /// If the header is cut off or not valid, or its tensors overlap, leave a gap or share a name.
    pub fn read(mut reader: impl Read, path: &Path) -> Result<Self, Error> {
        let malformed = |reason| Error::Malformed { path: path.into(), format: "safetensors", reason };
        let start = read_header_bytes(&mut reader, path, 0, LENGTH_BYTES)?;
        if start == b"version " {
            return Err(malformed("it is a Git LFS pointer. Run `git lfs pull` to get the real file".into()));
        }
        let json_bytes: u64 = bytemuck::pod_read_unaligned(&start);
        if json_bytes > MAX_JSON_BYTES {
            return Err(malformed(format!("its header claims {json_bytes} bytes. Download or copy it again")));
        }
        let json = read_header_bytes(&mut reader, path, LENGTH_BYTES, json_bytes)?;
        let entries = Entries::parse(&json).map_err(|error| malformed(error.to_string()))?;
        Self::from_entries(entries, LENGTH_BYTES + json_bytes).map_err(malformed)
    }

    /// Checks the entries of a file whose tensors start at byte `data_start`. The error says what is wrong.
    fn from_entries(mut entries: Entries, data_start: u64) -> Result<Self, String> {
        entries.tensors.sort_by_key(|(_, entry)| entry.data_offsets);
        let mut tensors = Vec::with_capacity(entries.tensors.len());
        let mut end = 0;
        for (name, Entry { dtype, shape, data_offsets: [from, to] }) in entries.tensors {
            if from != end {
                return Err(format!("tensor `{name}` starts at byte {from}, but the one before ends at {end}"));
            }
            let info = TensorInfo { name, dtype, shape, offset: data_start + end };
            // The limit keeps sums of offsets from overflowing.
            if to.checked_sub(from) != Some(info.bytes() as u64) || to > u64::MAX / 2 {
                let TensorInfo { name, shape, .. } = info;
                return Err(format!("tensor `{name}` is {dtype:?} {shape:?}, which cannot fill bytes {from} to {to}"));
            }
            tensors.push(info);
            end = to;
        }

        let mut by_name: Vec<usize> = (0..tensors.len()).collect();
        by_name.sort_by_key(|&index| &tensors[index].name);
        for pair in by_name.windows(2) {
            let name = &tensors[pair[0]].name;
            if *name == tensors[pair[1]].name {
                return Err(format!("tensor `{name}` is listed twice"));
            }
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
