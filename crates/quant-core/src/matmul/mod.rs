//! The matrix product over packed and dense operands.
//!
//! The output is cut into column panels. For each stretch of the inner dimension, a worker decodes the right operand's
//! panel once, straight into the microkernel's layout, and runs every row of the left operand over it. Each output
//! value is summed in one fixed order, so the result does not depend on how the work was cut. A product of a few
//! rows has a path of its own, with another order.

mod few;
mod kernel;
mod matrix;
mod pack;
mod rows;

use ndarray::{ArrayBase, ArrayView2, ArrayViewMut2, Axis, Ix2, Slice, ViewRepr};

use few::multiply_few;
use kernel::multiply_rows;
pub use matrix::Matrix;
use pack::{pack_panel, stage_rows};

use crate::parallel::{AlignedFloats, for_each_task};
use crate::simd::{LANES, Line, Simd};
use crate::{Error, Isa, dispatch};

/// Length of a stretch of the inner dimension.
const DEPTH: usize = 256;
/// Most columns in a panel. `DEPTH` rows of them stay in the second-level cache.
const PANEL_WIDTH: usize = 320;
/// Rows of a strided left operand that are made contiguous at a time.
const STAGED_ROWS: usize = 48;
/// Most rows for which a panel costs more than it saves.
const FEW_ROWS: usize = 8;
/// Multiply-adds below which waking another thread costs more than it saves.
const WORK_PER_THREAD: usize = 1 << 17;

/// `ArrayView2` with its element type spelled out. With the default, a struct that holds one is invariant in `'a`.
type View<'a> = ArrayBase<ViewRepr<&'a f32>, Ix2, f32>;

/// One term of a sum: `scale · lhs · rhs`.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    lhs: View<'a>,
    rhs: Matrix<'a>,
    scale: f32,
}

impl<'a> Product<'a> {
    /// `lhs · rhs`. For a layer's forward pass, `rhs` is `weight.matrix().t()`; for its backward pass,
    /// `weight.matrix()`.
    pub fn new(lhs: ArrayView2<'a, f32>, rhs: impl Into<Matrix<'a>>) -> Self {
        Self { lhs, rhs: rhs.into(), scale: 1.0 }
    }

    /// The same product times `scale`.
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale: self.scale * scale, ..self }
    }
}

/// Where a result goes.
#[derive(Debug)]
pub enum Output<'a> {
    /// It replaces what is there.
    Set(ArrayBase<ViewRepr<&'a mut f32>, Ix2, f32>),
    /// It is added to what is there.
    Add(ArrayBase<ViewRepr<&'a mut f32>, Ix2, f32>),
}

impl<'a> Output<'a> {
    /// The destination.
    pub fn view_mut(&mut self) -> ArrayViewMut2<'_, f32> {
        let (Output::Set(view) | Output::Add(view)) = self;
        view.view_mut()
    }

    /// The same destination, for a shorter time.
    pub fn reborrow(&mut self) -> Output<'_> {
        match self {
            Output::Set(view) => Output::Set(view.view_mut()),
            Output::Add(view) => Output::Add(view.view_mut()),
        }
    }

    /// The view, and whether to add to it, once the products are known to fit it.
    fn checked(self, products: &[Product<'_>]) -> Result<(ArrayViewMut2<'a, f32>, bool), Error> {
        let (view, add) = match self {
            Output::Set(view) => (view, false),
            Output::Add(view) => (view, true),
        };
        for product in products {
            let (depth, columns) = product.rhs.dim();
            Error::check_shape("the left operand", product.lhs.shape(), &[product.lhs.nrows(), depth])?;
            Error::check_shape("the output", view.shape(), &[product.lhs.nrows(), columns])?;
        }
        Ok((view, add))
    }
}

/// Working memory for [`matmul`]. Its size depends on the thread count alone, so one serves every shape.
#[derive(Debug)]
pub struct Scratch {
    workers: Vec<Worker>,
}

/// One thread's share of a [`Scratch`].
#[derive(Debug)]
pub struct Worker {
    isa: Isa,
    buffer: AlignedFloats,
}

impl Scratch {
    /// Bytes that the scratch for `threads` takes.
    pub const fn footprint(threads: usize) -> usize {
        (if threads == 0 { 1 } else { threads }) * (size_of::<Worker>() + AlignedFloats::footprint(Worker::FLOATS))
    }

    /// Scratch for up to `threads` of the rayon pool that [`matmul`] is called in.
    pub fn new(threads: usize) -> Self {
        Self::with_isa(threads, Isa::current())
    }

