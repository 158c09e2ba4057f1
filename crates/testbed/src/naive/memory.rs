//! Buffers that are maps from an offset to a value, and so have no slice to lend.

use std::collections::HashMap;

use tightfit_quant_core::ndarray::ArrayRef2;
use tightfit_transformer::internal::{Destination, Place, StashBytes, Store};

use super::Matrix;

pub type View = tightfit_transformer::internal::View<Handle>;

/// The handle of a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Handle(usize);

struct Buffer {
    len: usize,
    /// What a place holds before it is written.
    blank: f64,
    values: HashMap<usize, f64>,
}

#[derive(Default)]
pub struct Memory {
    buffers: Vec<Buffer>,
    pub stash: Stash,
}

#[derive(Default)]
pub struct Stash {
    pub bytes: StashBytes,
    /// The values by their first byte, in memory and on disk.
    values: [HashMap<usize, f64>; 2],
}

impl Stash {
    pub fn write(&mut self, place: Place, values: impl Iterator<Item = f64>) {
        let size = if place.store == Store::Disk { self.bytes.disk } else { self.bytes.memory };
        for (index, value) in values.enumerate() {
            assert!(place.after(index + 1).offset <= size, "{place:?} lies outside the stash");
            self.values[place.store as usize].insert(place.after(index).offset, value);
        }
    }

    /// It panics if a value was never written.
    pub fn read(&self, place: Place, len: usize) -> Vec<f64> {
        (0..len).map(|index| self.values[place.store as usize][&place.after(index).offset]).collect()
    }
}

impl Memory {
    pub fn allocate(&mut self, len: usize, blank: f64) -> Handle {
        self.buffers.push(Buffer { len, blank, values: HashMap::new() });
        Handle(self.buffers.len() - 1)
    }

    pub fn read(&self, view: View) -> Matrix {
        let buffer = &self.buffers[view.buffer.0];
        Matrix::from_shape_fn((view.rows, view.columns), |place| {
            buffer.values.get(&buffer.offset(view, place)).copied().unwrap_or(buffer.blank)
        })
    }

    pub fn write(&mut self, view: View, matrix: &ArrayRef2<f64>) {
        assert_eq!(matrix.dim(), (view.rows, view.columns));
        let buffer = &mut self.buffers[view.buffer.0];
        for (place, &value) in matrix.indexed_iter() {
            buffer.values.insert(buffer.offset(view, place), value);
        }
    }

    pub fn fill(&mut self, view: View, value: f64) {
        self.write(view, &Matrix::from_elem((view.rows, view.columns), value));
    }

    /// Writes or adds, as `destination` says.
    pub fn put(&mut self, destination: Destination<Handle>, matrix: &ArrayRef2<f64>) {
        match destination {
            Destination::Set(view) => self.write(view, matrix),
            Destination::Add(view) => self.write(view, &(self.read(view) + matrix)),
        }
    }

    /// Spoils a matrix that an operation is allowed to overwrite, so that a loop which still relies on it fails.
    pub fn spoil(&mut self, view: View) {
        self.fill(view, f64::NAN);
    }
}

impl Buffer {
    fn offset(&self, view: View, (row, column): (usize, usize)) -> usize {
        let offset = view.offset + row * view.stride + column;
        assert!(offset < self.len, "{view:?} lies outside its buffer");
        offset
    }
}
