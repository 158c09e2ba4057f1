//! A GPU's stash. What the layer loop puts on "disk" leaves the GPU, for the host's memory or for a temporary file.

use std::path::Path;

use bytemuck::{cast_slice, cast_slice_mut};
use tightfit_transformer::Error;
use tightfit_transformer::internal::gpu_sizes::{PAGE_BYTES, TRANSFER_BYTES};
use tightfit_transformer::internal::{HostStash, Place, StashBytes, StashFormat, Store};

use crate::context::{Gpu, Matrix, Region};
use crate::kernels::{MOST_VALUES, pieces};

#[derive(Debug)]
pub(super) struct Stash {
    host: HostStash,
    /// Where the host keeps what it is given.
    host_store: Store,
    /// The values that are on their way to or from the host.
    passing: Vec<f32>,
}

/// A matrix that has no gaps, as one row.
fn flat(matrix: Matrix) -> Matrix {
    assert!(matrix.stride == matrix.columns || matrix.rows <= 1, "the matrix has no gaps");
    Region::of(matrix).row()
}

/// Cuts a row of `values` at `place` where pages end, and into what one call takes. It gives each piece with its page, and
/// the number of values before it there.
fn in_pages(values: Matrix, place: Place, pages: &[Region]) -> impl Iterator<Item = (Matrix, Region, usize)> {
    let width = place.format.bytes();
    let mut done = 0;
    std::iter::from_fn(move || {
        let offset = place.after(done).offset;
        let before = offset % PAGE_BYTES / width;
        let len = (values.columns - done).min(PAGE_BYTES / width - before).min(MOST_VALUES);
        done += len;
        (len > 0).then(|| (values.slice_columns(done - len..done), pages[offset / PAGE_BYTES], before))
    })
}

impl Stash {
    pub fn new(folder: Option<&Path>) -> Self {
        let host_store = if folder.is_some() { Store::Disk } else { Store::Memory };
        Self { host: folder.map(HostStash::with_folder).unwrap_or_default(), host_store, passing: Vec::new() }
    }

    /// Makes room on the host for this many bytes.
    pub fn allocate(&mut self, bytes: usize) -> Result<(), Error> {
        if bytes == 0 {
            return Ok(());
        }
        self.passing = vec![0.0; TRANSFER_BYTES / size_of::<f32>()];
        self.host.allocate(match self.host_store {
            Store::Memory => StashBytes { memory: bytes, disk: 0 },
            Store::Disk => StashBytes { memory: 0, disk: bytes },
        })
    }

    pub fn release(&mut self) {
        self.passing = Vec::new();
        self.host.release();
    }

    pub fn write(&mut self, gpu: &mut Gpu, pages: &[Region], from: Matrix, to: Place) -> Result<(), Error> {
        let values = flat(from);
        if to.store == Store::Memory {
            for (values, page, before) in in_pages(values, to, pages) {
                match to.format {
                    StashFormat::F32 => gpu.copy(values, page.row().slice_columns(before..before + values.columns)),
                    StashFormat::Bf16 => gpu.narrow(values, page, before),
                }
            }
            return Ok(());
        }
        if to.format == StashFormat::Bf16 {
            gpu.round_to_bf16(from);
        }
        for piece in pieces(values.columns, self.passing.len()) {
            let passing = &mut self.passing[..piece.len()];
            gpu.read(Region::of(values.slice_columns(piece.clone())), cast_slice_mut(passing))?;
            self.host.write(passing, Place { store: self.host_store, ..to.after(piece.start) })?;
        }
        Ok(())
    }

    pub fn read(&mut self, gpu: &mut Gpu, pages: &[Region], from: Place, to: Matrix) -> Result<(), Error> {
        let values = flat(to);
        if from.store == Store::Memory {
            for (values, page, before) in in_pages(values, from, pages) {
                match from.format {
                    StashFormat::F32 => gpu.copy(page.row().slice_columns(before..before + values.columns), values),
                    StashFormat::Bf16 => gpu.widen(page, before, values),
                }
            }
            return Ok(());
        }
        for piece in pieces(values.columns, self.passing.len()) {
            let passing = &mut self.passing[..piece.len()];
            self.host.read(Place { store: self.host_store, ..from.after(piece.start) }, passing)?;
            gpu.write(cast_slice(passing), Region::of(values.slice_columns(piece)));
        }
        Ok(())
    }

    pub fn read_ahead(&self, from: Place, values: usize) {
        if from.store == Store::Disk {
            self.host.read_ahead(Place { store: self.host_store, ..from }, values);
        }
    }
}
