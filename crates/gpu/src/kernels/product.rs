//! The matrix products.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tightfit_quant_core::Precision;
use tightfit_quant_core::internal::SumOrder;
use tightfit_transformer::internal::Destination;

use super::{BLOCKS, PACKED, REDUCE, WORK_OF_A_VALUE, pieces, row_pieces};
use crate::context::{Call, Gpu, Kernel, Matrix, Region, has_aligned_rows};
use crate::packed::{Packed, Slab};
use crate::tuning::Fragments;

const OPERANDS: &str = include_str!("../wgsl/operands.wgsl");
const F16_SOURCE: &str = include_str!("../wgsl/product_f16.wgsl");
const F16_DIRECTIVES: &str = "enable f16; enable wgpu_cooperative_matrix;\n";

static TILED: Kernel = Kernel::new("product", &[PACKED, OPERANDS, BLOCKS, include_str!("../wgsl/product.wgsl")]);
static FEW_ROWS: Kernel = Kernel::new("few rows", &[PACKED, OPERANDS, include_str!("../wgsl/few_rows.wgsl")]);
static NARROW: Kernel = Kernel::new("narrow product", &[BLOCKS, include_str!("../wgsl/narrow.wgsl")]);
static ROW_SCALES: Kernel = Kernel::new("row scales", &[REDUCE, include_str!("../wgsl/row_scales.wgsl")]);
static F16_8: Kernel = Kernel {
    name: "product in f16, 8 x 8",
    directives: F16_DIRECTIVES,
    sources: &[
        "alias Left = coop_mat8x8<f16, A>; alias Right = coop_mat8x8<f16, B>; alias Sums = coop_mat8x8<f32, C>;",
        PACKED,
        OPERANDS,
        F16_SOURCE,
    ],
};
static F16_16: Kernel = Kernel {
    name: "product in f16, 16 x 16",
    directives: F16_DIRECTIVES,
    sources: &[
        "alias Left = coop_mat16x16<f16, A>; alias Right = coop_mat16x16<f16, B>; alias Sums = coop_mat16x16<f32, C>;",
        PACKED,
        OPERANDS,
        F16_SOURCE,
    ],
};

/// Up to this many rows, a forward product is fastest without tiles.
const MOST_FEW_ROWS: usize = 8;
/// Up to this rank, an adapter's products are too narrow for the tiles.
const MOST_NARROW_RANK: usize = 32;
const MOST_WORKGROUPS: usize = u16::MAX as usize;

/// The part of a product's output that a workgroup computes in f32. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tile {
    /// 32 × 32, on 64 threads.
    Small,
    /// 64 × 64, on 256 threads.
    Medium,
    /// 64 × 128.
    Wide,
    /// 128 × 128, with 64 sums in each thread's registers.
    Large,
}

impl Tile {
    /// The one that asks least of an adapter, and that the others are checked against.
    pub const PLAIN: Self = Self::Small;
    /// All of them, starting with the plain one.
    pub const ALL: [Self; 4] = [Self::Small, Self::Medium, Self::Wide, Self::Large];

    /// The threads along each side, and each thread's 4 × 4 blocks down and across.
    fn shape(self) -> [usize; 3] {
        match self {
            Self::Small => [8, 1, 1],
            Self::Medium => [16, 1, 1],
            Self::Wide => [16, 1, 2],
            Self::Large => [16, 2, 2],
        }
    }

    /// The source of the kernel that has these tiles.
    pub(crate) fn source() -> String {
        TILED.sources.concat()
    }

    /// Its rows and its columns.
    pub fn size(self) -> [usize; 2] {
        let [side, row_blocks, column_blocks] = self.shape();
        [4 * side * row_blocks, 4 * side * column_blocks]
    }
}

/// Which way a product goes through a weight, which is `[outputs, inputs]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// `x · Wᵀ`.
    Forward,
    /// `dy · W`.
    Backward,
}

/// How the products with weights are computed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arithmetic {
    pub precision: Precision,
    pub order: SumOrder,
}

impl From<Precision> for Arithmetic {
    fn from(precision: Precision) -> Self {
        Self { precision, order: SumOrder::Fastest }
    }
}

/// A matrix in f32, as it is or transposed.
#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Plain(Matrix),
    Transposed(Matrix),
}

impl Operand {
    fn stored(self) -> Matrix {
        let (Self::Plain(matrix) | Self::Transposed(matrix)) = self;
        matrix
    }

    fn t(self) -> Self {
        match self {
            Self::Plain(matrix) => Self::Transposed(matrix),
            Self::Transposed(matrix) => Self::Plain(matrix),
        }
    }

    fn columns(self) -> usize {
        match self {
            Self::Plain(matrix) => matrix.columns,
            Self::Transposed(matrix) => matrix.rows,
        }
    }

    /// The number of values from one row to the next, and from one column to the next.
    fn steps(self) -> [usize; 2] {
        match self {
            Self::Plain(matrix) => [matrix.stride, 1],
            Self::Transposed(matrix) => [1, matrix.stride],
        }
    }

