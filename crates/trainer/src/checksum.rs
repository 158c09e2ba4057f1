//! Files that end in the XXH3 hash of their other bytes, so that damage to them is noticed.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3Default;

/// Hashes what is written through it.
pub(crate) struct ChecksumWriter<W> {
    out: W,
    hasher: Xxh3Default,
}

impl<W: Write> ChecksumWriter<W> {
    pub fn new(out: W) -> Self {
        Self { out, hasher: Xxh3Default::new() }
    }

    /// Appends the hash of all that was written, and returns the inner writer.
    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(&self.hasher.digest().to_le_bytes())?;
        Ok(self.out)
    }
}

impl<W: Write> Write for ChecksumWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// The hash of a whole file.
pub(crate) fn of_file(path: &Path) -> io::Result<u64> {
    let mut writer = ChecksumWriter::new(io::sink());
    io::copy(&mut File::open(path)?, &mut writer)?;
    Ok(writer.hasher.digest())
}

/// Whether the file ends in the hash that [`ChecksumWriter`] would give it.
pub(crate) fn is_intact(path: &Path) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let mut stored = [0; size_of::<u64>()];
    let Some(content_bytes) = file.metadata()?.len().checked_sub(stored.len() as u64) else { return Ok(false) };
    let mut writer = ChecksumWriter::new(io::sink());
    io::copy(&mut (&mut file).take(content_bytes), &mut writer)?;
    file.read_exact(&mut stored)?;
    Ok(u64::from_le_bytes(stored) == writer.hasher.digest())
}
