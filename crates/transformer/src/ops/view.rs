//! How the layer loop names a device's memory without being able to read it.

use std::ops::Range;

/// A matrix of f32 values that lies somewhere in a buffer. Most have a row for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View<B> {
    /// The buffer that it lies in.
    pub buffer: B,
    /// The number of values in the buffer before its first.
    pub offset: usize,
    /// The number of rows.
    pub rows: usize,
    /// The number of values in a row.
    pub columns: usize,
    /// The number of values from the start of one row to the start of the next.
    pub stride: usize,
}

impl<B> View<B> {
    /// A matrix whose rows follow each other with no gap.
    pub fn new(buffer: B, offset: usize, rows: usize, columns: usize) -> Self {
        Self { buffer, offset, rows, columns, stride: columns }
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.columns == 0
    }

    /// Some of its rows.
    ///
    /// # Panics
    /// If it has fewer.
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows, "the rows lie inside the view");
        Self { offset: self.offset + rows.start * self.stride, rows: rows.len(), ..self }
    }

    /// Some of its columns.
    ///
    /// # Panics
    /// If it has fewer.
    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        assert!(columns.end <= self.columns, "the columns lie inside the view");
        Self { offset: self.offset + columns.start, columns: columns.len(), ..self }
    }

    /// The same values in rows of `columns`.
    ///
    /// # Panics
    /// If its rows have gaps between them, or cannot be cut into such rows.
    pub fn reshaped(self, columns: usize) -> Self {
        assert!(self.stride == self.columns && self.columns.is_multiple_of(columns), "a row is some whole new ones");
        Self::new(self.buffer, self.offset, self.rows * self.columns / columns, columns)
    }

    /// The front of the same memory as a matrix with shorter rows, and no gaps between them.
    ///
    /// # Panics
    /// If its rows have gaps between them, or are shorter than that.
    pub fn with_width(self, columns: usize) -> Self {
        assert!(self.stride == self.columns && columns <= self.columns, "the narrower matrix fits in the view");
        Self::new(self.buffer, self.offset, self.rows, columns)
    }
}

/// A matrix in a product.
#[derive(Clone, Copy, Debug)]
pub enum Operand<B> {
    /// It is taken as it is.
    Plain(View<B>),
    /// Its transpose is taken.
    Transposed(View<B>),
}

impl<B> Operand<B> {
    /// The matrix as it lies in its buffer.
    pub fn stored(self) -> View<B> {
        let (Self::Plain(view) | Self::Transposed(view)) = self;
        view
    }
}

/// Where an operation's result goes.
#[derive(Clone, Copy, Debug)]
pub enum Destination<B> {
    /// The result replaces what is there.
    Set(View<B>),
    /// The result is added to what is there.
    Add(View<B>),
}

impl<B> Destination<B> {
    /// The place that the result goes to.
    pub fn view(self) -> View<B> {
        match self {
            Self::Set(view) | Self::Add(view) => view,
        }
    }
}

/// One thing for each of the three buffers that a decoder works in, such as its length or its handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffers<T> {
    /// What the layers work in, and what they keep for the backward pass. It may start with any values.
    pub activations: T,
    /// The cached keys and values with their gradients, and the recurrent states. It must start as zeros, and much of it may never be used.
    pub caches: T,
    /// The cosines and sines of the rotary positions. It is written once.
    pub rotary_tables: T,
}
