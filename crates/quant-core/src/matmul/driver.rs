//! The loops of the matrix product, from the threads inwards, for any [`Kernel`].

use ndarray::{Axis, Slice};

use super::blocks::{Block, Grid};
use super::kernel::{Buffers, Kept, Kernel, PANEL_DEPTH, Sizes};
use super::matrix::Source;
use super::piece::Piece;
use super::precision::with_kernel;
use super::store::Epilogue;
use super::{Output, Product, SumOrder, Worker, f32_kernel, few_rows};
use crate::Error;
use crate::parallel::for_each_task;

/// The multiply-adds below which waking another thread costs more than it saves.
const WORK_PER_THREAD: usize = 1 << 17;
/// Decoding the right operand costs about as much as multiplying this many rows by it.
const DECODING_IN_ROWS: usize = 3;
/// Below this depth, as in an adapter's second product, adding up the lanes of each dot product costs more than a panel.
const LEAST_DEPTH_FOR_DOTS: usize = 64;

/// Writes or adds the sum of `products` to `out`, on at most one thread for each of `workers`.
pub(super) fn multiply(products: &[Product<'_>], mut out: Output<'_>, workers: &mut [Worker]) -> Result<(), Error> {
    let add = matches!(out, Output::Add(_));
    let out = out.view_mut(); // [rows, columns]
    for product in products {
        let rows = product.lhs.nrows();
        let (depth, columns) = product.rhs.dim();
        Error::check_shape("the left operand", product.lhs.shape(), &[rows, depth])?;
        Error::check_shape("the output", out.shape(), &[rows, columns])?;
        workers[0].isa.require(product.precision)?;
    }

    let total_depth: usize = products.iter().map(|product| product.lhs.ncols()).sum();
    let work = ((out.nrows() + DECODING_IN_ROWS) * out.ncols()).saturating_mul(total_depth);
    let threads = (work / WORK_PER_THREAD).clamp(1, workers.len());
    let is_dense = products.iter().all(|product| matches!(product.rhs.0, Source::Dense(_)));
    let grid = Grid::new(out.dim(), threads, sizes_for_blocks(products, &workers[0]), is_dense);
    for_each_task(workers[..threads].iter_mut(), grid.blocks(out), |worker, block| {
        sum_block(products, block, add, worker);
    });
    Ok(())
}

/// All products share the blocks, so these are cut to suit the kernel of the deepest one.
fn sizes_for_blocks(products: &[Product<'_>], worker: &Worker) -> Sizes {
    fn of_kernel<K: Kernel>(_: K) -> Sizes {
        K::SIZES
    }
    match products.iter().max_by_key(|product| product.lhs.ncols()) {
        Some(deepest) => with_kernel!(deepest.precision, worker.isa, |kernel| of_kernel(kernel)),
        None => f32_kernel::SIZES,
    }
}

/// Computes one block of the sum. Each product is added while the block is still in the cache.
fn sum_block(products: &[Product<'_>], mut block: Block<'_>, mut add: bool, worker: &mut Worker) {
    let rows = block.first_row..block.first_row + block.out.nrows();
    let columns = block.first_column..block.first_column + block.out.ncols();
    for product in products {
        let depth = product.lhs.ncols();
        if depth == 0 {
            continue;
        }
        let piece = Piece {
            lhs: product.lhs.slice_axis(Axis(0), Slice::from(rows.clone())),
            rhs: product.rhs.window(0..depth, columns.clone()),
            out: block.out.view_mut(),
            epilogue: Epilogue { scale: product.scale, add },
        };
        if takes_panels(product, worker.order) {
            with_kernel!(product.precision, worker.isa, |kernel| {
                multiply_by_panels(kernel, piece, Buffers::new(worker.lines_mut()))
            });
        } else {
            few_rows::multiply(piece, product.precision, worker);
        }
        add = true;
    }
    // A sum of no terms is zero.
    if !add {
        block.out.fill(0.0);
    }
}

/// The two paths sum in different orders. So the whole product decides, and not a block, which depends on the thread
/// count.
fn takes_panels(product: &Product<'_>, order: SumOrder) -> bool {
    let (rows, depth) = product.lhs.dim();
    match order {
        SumOrder::Fastest => rows > few_rows::MOST_ROWS,
        SumOrder::AsManyRows => true,
        SumOrder::AsOneRow => depth < LEAST_DEPTH_FOR_DOTS,
    }
}

/// Multiplies every band by every panel. The kind of piece that the kernel keeps is in the outer loop.
fn multiply_by_panels<K: Kernel>(kernel: K, mut piece: Piece<'_>, buffers: Buffers<'_, K>) {
    let Buffers { spare, panel, band } = buffers;
    let sizes = K::SIZES;
    match sizes.kept {
        Kept::Panel => piece.for_each_strip(sizes.panel_columns, |mut strip| {
            strip.for_each_stretch(PANEL_DEPTH, |mut stretch| {
                kernel.pack_panel(stretch.rhs, panel, spare);
                stretch.for_each_band(sizes.band_rows, |piece| {
                    let band = kernel.pack_band(piece.lhs.view(), band, spare);
                    kernel.multiply_band(band, panel, piece.out, piece.epilogue);
                });
            });
        }),
        Kept::Band => {
            // Each band packs every panel again, so the last is not left with only a few rows.
            let rows = piece.lhs.nrows();
            let band_rows = rows.div_ceil(rows.div_ceil(sizes.band_rows));
            piece.for_each_band(band_rows, |mut rows| {
                rows.for_each_stretch(PANEL_DEPTH, |mut stretch| {
                    let band = kernel.pack_band(stretch.lhs.reborrow(), band, spare);
                    stretch.for_each_strip(sizes.panel_columns, |piece| {
                        kernel.pack_panel(piece.rhs, panel, spare);
                        kernel.multiply_band(band, panel, piece.out, piece.epilogue);
                    });
                });
            });
        }
    }
}
