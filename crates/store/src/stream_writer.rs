//! Writing a safetensors file from start to end, to any destination.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use serde::ser::{SerializeMap, Serializer};

use crate::TensorInfo;
use crate::header::{Entry, LENGTH_BYTES, METADATA_KEY};

/// Writes a header for tensors in this order, and returns the range of the file that their bytes must then fill.
pub(crate) fn write_header(
    out: &mut impl Write,
    tensors: impl IntoIterator<Item = TensorInfo>,
    metadata: &[(&str, &str)],
) -> io::Result<Range<u64>> {
    let metadata: BTreeMap<&str, &str> = metadata.iter().copied().collect();
    let mut json = Vec::new();
    let mut serializer = serde_json::Serializer::new(&mut json);
    let mut table = serializer.serialize_map(None)?;
    table.serialize_entry(METADATA_KEY, &metadata)?;
    let mut data_bytes = 0u64;
    for tensor in tensors {
        let end = data_bytes.saturating_add(tensor.bytes() as u64);
        if end >= u64::MAX / 2 {
            return Err(io::Error::other(format!("tensor `{}` is too large", tensor.name())));
        }
        let entry = Entry { dtype: tensor.dtype(), shape: tensor.shape().into(), data_offsets: [data_bytes, end] };
        table.serialize_entry(tensor.name(), &entry)?;
        data_bytes = end;
    }
    table.end()?;

    // The padding aligns the first tensor.
    json.resize(json.len().next_multiple_of(8), b' ');
    out.write_all(&(json.len() as u64).to_le_bytes())?;
    out.write_all(&json)?;
    let data_start = LENGTH_BYTES + json.len() as u64;
    Ok(data_start..data_start + data_bytes)
}

/// Writes a safetensors file whose tensors are declared first. Their bytes then follow in the same order, through
/// [`Write`], in pieces of any size.
#[derive(Debug)]
pub struct TensorWriter<W> {
    out: W,
    missing_bytes: u64,
}

impl<W: Write> TensorWriter<W> {
    /// Writes the header.
    ///
    /// # Errors
    /// If `out` fails, or the tensors are too large for a file.
    pub fn new(
        mut out: W,
        tensors: impl IntoIterator<Item = TensorInfo>,
        metadata: &[(&str, &str)],
    ) -> io::Result<Self> {
        let data = write_header(&mut out, tensors, metadata)?;
        Ok(Self { out, missing_bytes: data.end - data.start })
    }

    /// Flushes the destination, and returns it.
    ///
    /// # Errors
    /// If some declared bytes were not written, or flushing fails.
    pub fn finish(mut self) -> io::Result<W> {
        if self.missing_bytes > 0 {
            return Err(io::Error::other(format!("{} declared bytes were never written", self.missing_bytes)));
        }
        self.out.flush()?;
        Ok(self.out)
    }
}

impl<W: Write> Write for TensorWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() as u64 > self.missing_bytes {
            return Err(io::Error::other("more bytes were written than the header declares"));
        }
        let written = self.out.write(bytes)?;
        self.missing_bytes -= written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