    /// The same, for products on a chosen instruction set.
    pub fn with_isa(threads: usize, isa: Isa) -> Self {
        let worker = |_| Worker { isa, buffer: AlignedFloats::new(Worker::FLOATS) };
        Self { workers: (0..threads.max(1)).map(worker).collect() }
    }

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

/// Writes or adds the sum of `products` to `out`, in one threaded pass and without allocating.
pub fn matmul(products: &[Product<'_>], out: Output<'_>, scratch: &mut Scratch) -> Result<(), Error> {
    let (out, add) = out.checked(products)?;
    let depth: usize = products.iter().map(|product| product.lhs.ncols()).sum();
    // Decoding a weight costs as much as a few rows do.
    let work = ((out.nrows() + 3) * out.ncols()).saturating_mul(depth);
    let threads = (work / WORK_PER_THREAD).clamp(1, scratch.workers.len());
    for_each_task(scratch.workers[..threads].iter_mut(), blocks(out, threads), |worker, block| {
        worker.multiply(products, block, add);
    });
    Ok(())
}

/// A part of the output, and where it starts.
struct Block<'a> {
    row: usize,
    column: usize,
    out: ArrayViewMut2<'a, f32>,
}

/// Cuts `out` into equal tasks for `threads`. Rows are cut only when columns run out, as that repeats the decoding.
fn blocks(out: ArrayViewMut2<'_, f32>, threads: usize) -> impl Iterator<Item = Block<'_>> + Send {
    const UNIT: usize = 2 * LANES;
    let (rows, columns) = out.dim();
    let most_panels = columns.div_ceil(2 * UNIT);
    let panels = columns.div_ceil(PANEL_WIDTH).next_multiple_of(threads).min(most_panels);
    let bands = if panels < threads { threads.div_ceil(panels.max(1)).min(rows.div_ceil(LANES)) } else { 1 };
    split_evenly(out, Axis(1), panels, UNIT).flat_map(move |(column, panel)| {
        split_evenly(panel, Axis(0), bands, kernel::TILE_ROWS).map(move |(row, out)| Block { row, column, out })
    })
}

/// At most `pieces` views, each with its start, which is a multiple of `unit`.
fn split_evenly(
    view: ArrayViewMut2<'_, f32>,
    axis: Axis,
    pieces: usize,
    unit: usize,
) -> impl Iterator<Item = (usize, ArrayViewMut2<'_, f32>)> + Send {
    let (mut rest, mut start) = (Some(view), 0);
    (1..=pieces).rev().map_while(move |pieces_left| {
        let view = rest.take().filter(|view| !view.is_empty())?;
        let len = view.len_of(axis);
        let (piece, tail) = view.split_at(axis, len.min(len.div_ceil(unit).div_ceil(pieces_left) * unit));
        rest = Some(tail);
        let at = start;
        start += piece.len_of(axis);
        Some((at, piece))
    })
}

impl Worker {
    const FLOATS: usize = DEPTH * (PANEL_WIDTH + STAGED_ROWS);

    /// [`matmul`] on this thread alone.
    pub fn matmul(&mut self, products: &[Product<'_>], out: Output<'_>) -> Result<(), Error> {
        let (out, add) = out.checked(products)?;
        blocks(out, 1).for_each(|block| self.multiply(products, block, add));
        Ok(())
    }

    fn multiply(&mut self, products: &[Product<'_>], block: Block<'_>, mut add: bool) {
        let Block { row, column, mut out } = block;
        let (panel, staging) = self.buffer.as_mut_slice().as_chunks_mut().0.split_at_mut(DEPTH * PANEL_WIDTH / LANES);
        for product in products {
            let lhs = product.lhs.slice_axis(Axis(0), Slice::from(row..row + out.nrows()));
            if product.lhs.nrows() <= FEW_ROWS && lhs.ncols() > 0 {
                let rhs = product.rhs.window(0, lhs.ncols(), column, out.ncols());
                let write = kernel::Write { scale: product.scale, add };
                dispatch!(self.isa => multiply_few(lhs, rhs, out.view_mut(), write, panel));
                add = true;
                continue;
            }
            for (stretch, lhs) in lhs.axis_chunks_iter(Axis(1), DEPTH).enumerate() {
                let rhs = product.rhs.window(stretch * DEPTH, lhs.ncols(), column, out.ncols());
                dispatch!(self.isa => pack_panel(rhs, panel, staging));
                let write = kernel::Write { scale: product.scale, add };
                if lhs.ncols() == 1 || lhs.stride_of(Axis(1)) == 1 {
                    multiply_panel(self.isa, lhs, panel, out.view_mut(), write);
                } else {
                    let bands = lhs.axis_chunks_iter(Axis(0), STAGED_ROWS);
                    for (lhs, out) in bands.zip(out.axis_chunks_iter_mut(Axis(0), STAGED_ROWS)) {
                        let staged = dispatch!(self.isa => stage_rows(lhs, staging));
                        multiply_panel(self.isa, staged, panel, out, write);
                    }
                }
                add = true;
            }
        }
        if !add {
            out.fill(0.0);
        }
    }
}

fn multiply_panel(
    isa: Isa,
    lhs: ArrayView2<'_, f32>,
    panel: &[Line],
    out: ArrayViewMut2<'_, f32>,
    write: kernel::Write,
) {
    dispatch!(isa => multiply_rows(lhs, panel, out, write));
}

/// Where the vector for step `k` and columns `16 · line ..` sits in a panel. A tile's columns are contiguous.
#[inline(always)]
fn panel_index<S: Simd>(depth: usize, k: usize, line: usize) -> usize {
    (line / S::TILE_VECTORS * depth + k) * S::TILE_VECTORS + line % S::TILE_VECTORS
}
