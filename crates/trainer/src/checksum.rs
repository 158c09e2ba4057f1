//! A file that ends in a hash of its other bytes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3Default;

/// Hashes what is written through it.
pub(crate) struct Summing<W> {
    out: W,
    hasher: Xxh3Default,
}

impl<W: Write> Summing<W> {
    pub fn new(out: W) -> Self {
        Self { out, hasher: Xxh3Default::new() }
    }

    /// Appends the hash.
    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(&self.hasher.digest().to_le_bytes())?;
        Ok(self.out)
    }
}

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Whether the file ends in the hash that [`Summing`] would give it.
pub(crate) fn holds(path: &Path) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let mut stored = [0; size_of::<u64>()];
    let Some(summed_bytes) = file.metadata()?.len().checked_sub(stored.len() as u64) else { return Ok(false) };
    let mut summing = Summing::new(io::sink());
    io::copy(&mut (&mut file).take(summed_bytes), &mut summing)?;
    file.read_exact(&mut stored)?;
    Ok(u64::from_le_bytes(stored) == summing.hasher.digest())
}
