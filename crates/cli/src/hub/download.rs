//! One file's download, which goes on from where an earlier one broke off.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use indicatif::ProgressBar;
use ring::digest::{Context, SHA256};
use tightfit_store::Error as FileError;

use super::cache::is_hex;
use super::client::RemoteFile;
use super::retry::{Failure, with_retries};
use crate::terminal;

const BUFFER_BYTES: usize = 1 << 16;

/// Asks for a file from a given byte. It returns the body, and the byte that the body really starts from.
type Request<'a> = dyn Fn(u64) -> Result<(Box<dyn Read>, u64), Failure> + 'a;

struct Download<'a> {
    title: &'a str,
    size: Option<u64>,
    request: &'a Request<'a>,
    path: PathBuf,
    file: File,
    bar: ProgressBar,
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut digest = Context::new(&SHA256);
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

impl Download<'_> {
    fn len(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Keeps the first `len` bytes, and writes on from there.
    fn cut_to(&self, len: u64) -> Result<()> {
        let cut = self.file.set_len(len).and_then(|()| (&self.file).seek(SeekFrom::Start(len)));
        Ok(cut.map(drop).map_err(FileError::writing(&self.path))?)
    }

    /// Makes one request for what is missing.
    fn attempt(&self) -> Result<(), Failure> {
        let title = self.title;
        let broke_off = |cause: String| {
            let advice = "Run the command again to go on with it";
            Failure::Transient(anyhow!("the download of {title} broke off: {cause}. {advice}"), None)
        };
        let start = match self.size {
            Some(size) if self.len() == size => return Ok(()),
            Some(size) if self.len() < size => self.len(),
            _ => 0,
        };
        let (mut body, mut received) = (self.request)(start)?;
        self.cut_to(received).map_err(Failure::Permanent)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = body.read(&mut buffer).map_err(|cause| broke_off(cause.to_string()))? {
            received += count as u64;
            if self.size.is_some_and(|size| received > size) {
                self.cut_to(0).map_err(Failure::Permanent)?;
                let error = anyhow!("{title} is larger than the hub said. Check HF_ENDPOINT and any proxy");
                return Err(Failure::Permanent(error));
            }
            let written = (&self.file).write_all(&buffer[..count]).map_err(FileError::writing(&self.path));
            written.map_err(|error| Failure::Permanent(error.into()))?;
            self.bar.set_position(received);
        }
        match self.size {
            Some(size) if size != received => Err(broke_off(format!("{received} of {size} bytes arrived"))),
            _ => Ok(()),
        }
    }

    fn complete(&self) -> Result<()> {
        with_retries(&|| self.len(), || self.attempt())
    }

    /// Completes the file, and once more from its start if it does not have that SHA-256.
    fn complete_as(&self, expected: &str) -> Result<()> {
        for is_last_try in [false, true] {
            self.complete()?;
            if sha256(&self.path).map_err(FileError::reading(&self.path))? == expected {
                return Ok(());
            }
            self.cut_to(0)?;
            if !is_last_try {
                note!("What was downloaded of {} is damaged. Starting again", self.title);
            }
        }
        let _ = fs::remove_file(&self.path);
        bail!("{} does not have the SHA-256 that the hub gives for it. Check HF_ENDPOINT and any proxy", self.title)
    }
}

/// Makes `blob`, by way of a file whose name ends in `.incomplete`. The caller holds the blob's lock.
pub(super) fn download(title: &str, remote: &RemoteFile, blob: &Path, request: &Request<'_>) -> Result<()> {
    let path = blob.with_extension("incomplete");
    let failed = FileError::writing(&path);
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
    // The hub's ETag for a large file is its SHA-256. Without one, nothing vouches for bytes that were left here.
    let has_checksum = is_hex(&remote.etag, 64);
    // Windows cannot shorten a file that is open for appending.
    let file = File::options().write(true).create(true).truncate(!has_checksum).open(&path).map_err(failed)?;
    let bar = terminal::progress_bar(title, remote.size.unwrap_or(0), "{decimal_bytes} of {decimal_total_bytes}");
    if bar.is_hidden() {
        note!("Downloading {title}");
    }
    let download = Download { title, size: remote.size, request, path: path.clone(), file, bar };
    if has_checksum {
        download.complete_as(&remote.etag)?;
    } else {
        download.complete()?;
    }
    download.bar.finish();
    download.file.sync_all().map_err(failed)?;
    Ok(fs::rename(&path, blob).map_err(failed)?)
}
