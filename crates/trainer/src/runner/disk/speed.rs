//! A moment's measurement of how fast a disk reads.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use tightfit_quant_core::Random;

use super::system;

const PIECE_BYTES: usize = 1 << 20;
const PIECES: usize = 64;
const SAMPLE_BYTES: u64 = (PIECES * PIECE_BYTES) as u64;

/// The bytes a second that are read in `folder`, past the page cache, or `None` if that cannot be measured.
///
/// It reads the start of a file of weights there. If there is none, it writes a file that has no name.
pub fn measure_reading(folder: &Path) -> Option<f64> {
    let file = large_weights_file(folder).or_else(|| write_sample(folder).ok())?;
    time_reading(file).ok()
}

fn large_weights_file(folder: &Path) -> Option<File> {
    let is_large = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() >= SAMPLE_BYTES);
    // A model in GGUF is a file itself.
    if is_large(&folder.into()) {
        return File::open(folder).ok();
    }
    let paths = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    let mut weights = paths.filter(|path| path.extension().is_some_and(|ending| ending == "safetensors"));
    File::open(weights.find(is_large)?).ok()
}

fn write_sample(folder: &Path) -> io::Result<File> {
    let mut file = tempfile::tempfile_in(folder)?;
    for index in 0..PIECES {
        // Like weights, random bytes cannot be compressed by the file system.
        let random = Random::new(index as u64);
        let piece: Vec<u64> = (0..PIECE_BYTES / size_of::<u64>()).map(|at| random.bits(at as u64)).collect();
        file.write_all(bytemuck::cast_slice(&piece))?;
    }
    // Only pages that have reached the disk can leave the cache.
    file.sync_data()?;
    file.rewind()?;
    Ok(file)
}

fn time_reading(mut file: File) -> io::Result<f64> {
    system::evict(&file, SAMPLE_BYTES)?;
    let mut piece = vec![0; PIECE_BYTES];
    let started = Instant::now();
    for _ in 0..PIECES {
        file.read_exact(&mut piece)?;
    }
    Ok(SAMPLE_BYTES as f64 / started.elapsed().as_secs_f64())
}
