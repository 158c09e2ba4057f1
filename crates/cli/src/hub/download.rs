//! One file's download, which goes on from where an earlier one broke off.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Result, anyhow};
use tightfit_store::Error as FileError;

use super::client::{Failure, RemoteFile, with_retries};
use crate::terminal;

/// Is given the byte to start from. Returns the body, and the byte that it does start from.
type Request<'a> = dyn Fn(u64) -> Result<(Box<dyn Read>, u64), Failure> + 'a;

/// Makes `blob`, by way of the name that Python's tools also give a download in progress.
pub(super) fn download(title: &str, remote: &RemoteFile, blob: &Path, request: &Request<'_>) -> Result<()> {
    let partial = blob.with_extension("incomplete");
    let failed = FileError::writing(&partial);
    partial.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
    // Windows cannot shorten a file that is open for appending.
    let mut out = File::options().write(true).create(true).truncate(false).open(&partial).map_err(failed)?;
    // Another process may be fetching the same file. Where files cannot be locked, that goes unnoticed.
    let _ = out.lock();
    if blob.exists() {
        let _ = fs::remove_file(&partial);
        return Ok(());
    }
    let bar = terminal::progress_bar(title, remote.size.unwrap_or(0), "{decimal_bytes} of {decimal_total_bytes}");
    if bar.is_hidden() {
        note!("Downloading {title}");
    }
    let (local, mut buffer) = (|cause| Failure::Lasting(failed(cause).into()), vec![0; 1 << 16]);
    let broke_off = |cause: String| {
        Failure::Passing(anyhow!("the download of {title} broke off: {cause}. Run the command again to go on with it"))
    };
    let progress = || fs::metadata(&partial).map_or(0, |file| file.len());
    with_retries(&progress, || {
        let had = progress();
        if remote.size == Some(had) {
            return Ok(());
        }
        let (mut body, mut received) = request(if remote.size.is_some_and(|size| had < size) { had } else { 0 })?;
        out.set_len(received).and_then(|()| out.seek(SeekFrom::Start(received))).map_err(local)?;
        while let count @ 1.. = body.read(&mut buffer).map_err(|cause| broke_off(cause.to_string()))? {
            received += count as u64;
            if remote.size.is_some_and(|size| received > size) {
                out.set_len(0).map_err(local)?;
                return Err(Failure::Lasting(anyhow!(
                    "{title} is larger than the hub said. Check HF_ENDPOINT and any proxy"
                )));
            }
            out.write_all(&buffer[..count]).map_err(local)?;
            bar.set_position(received);
        }
        remote
            .size
            .filter(|&size| size != received)
            .map_or(Ok(()), |size| Err(broke_off(format!("{received} of {size} bytes arrived"))))
    })?;
    bar.finish();
    Ok(out.sync_all().and_then(|()| fs::rename(&partial, blob)).map_err(failed)?)
}