    fn slice_rows(self, rows: Range<usize>) -> Self {
        match self {
            Self::Plain(matrix) => Self::Plain(matrix.slice_rows(rows)),
            Self::Transposed(matrix) => Self::Transposed(matrix.slice_columns(rows)),
        }
    }
}

/// A product with some rows of a weight.
#[derive(Clone)]
pub(crate) struct Product<'a> {
    pub direction: Direction,
    pub left: Matrix,
    pub weight: &'a Packed,
    pub weight_rows: Range<usize>,
    /// An adapter's term, which is added on the way: `[hidden, B]` forward, and `[d_hidden, A]` backward.
    pub low_rank: Option<[Matrix; 2]>,
    /// One row, which is added to every row of the output.
    pub bias: Option<Matrix>,
}

impl<'a> Product<'a> {
    pub fn new(direction: Direction, left: Matrix, weight: &'a Packed) -> Self {
        Self { direction, left, weight, weight_rows: 0..weight.rows, low_rank: None, bias: None }
    }
}

/// What one kernel computes: `scale · (left · right + narrow left · narrow right) + bias`.
#[derive(Clone, Copy)]
struct Terms {
    left: Operand,
    right: Slab,
    /// Whether `right` is `[depth, columns]`, and not the transpose of that. The narrow right matrix lies the same way.
    right_is_across: bool,
    low_rank: Option<[Matrix; 2]>,
    bias: Option<Matrix>,
    scale: f32,
    out: Matrix,
    adds: bool,
}

impl Terms {
    fn dense(left: Operand, right: Operand, out: Destination<Region>) -> Self {
        Self {
            left,
            right: right.stored().into(),
            right_is_across: matches!(right, Operand::Plain(_)),
            low_rank: None,
            bias: None,
            scale: 1.0,
            out: out.view(),
            adds: matches!(out, Destination::Add(_)),
        }
    }

    fn slice_rows(self, rows: Range<usize>) -> Self {
        let low_rank = self.low_rank.map(|[left, right]| [left.slice_rows(rows.clone()), right]);
        Self { left: self.left.slice_rows(rows.clone()), out: self.out.slice_rows(rows), low_rank, ..self }
    }

    /// A call with all that `packed.wgsl` and `operands.wgsl` read.
    fn call(&self, kernel: &'static Kernel, no_matrix: Matrix) -> Call {
        let left = self.left.stored();
        // Each octet of a row is then two whole vectors.
        let left_is_aligned = has_aligned_rows(left) && left.columns.is_multiple_of(8);
        self.right
            .add_to(Call::new(kernel))
            .constant("RIGHT_IS_ACROSS", self.right_is_across)
            .constant("LEFT_IS_ALIGNED", left_is_aligned)
            .vectors("left", left)
            .matrix("bias", self.bias.unwrap_or(no_matrix))
            .matrix("out", self.out)
            .number("left_rows", left.rows)
            .number("left_columns", left.columns)
            .number("rows", self.out.rows)
            .number("columns", self.out.columns)
            .number("depth", self.left.columns())
            .number("scale", self.scale)
            .number("has_bias", self.bias.is_some())
            .number("adds", self.adds)
    }

    fn call_with_low_rank(&self, kernel: &'static Kernel, no_matrix: Matrix) -> Call {
        let [left, right] = self.low_rank.unwrap_or([no_matrix; 2]);
        let call = self.call(kernel, no_matrix).matrix("narrow_left", left).matrix("narrow_right", right);
        call.number("rank", left.columns)
    }
}

impl Gpu {
    /// Computes a product with a weight. For f16, the GPU must have been [readied](Self::ready).
    pub(crate) fn multiply(&mut self, product: Product<'_>, out: Destination<Region>, arithmetic: Arithmetic) {
        let Product { direction, left, weight, weight_rows, low_rank, bias } = product;
        let is_few = match arithmetic.order {
            SumOrder::AsOneRow => true,
            SumOrder::Fastest => left.rows <= MOST_FEW_ROWS,
            _ => false,
        };
        let fragments = self.cooperative.fragments().filter(|_| arithmetic.precision == Precision::F16);

        for (rows, right) in weight.slabs(weight_rows.clone()) {
            let own = rows.start - weight_rows.start..rows.end - weight_rows.start;
            let whole =
                Terms { right, low_rank, bias, ..Terms::dense(Operand::Plain(left), Operand::Plain(left), out) };
            // Forward, a slab gives some of the output's columns. Backward, it adds some terms to all of them.
            let terms = match direction {
                Direction::Forward => Terms {
                    right_is_across: false,
                    low_rank: low_rank.map(|[hidden, b]| [hidden, b.slice_rows(own.clone())]),
                    bias: bias.map(|bias| bias.slice_columns(own.clone())),
                    out: whole.out.slice_columns(own),
                    ..whole
                },
                Direction::Backward if own.start == 0 => {
                    Terms { left: Operand::Plain(left.slice_columns(own)), ..whole }
                }
                Direction::Backward => Terms {
                    left: Operand::Plain(left.slice_columns(own)),
                    low_rank: None,
                    bias: None,
                    adds: true,
                    ..whole
                },
            };
            for rows in row_pieces(&[terms.out, left]) {
                let terms = terms.slice_rows(rows);
                match fragments {
                    _ if is_few && direction == Direction::Forward => self.multiply_few_rows(terms),
                    Some(fragments) => self.multiply_in_f16(terms, fragments),
                    None => self.multiply_in_tiles(terms),
                }
            }
        }
    }

