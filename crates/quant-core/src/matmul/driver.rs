//! The loops of the matrix product, from the threads inwards, for any [`Kernel`].

use ndarray::{ArrayView2, ArrayViewMut2, Axis, Slice};

use super::blocks::{Block, blocks};
use super::kernel::{Buffers, Epilogue, Kernel, Shape, Sizes};
use super::precision::{Precision, with_kernel};
use super::{Matrix, Output, Product, Worker};
use crate::parallel::for_each_task;
use crate::{Error, Isa};

/// The multiply-adds below which waking another thread costs more than it saves.
const WORK_PER_THREAD: usize = 1 << 17;
/// Decoding the right operand costs about as much as multiplying this many rows by it.
const DECODING_IN_ROWS: usize = 3;

/// Writes or adds the sum of `products` to `out`, on at most one thread for each of `workers`.
pub(super) fn multiply(products: &[Product<'_>], mut out: Output<'_>, workers: &mut [Worker]) -> Result<(), Error> {
    let add = matches!(out, Output::Add(_));
    let out = out.view_mut(); // [rows, columns]
    for product in products {
        let Shape { rows, depth, columns } = product.shape();
        Error::check_shape("the left operand", product.lhs.shape(), &[rows, depth])?;
        Error::check_shape("the output", out.shape(), &[rows, columns])?;
    }

    let total_depth: usize = products.iter().map(|product| product.lhs.ncols()).sum();
    let work = ((out.nrows() + DECODING_IN_ROWS) * out.ncols()).saturating_mul(total_depth);
    let threads = (work / WORK_PER_THREAD).clamp(1, workers.len());
    let sizes = costliest_kernel_sizes(products, workers[0].isa);
    for_each_task(workers[..threads].iter_mut(), blocks(out, threads, sizes), |worker, block| {
        sum_block(products, block, add, worker);
    });
    Ok(())
}

/// The sizes of the deepest product's kernel. All products share the blocks, so these are cut to suit that one.
fn costliest_kernel_sizes(products: &[Product<'_>], isa: Isa) -> Sizes {
    fn sizes_of<K: Kernel>(_: K) -> Sizes {
        K::SIZES
    }
    let precision = match products.iter().max_by_key(|product| product.lhs.ncols()) {
        Some(deepest) => deepest.precision,
        None => Precision::F32,
    };
    with_kernel!(precision, isa, |kernel| sizes_of(kernel))
}

/// Computes one block of the sum. Each product is added while the block is still in the cache.
fn sum_block(products: &[Product<'_>], mut block: Block<'_>, mut add: bool, worker: &mut Worker) {
    for product in products {
        if product.lhs.ncols() == 0 {
            continue;
        }
        let epilogue = Epilogue { scale: product.scale, add };
        with_kernel!(product.precision, worker.isa, |kernel| {
            multiply_block(kernel, product, &mut block, epilogue, worker.bytes_mut())
        });
        add = true;
    }
    // A sum of no terms is zero.
    if !add {
        block.out.fill(0.0);
    }
}

/// Computes one block of one product, as many columns at a time as a panel has.
fn multiply_block<K: Kernel>(
    kernel: K,
    product: &Product<'_>,
    block: &mut Block<'_>,
    epilogue: Epilogue,
    scratch: &mut [u8],
) {
    let shape = product.shape();
    let mut buffers = Buffers::new(scratch, shape);
    let block_rows = block.first_row..block.first_row + block.out.nrows();
    let lhs = product.lhs.slice_axis(Axis(0), Slice::from(block_rows)); // [block rows, depth]

    let panel_columns = K::SIZES.panel_columns;
    for (index, out) in block.out.axis_chunks_iter_mut(Axis(1), panel_columns).enumerate() {
        let first = block.first_column + index * panel_columns;
        let rhs = product.rhs.window(0..shape.depth, first..first + out.ncols()); // [depth, panel columns]

        // The two paths sum in different orders. So the whole product's rows decide, and not those of the block,
        // which depend on the thread count.
        if shape.rows <= K::SIZES.few_rows.limit {
            multiply_without_panels(kernel, lhs, rhs, out, epilogue, &mut buffers);
        } else {
            multiply_by_panels(kernel, lhs, rhs, out, epilogue, &mut buffers);
        }
    }
}

/// Packs `rhs` one panel at a time, and runs every band of `lhs` over each.
fn multiply_by_panels<K: Kernel>(
    kernel: K,
    lhs: ArrayView2<'_, f32>,        // [rows, depth]
    rhs: Matrix<'_>,                 // [depth, columns]
    mut out: ArrayViewMut2<'_, f32>, // [rows, columns]
    mut epilogue: Epilogue,
    buffers: &mut Buffers<'_, K>,
) {
    let Sizes { band_rows, panel_depth, .. } = K::SIZES;
    for (index, lhs) in lhs.axis_chunks_iter(Axis(1), panel_depth).enumerate() {
        let first = index * panel_depth;
        kernel.pack_panel(rhs.window(first..first + lhs.ncols(), 0..out.ncols()), buffers);

        let bands = lhs.axis_chunks_iter(Axis(0), band_rows);
        for (band, out) in bands.zip(out.axis_chunks_iter_mut(Axis(0), band_rows)) {
            let band = kernel.pack_band(band, buffers.band);
            kernel.multiply_band(band, buffers.panel, out, epilogue);
        }
        epilogue.add = true;
    }
}

/// Multiplies a few rows, as in generation, in pieces of `lhs` that stay in the first-level cache.
fn multiply_without_panels<K: Kernel>(
    kernel: K,
    lhs: ArrayView2<'_, f32>,        // [rows, depth]
    rhs: Matrix<'_>,                 // [depth, columns]
    mut out: ArrayViewMut2<'_, f32>, // [rows, columns]
    epilogue: Epilogue,
    buffers: &mut Buffers<'_, K>,
) {
    let sizes = K::SIZES.few_rows;
    let row_groups = lhs.axis_chunks_iter(Axis(0), sizes.rows);
    for (lhs, mut out) in row_groups.zip(out.axis_chunks_iter_mut(Axis(0), sizes.rows)) {
        let depth = if lhs.nrows() == 1 { sizes.single_row_depth } else { sizes.depth };
        for (index, lhs) in lhs.axis_chunks_iter(Axis(1), depth).enumerate() {
            let first = index * depth;
            let rhs = rhs.window(first..first + lhs.ncols(), 0..out.ncols());
            let epilogue = Epilogue { add: epilogue.add || index > 0, ..epilogue };
            kernel.multiply_few_rows(lhs, rhs, out.view_mut(), epilogue, buffers);
        }
    }
}
