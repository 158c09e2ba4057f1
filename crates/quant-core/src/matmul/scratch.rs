//! The working memory of the matrix product.

use super::{Output, Product, bf16_kernel, driver, f32_kernel, int8_kernel};
use crate::pages::AlignedFloats;
use crate::simd::Line;
use crate::{Error, Isa};

/// The scratch that one thread needs for any product. The f32 kernel's panels are the largest.
const WORKER_BYTES: usize = f32_kernel::SIZES.scratch_bytes();
const _: () = assert!(bf16_kernel::SIZES.scratch_bytes() <= WORKER_BYTES);
const _: () = assert!(int8_kernel::SIZES.scratch_bytes() <= WORKER_BYTES);

/// How a product sums each output.
///
/// A product of a few rows is fastest in another order than one of many, and in int8 with another rounding. If the
/// order is fixed, a row's result is the same to the bit whatever other rows the product has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SumOrder {
    /// The number of rows decides.
    #[default]
    Fastest,
    /// Always in the way that suits many rows.
    AsManyRows,
    /// Always in the way that suits one row.
    AsOneRow,
}

/// Working memory for [`matmul`](super::matmul).
///
/// It has room for the largest pieces that a product is ever cut into. So its size depends on the thread count alone,
/// and one scratch serves products of every shape and precision.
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

    /// The instruction set that its products run on.
    pub fn isa(&self) -> Isa {
        self.workers[0].isa
    }

    /// Has all later products sum in this order.
    #[doc(hidden)]
    pub fn set_order(&mut self, order: SumOrder) {
        for worker in &mut self.workers {
            worker.order = order;
        }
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
    pub(super) order: SumOrder,
    buffer: AlignedFloats,
}

impl Worker {
    const FLOATS: usize = WORKER_BYTES / size_of::<f32>();

    fn new(isa: Isa) -> Self {
        Self { isa, order: SumOrder::Fastest, buffer: AlignedFloats::new(Self::FLOATS) }
    }

    /// Runs [`matmul`](super::matmul) on the calling thread alone.
    ///
    /// # Errors
    /// As [`matmul`](super::matmul).
    pub fn matmul(&mut self, products: &[Product<'_>], out: Output<'_>) -> Result<(), Error> {
        driver::multiply(products, out, std::slice::from_mut(self))
    }

    /// The memory that a kernel's buffers are cut from. It starts on a cache line, and no product expects anything in it.
    pub fn lines_mut(&mut self) -> &mut [Line] {
        self.buffer.as_mut_slice().as_chunks_mut().0
    }
}