    /// Computes `scale · left · right` in f32. It has at most `rank` rows or columns.
    pub(crate) fn multiply_dense(
        &mut self,
        [left, right]: [Operand; 2],
        scale: f32,
        rank: usize,
        out: Destination<Region>,
    ) {
        let whole = Terms { scale, ..Terms::dense(left, right, out) };
        let rows_of_left = if let Operand::Plain(matrix) = left { matrix } else { whole.out };
        for rows in row_pieces(&[whole.out, rows_of_left]) {
            let terms = whole.slice_rows(rows);
            if rank <= MOST_NARROW_RANK {
                self.multiply_narrow(terms, right);
            } else {
                self.multiply_in_tiles(terms);
            }
        }
    }

    fn multiply_in_tiles(&mut self, terms: Terms) {
        let tile = self.tuning.tile(terms.out.rows, terms.out.columns);
        let [side, row_blocks, column_blocks] = tile.shape();
        let no_matrix = self.no_matrix();
        self.run_on_tiles(&terms, tile.size(), 2, || {
            terms
                .call_with_low_rank(&TILED, no_matrix)
                .constant("LEFT_IS_ACROSS", matches!(terms.left, Operand::Transposed(_)))
                .constant("SIDE", side)
                .constant("ROW_BLOCKS", row_blocks)
                .constant("COLUMN_BLOCKS", column_blocks)
        });
    }

    fn multiply_few_rows(&mut self, terms: Terms) {
        let no_matrix = self.no_matrix();
        self.run_on_tiles(&terms, [4, 8], WORK_OF_A_VALUE / 4, || terms.call_with_low_rank(&FEW_ROWS, no_matrix));
    }

    /// An adapter's term stays in f32, and is added afterwards.
    fn multiply_in_f16(&mut self, terms: Terms, Fragments { side, threads }: Fragments) {
        let left = terms.left.stored();
        let row_scales = self.spare.matrix(1, left.rows);
        let call = Call::new(&ROW_SCALES).matrix("left", left).matrix("row_scales", row_scales);
        self.run(call.number("columns", left.columns), [left.rows, 1], WORK_OF_A_VALUE * left.rows * left.columns);

        let kernel = if side == 8 { &F16_8 } else { &F16_16 };
        let no_matrix = self.no_matrix();
        self.run_on_tiles(&terms, [8 * side; 2], 2, || {
            let call = terms.call(kernel, no_matrix).matrix("row_scales", row_scales);
            call.constant("FRAGMENT", side).constant("THREADS", threads)
        });
        if let Some([left, right]) = terms.low_rank {
            let right = if terms.right_is_across { Operand::Plain(right) } else { Operand::Transposed(right) };
            self.multiply_in_tiles(Terms::dense(Operand::Plain(left), right, Destination::Add(terms.out)));
        }
    }

    /// Runs a workgroup for each tile, in as many calls as keep each submission short. A term takes `work`.
    fn run_on_tiles(&mut self, terms: &Terms, [rows, columns]: [usize; 2], work: usize, call: impl Fn() -> Call) {
        let down = terms.out.rows.div_ceil(rows);
        let work_of_a_column = (work * down * rows * columns * terms.left.columns()).max(1);
        let most_across = (self.tuning.work_in_a_submission() as usize / work_of_a_column).min(MOST_WORKGROUPS);
        for across in pieces(terms.out.columns.div_ceil(columns), most_across) {
            self.run(call().number("first_tile", across.start), [down, across.len()], across.len() * work_of_a_column);
        }
    }

    fn multiply_narrow(&mut self, terms: Terms, right: Operand) {
        let [left_line_step, left_depth_step] = terms.left.steps();
        let [right_line_step, right_depth_step] = right.t().steps();
        let Matrix { rows, columns, .. } = terms.out;
        let call = Call::new(&NARROW)
            .matrix("left", terms.left.stored())
            .matrix("right", right.stored())
            .matrix("out", terms.out)
            .number("left_line_step", left_line_step)
            .number("left_depth_step", left_depth_step)
            .number("right_line_step", right_line_step)
            .number("right_depth_step", right_depth_step)
            .number("rows", rows)
            .number("columns", columns)
            .number("depth", terms.left.columns())
            .number("scale", terms.scale)
            .number("adds", terms.adds);
        self.run(call, [rows.div_ceil(16), columns.div_ceil(16)], 8 * rows * columns * terms.left.columns());
    }
}
