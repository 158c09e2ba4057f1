use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use serde::ser::{SerializeMap, Serializer};

use crate::TensorInfo;
use crate::header::{Entry, METADATA_KEY};

/// Returns the bytes of the file that the tensors take.
pub(crate) fn write_header(
    out: &mut impl Write,
    tensors: impl IntoIterator<Item = TensorInfo>,
    metadata: &[(&str, &str)],
) -> io::Result<Range<u64>> {
    let (mut json, mut end) = (Vec::new(), 0u64);
    let mut serializer = serde_json::Serializer::new(&mut json);
    let mut table = serializer.serialize_map(None)?;
    table.serialize_entry(METADATA_KEY, &metadata.iter().copied().collect::<BTreeMap<_, _>>())?;
    for tensor in tensors {
        let too_large = || io::Error::other(format!("tensor `{}` is too large", tensor.name()));
        let next = end.checked_add(tensor.bytes() as u64).filter(|&next| next < u64::MAX / 2).ok_or_else(too_large)?;
        table.serialize_entry(
            tensor.name(),
            &Entry { dtype: tensor.dtype(), shape: tensor.shape().into(), data_offsets: [end, next] },
        )?;
        end = next;
    }
    table.end()?;
    json.resize(json.len().next_multiple_of(8), b' ');
    out.write_all(&(json.len() as u64).to_le_bytes())?;
    out.write_all(&json)?;
    let start = 8 + json.len() as u64;
    Ok(start..start + end)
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
    pub fn new(
        mut out: W,
        tensors: impl IntoIterator<Item = TensorInfo>,
        metadata: &[(&str, &str)],
    ) -> io::Result<Self> {
        let data = write_header(&mut out, tensors, metadata)?;
        Ok(Self { out, missing_bytes: data.end - data.start })
    }

    /// Checks that every declared byte was written, and returns the destination.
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
