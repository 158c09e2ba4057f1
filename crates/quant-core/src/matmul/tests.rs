//! A second kernel, which shares nothing with the one for f32, run through the same driver.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};
use tightfit_testkit::{assert_close, matrix, naive_product};

use super::kernel::{Buffers, Epilogue, FewRows, Footprint, Kernel, Shape, Sizes};
use super::precision::MOST_SCRATCH_BYTES;
use super::{Matrix, Output, Precision, Product, Scratch, f32_kernel, matmul};
use crate::{Code, Isa, PackedTensor, Scheme};

const TILE_ROWS: usize = 3;
const TILE_COLUMNS: usize = 5;

/// Rounds the left operand to `i16` and the right one to `i8`, and sums in `i32`.
#[derive(Clone, Copy)]
pub(super) struct IntegerKernel;

impl Kernel for IntegerKernel {
    /// One step along the depth for a tile's columns. A panel is `[strips, depth]` of them.
    type PanelElement = [i8; TILE_COLUMNS];
    type BandElement = i16;
    type Band<'a> = ArrayView2<'a, i16>;

    const SIZES: Sizes = Sizes {
        tile_rows: TILE_ROWS,
        tile_columns: TILE_COLUMNS,
        band_rows: 9,
        panel_depth: 23,
        panel_columns: 45,
        few_rows: FewRows { limit: 3, rows: 2, depth: 10, single_row_depth: 17 },
    };

    fn footprint(shape: Shape) -> Footprint {
        let depth = shape.depth.min(Self::SIZES.panel_depth);
        let strips = shape.columns.min(Self::SIZES.panel_columns).div_ceil(TILE_COLUMNS);
        let rows = shape.rows.min(Self::SIZES.band_rows);
        Footprint {
            panel_bytes: strips * depth * size_of::<Self::PanelElement>(),
            band_bytes: rows * depth * size_of::<Self::BandElement>(),
        }
    }

    fn pack_panel(self, rhs: Matrix<'_>, buffers: &mut Buffers<'_, Self>) {
        let (depth, columns) = rhs.dim();
        assert!(depth <= Self::SIZES.panel_depth && columns <= Self::SIZES.panel_columns);
        for ((k, column), value) in decoded(rhs).indexed_iter() {
            let strip = column / TILE_COLUMNS;
            buffers.panel[strip * depth + k][column % TILE_COLUMNS] = value.round() as i8;
        }
    }

    fn pack_band<'a>(self, lhs: ArrayView2<'a, f32>, buffer: &'a mut [i16]) -> ArrayView2<'a, i16> {
        assert!(lhs.nrows() <= Self::SIZES.band_rows);
        for (index, value) in lhs.iter().enumerate() {
            buffer[index] = value.round() as i16;
        }
        ArrayView2::from_shape(lhs.dim(), buffer).unwrap()
    }

    fn multiply_band(
        self,
        band: ArrayView2<'_, i16>,
        panel: &[[i8; TILE_COLUMNS]],
        mut out: ArrayViewMut2<'_, f32>,
        epilogue: Epilogue,
    ) {
        let tile_rows = band.axis_chunks_iter(Axis(0), TILE_ROWS);
        for (lhs, mut out) in tile_rows.zip(out.axis_chunks_iter_mut(Axis(0), TILE_ROWS)) {
            let strips = panel.chunks(band.ncols());
            for (strip, mut tile) in strips.zip(out.axis_chunks_iter_mut(Axis(1), TILE_COLUMNS)) {
                for ((row, column), out) in tile.indexed_iter_mut() {
                    let term = |k: usize| i32::from(lhs[[row, k]]) * i32::from(strip[k][column]);
                    let sum: i32 = (0..lhs.ncols()).map(term).sum();
                    epilogue.store(sum as f32, out);
                }
            }
        }
    }

    fn multiply_few_rows(
        self,
        lhs: ArrayView2<'_, f32>,
        rhs: Matrix<'_>,
        mut out: ArrayViewMut2<'_, f32>,
        epilogue: Epilogue,
        _: &mut Buffers<'_, Self>,
    ) {
        let sizes = Self::SIZES.few_rows;
        let (rows, depth) = lhs.dim();
        assert!(rows <= sizes.rows && out.ncols() <= Self::SIZES.panel_columns);
        assert!(depth <= if rows == 1 { sizes.single_row_depth } else { sizes.depth });
        let rhs = decoded(rhs);
        for ((row, column), out) in out.indexed_iter_mut() {
            let term = |k: usize| lhs[[row, k]].round() as i32 * rhs[[k, column]].round() as i32;
            let sum: i32 = (0..depth).map(term).sum();
            epilogue.store(sum as f32, out);
        }
    }
}

