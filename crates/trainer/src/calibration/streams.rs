//! The residual streams of all of the calibration data, on disk, so that memory does not grow with the data.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tightfit_store::Error as FileError;
use tightfit_store::internal::read_exact_at;

use super::{BothModels, MicroBatch};
use crate::Error;

/// A file without a name that holds, for each micro-batch, its original stream and then its quantized one. Each is a
/// row-major `[tokens, hidden]`.
pub(super) struct Streams {
    folder: PathBuf,
    file: File,
    hidden: usize,
    /// Both streams of the micro-batch that was read last.
    buffer: Vec<f32>,
}

impl Streams {
    /// The bytes that both streams of this many tokens take, in the file or in the buffer.
    pub fn bytes(tokens: usize, hidden: usize) -> usize {
        2 * size_of::<f32>() * tokens * hidden
    }

    /// Makes the file in `folder`, for micro-batches of up to `tokens`.
    pub fn new(folder: &Path, tokens: usize, hidden: usize) -> Result<Self, Error> {
        let file = tempfile::tempfile_in(folder).map_err(FileError::writing(folder))?;
        let buffer = vec![0.0; Self::bytes(tokens, hidden) / size_of::<f32>()];
        Ok(Self { folder: folder.into(), file, hidden, buffer })
    }

    fn offset(&self, micro_batch: &MicroBatch) -> u64 {
        micro_batch.tokens.start as u64 * Self::bytes(1, self.hidden) as u64
    }

    pub fn write(&mut self, micro_batch: &MicroBatch, streams: BothModels<&[f32]>) -> Result<(), Error> {
        let failed = FileError::writing(&self.folder);
        self.file.seek(SeekFrom::Start(self.offset(micro_batch))).map_err(failed)?;
        for stream in [streams.original, streams.quantized] {
            self.file.write_all(bytemuck::cast_slice(stream)).map_err(failed)?;
        }
        Ok(())
    }

    pub fn read(&mut self, micro_batch: &MicroBatch) -> Result<BothModels<&[f32]>, Error> {
        let offset = self.offset(micro_batch);
        let stream_len = micro_batch.tokens.len() * self.hidden;
        let values = &mut self.buffer[..2 * stream_len];
        read_exact_at(&self.file, bytemuck::cast_slice_mut(values), offset)
            .map_err(FileError::reading(&self.folder))?;
        let (original, quantized) = values.split_at(stream_len);
        Ok(BothModels { original, quantized })
    }
}
