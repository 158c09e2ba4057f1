//! Serde support. Loading goes through the same checks as `from_parts`.

use std::borrow::Cow;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::{ByteBuf, Bytes};

use super::PackedTensor;
use crate::{Format, Part};

const VERSION: u32 = 1;

/// A tensor as it is stored. `B` is a buffer of bytes, which is borrowed for saving and owned for loading.
#[derive(Serialize, Deserialize)]
#[serde(rename = "PackedTensor", deny_unknown_fields)]
struct Stored<'a, B> {
    format_version: u32,
    shape: Cow<'a, [usize]>,
    format: Format,
    /// The buffers, in the order of `Part::ALL`.
    parts: Vec<B>,
}

impl Serialize for PackedTensor<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let parts = self.parts.iter().map(|part| Bytes::new(part)).collect();
        let stored = Stored { format_version: VERSION, shape: self.shape().into(), format: self.format(), parts };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PackedTensor<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Stored { format_version, shape, format, parts } = Stored::<ByteBuf>::deserialize(deserializer)?;
        if format_version != VERSION {
            return Err(D::Error::custom(format!("the tensor's format version is {format_version}, not {VERSION}")));
        }
        if parts.len() != Part::ALL.len() {
            return Err(D::Error::invalid_length(parts.len(), &"six parts"));
        }
        let parts = Part::ALL.into_iter().zip(parts.into_iter().map(ByteBuf::into_vec));
        Self::from_parts(&shape, format, parts).map_err(D::Error::custom)
    }
}
