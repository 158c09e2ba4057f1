//! The residual streams of all of the calibration data, on disk, so that memory does not grow with the data.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tightfit_quant_core::ndarray::ArrayView2;
use tightfit_store::{Error as FileError, read_exact_at};

use super::{Both, Pass};
use crate::Error;

/// A file without a name that holds, for each pass, its original stream and then its quantized one.
pub(super) struct Streams {
    folder: PathBuf,
    file: File,
    hidden: usize,
    /// Both streams of the pass that was read last.
    buffer: Vec<f32>,
}

impl Streams {
    /// The bytes that both streams of this many tokens take, in the file or in the buffer.
    pub fn bytes(tokens: usize, hidden: usize) -> usize {
        2 * size_of::<f32>() * tokens * hidden
    }

    /// For passes of up to `tokens`.
    pub fn new(folder: &Path, tokens: usize, hidden: usize) -> Result<Self, Error> {
        let file = tempfile::tempfile_in(folder).map_err(FileError::writing(folder))?;
        let buffer = vec![0.0; Self::bytes(tokens, hidden) / size_of::<f32>()];
        Ok(Self { folder: folder.into(), file, hidden, buffer })
    }

    fn offset(&self, pass: &Pass) -> u64 {
        pass.tokens.start as u64 * Self::bytes(1, self.hidden) as u64
    }

    pub fn write(&mut self, pass: &Pass, streams: Both<ArrayView2<'_, f32>>) -> Result<(), Error> {
        let failed = FileError::writing(&self.folder);
        self.file.seek(SeekFrom::Start(self.offset(pass))).map_err(failed)?;
        for stream in [streams.original.as_slice(), streams.quantized.as_slice()] {
            let values = stream.expect("streams are in standard layout");
            self.file.write_all(bytemuck::cast_slice(values)).map_err(failed)?;
        }
        Ok(())
    }

    pub fn read(&mut self, pass: &Pass) -> Result<Both<ArrayView2<'_, f32>>, Error> {
        let offset = self.offset(pass);
        let shape = (pass.tokens.len(), self.hidden);
        let values = &mut self.buffer[..2 * shape.0 * shape.1];
        read_exact_at(&self.file, bytemuck::cast_slice_mut(values), offset)
            .map_err(FileError::reading(&self.folder))?;
        let (original, quantized) = values.split_at(values.len() / 2);
        let matrix = |values| ArrayView2::from_shape(shape, values).expect("cut to this shape");
        Ok(Both { original: matrix(original), quantized: matrix(quantized) })
    }
}
