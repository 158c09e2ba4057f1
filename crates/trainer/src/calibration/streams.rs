//! The residual streams of all of the calibration data, on disk, so that memory does not grow with the data.

use std::path::Path;

use tightfit_store::internal::TemporaryFile;

use super::{BothModels, MicroBatch};
use crate::Error;

/// A file without a name that holds, for each micro-batch, its original stream and then its quantized one. Each is a
/// row-major `[tokens, hidden]`.
pub(super) struct Streams {
    file: TemporaryFile,
    hidden: usize,
    /// Both streams of the micro-batch that was read last.
    buffer: Vec<f32>,
}

impl Streams {
    /// The bytes that both streams of this many tokens take, in the file or in the buffer.
    pub fn bytes(tokens: usize, hidden: usize) -> usize {
        2 * size_of::<f32>() * tokens * hidden
    }

    /// Makes the file in `folder`, for `all_tokens` in micro-batches of up to `tokens`.
    pub fn new(folder: &Path, all_tokens: usize, tokens: usize, hidden: usize) -> Result<Self, Error> {
        let mut file = TemporaryFile::new(folder);
        file.reserve(Self::bytes(all_tokens, hidden) as u64)?;
        let buffer = vec![0.0; Self::bytes(tokens, hidden) / size_of::<f32>()];
        Ok(Self { file, hidden, buffer })
    }

    fn offset(&self, micro_batch: &MicroBatch) -> u64 {
        micro_batch.tokens.start as u64 * Self::bytes(1, self.hidden) as u64
    }

    pub fn write(&mut self, micro_batch: &MicroBatch, streams: BothModels<&[f32]>) -> Result<(), Error> {
        let offset = self.offset(micro_batch);
        self.file.write(offset, bytemuck::cast_slice(streams.original))?;
        Ok(self.file.write(offset + size_of_val(streams.original) as u64, bytemuck::cast_slice(streams.quantized))?)
    }

    pub fn read(&mut self, micro_batch: &MicroBatch) -> Result<BothModels<&[f32]>, Error> {
        let offset = self.offset(micro_batch);
        let stream_len = micro_batch.tokens.len() * self.hidden;
        let values = &mut self.buffer[..2 * stream_len];
        self.file.read(offset, bytemuck::cast_slice_mut(values))?;
        let (original, quantized) = values.split_at(stream_len);
        Ok(BothModels { original, quantized })
    }
}
