//! The working memory of the matrix product.

use super::precision::MOST_SCRATCH_BYTES;
use super::{Output, Product, driver};
use crate::pages::AlignedFloats;
use crate::{Error, Isa};

/// Working memory for [`matmul`](super::matmul).
///
/// It has room for the largest pieces that a product is ever cut into. So its size depends on the thread count alone,
/// and one scratch serves products of every shape.
#[derive(Debug)]
pub struct Scratch {
    workers: Vec<Worker>,
}

impl Scratch {
    /// The bytes that the scratch for `threads` takes.
    pub const fn footprint(threads: usize) -> usize {
        let workers = if threads == 0 { 1 } else { threads };
        workers * (size_of::<Worker>() + AlignedFloats::footprint(Worker::FLOATS))
    }

    /// Scratch for up to `threads` of the rayon pool that [`matmul`](super::matmul) is called in.
    pub fn new(threads: usize) -> Self {
        Self::with_isa(threads, Isa::current())
    }

    /// Like [`new`](Self::new), for products on a chosen instruction set.
    pub fn with_isa(threads: usize, isa: Isa) -> Self {
        Self { workers: (0..threads.max(1)).map(|_| Worker::new(isa)).collect() }
    }

    /// Each thread's share, for a caller that divides many small products among threads itself.
    #[doc(hidden)]
    pub fn workers(&mut self) -> &mut [Worker] {
        &mut self.workers
    }
}

impl Default for Scratch {
    /// Scratch for every thread of the current rayon pool.
    fn default() -> Self {
        Self::new(rayon::current_num_threads())
    }
}

/// One thread's share of a [`Scratch`].
#[derive(Debug)]
pub struct Worker {
    pub(super) isa: Isa,
    buffer: AlignedFloats,
}

impl Worker {
    const FLOATS: usize = MOST_SCRATCH_BYTES.div_ceil(size_of::<f32>());

    fn new(isa: Isa) -> Self {
        Self { isa, buffer: AlignedFloats::new(Self::FLOATS) }
    }

    /// Runs [`matmul`](super::matmul) on the calling thread alone.
    ///
    /// # Errors
    /// [`Error::Shape`] if a product's operands do not fit each other or the output.
    pub fn matmul(&mut self, products: &[Product<'_>], out: Output<'_>) -> Result<(), Error> {
        driver::multiply(products, out, std::slice::from_mut(self))
    }

    /// The memory that a kernel's buffers are cut from. It starts on a cache line.
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self.buffer.as_mut_slice())
    }
}