fn decoded(matrix: Matrix<'_>) -> Array2<f32> {
    let mut values = Array2::zeros(matrix.dim());
    for (index, row) in values.rows_mut().into_iter().enumerate() {
        matrix.read_row(index, row.into_slice().unwrap()).unwrap();
    }
    values
}

/// Multiples of a quarter from -8 to 8. Rounding changes them, and f32 sums their products exactly in any order.
fn quarters(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    (matrix(rows, columns, seed) * 32.0).round() / 4.0
}

fn on_integers<'a>(lhs: ArrayView2<'a, f32>, rhs: impl Into<Matrix<'a>>) -> Product<'a> {
    Product { precision: Precision::Integer, ..Product::new(lhs, rhs) }
}

fn naive_integer_product(lhs: ArrayView2<'_, f32>, rhs: ArrayView2<'_, f32>) -> Array2<f32> {
    naive_product(lhs.round().view(), rhs.round().view())
}

#[test]
fn another_kernel_gives_the_naive_product_on_both_sides_of_each_of_its_sizes() {
    let mut scratch = Scratch::new(3);
    for rows in [1, 2, 3, 4, 9, 10, 70] {
        for depth in [0, 1, 23, 24, 100] {
            for columns in [1, 5, 45, 46, 131] {
                let lhs = quarters(rows, depth, 1);
                let rhs = quarters(depth, columns, 2);
                let mut out = Array2::from_elem((rows, columns), f32::NAN);
                matmul(&[on_integers(lhs.view(), rhs.view())], Output::Set(out.view_mut()), &mut scratch).unwrap();
                assert_eq!(out, naive_integer_product(lhs.view(), rhs.view()), "{rows} × {depth} × {columns}");
            }
        }
    }
}

#[test]
fn each_product_of_a_sum_runs_on_its_own_kernel() {
    const COLUMNS: usize = 340;
    const DEPTH: usize = 64;
    let weight = PackedTensor::pack(&quarters(COLUMNS, DEPTH, 1), Scheme::new(Code::Nf4)).unwrap();
    let dense_weight = weight.to_array().into_shape_with_order((COLUMNS, DEPTH)).unwrap();
    // Five rows are few for one kernel only. The deeper product's kernel cuts the blocks, so each has a turn.
    for rows in [1, 5, 20] {
        for f32_depth in [4, 2 * DEPTH] {
            let x = quarters(rows, DEPTH, 2);
            let lhs = quarters(rows, f32_depth, 3);
            let rhs = quarters(f32_depth, COLUMNS, 4);
            let before = quarters(rows, COLUMNS, 5);
            let integer_term = naive_integer_product(x.view(), dense_weight.t()) * -2.0;
            let expected = integer_term + naive_product(lhs.view(), rhs.view()) + &before;

            let terms = [on_integers(x.view(), weight.matrix().t()).scaled(-2.0), Product::new(lhs.view(), rhs.view())];
            for isa in Isa::available() {
                let mut out = before.clone();
                matmul(&terms, Output::Add(out.view_mut()), &mut Scratch::with_isa(2, isa)).unwrap();
                assert_close(isa.name(), &out, &expected, 0.0);
            }
        }
    }
}

#[test]
fn a_footprint_grows_with_the_shape_and_never_passes_a_workers_scratch() {
    const SIDES: [usize; 9] = [1, 8, 9, 48, 49, 256, 321, 4096, usize::MAX];
    for footprint in [f32_kernel::footprint, IntegerKernel::footprint] {
        for rows in SIDES {
            for depth in SIDES {
                for columns in SIDES {
                    let shape = Shape { rows, depth, columns };
                    assert!(footprint(shape).bytes() <= MOST_SCRATCH_BYTES, "{shape:?}");
                }
            }
        }
        let small = Shape { rows: 9, depth: 16, columns: 16 };
        assert!(footprint(small).bytes() < footprint(Shape::LARGEST).bytes());
    }
}
