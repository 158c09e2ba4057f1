//! The encoding of the values in a GGUF file's header.

/// A value that GGUF metadata can hold.
#[doc(hidden)]
pub trait MetadataValue {
    /// The number that GGUF gives its type.
    const TYPE_ID: u32;

    /// Appends its bytes to `out`.
    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! little_endian_values {
    ($($type:ty = $type_id:literal),*) => {$(
        impl MetadataValue for $type {
            const TYPE_ID: u32 = $type_id;

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
little_endian_values!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl MetadataValue for bool {
    const TYPE_ID: u32 = 7;

    fn encode(&self, out: &mut Vec<u8>) {
        out.push((*self).into());
    }
}

impl MetadataValue for &str {
    const TYPE_ID: u32 = 8;

    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        out.extend(self.as_bytes());
    }
}

impl<T: MetadataValue> MetadataValue for Vec<T> {
    const TYPE_ID: u32 = 9;

    fn encode(&self, out: &mut Vec<u8>) {
        T::TYPE_ID.encode(out);
        (self.len() as u64).encode(out);
        for item in self {
            item.encode(out);
        }
    }
}

/// Entries of a GGUF file's metadata, already encoded.
#[derive(Clone, Debug, Default)]
pub struct GgufMetadata {
    pub(super) count: u64,
    pub(super) bytes: Vec<u8>,
}

impl GgufMetadata {
    /// Adds a `u32`, `i32`, `u64`, `f32`, `bool` or `&str`, or a `Vec` of one of those.
    pub fn add<T: MetadataValue>(&mut self, key: &str, value: T) {
        self.count += 1;
        key.encode(&mut self.bytes);
        T::TYPE_ID.encode(&mut self.bytes);
        value.encode(&mut self.bytes);
    }
}
