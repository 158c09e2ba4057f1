//! Kernels that move values, with little or no arithmetic.

use super::{BITS, EACH_VALUE, MOST_ROWS, MOST_VALUES, WORK_OF_A_VALUE, pieces, row_pieces};
use crate::context::{Call, Gpu, Kernel, Matrix, Region};

static FILL: Kernel =
    Kernel::new("fill", &[EACH_VALUE, "fn apply(row: u32, column: u32) { out[out_at(row, column)] = args.value; }"]);

static COMBINE: Kernel = Kernel::new(
    "combine",
    &[
        EACH_VALUE,
        "fn apply(row: u32, column: u32) {
            let at = out_at(row, column);
            var value = source[source_at(row, column)];
            if KEEPS_OUT {
                value = args.of_source * value + args.of_out * out[at];
            }
            out[at] = value;
        }",
    ],
);

static SCALE: Kernel = Kernel::new(
    "scale",
    &[EACH_VALUE, "fn apply(row: u32, column: u32) { values[values_at(row, column)] *= args.factor; }"],
);

static ROUND: Kernel = Kernel::new(
    "round to bf16",
    &[
        EACH_VALUE,
        BITS,
        "fn apply(row: u32, column: u32) {
            let at = values_at(row, column);
            values[at] = bitcast<f32>(to_bf16(values[at]) << 16u);
        }",
    ],
);

/// A thread has one word of `halves`, of which the first and the last may hold a neighbour's value too.
static NARROW: Kernel = Kernel::new(
    "narrow to bf16",
    &[
        EACH_VALUE,
        BITS,
        "fn apply(unused: u32, index: u32) {
            var word = halves[halves_at(index)];
            for (var upper = 0u; upper < 2u; upper++) {
                let place = 2u * index + upper;
                if place >= args.skipped && place - args.skipped < args.len {
                    let at = values_at(0u, place - args.skipped);
                    let rounded = to_bf16(values[at]);
                    values[at] = bitcast<f32>(rounded << 16u);
                    word = insertBits(word, rounded, 16u * upper, 16u);
                }
            }
            halves[halves_at(index)] = word;
        }",
    ],
);

static WIDEN: Kernel = Kernel::new(
    "widen from bf16",
    &[
        EACH_VALUE,
        "fn apply(unused: u32, index: u32) {
            let place = args.skipped + index;
            let bits = halves[halves_at(place / 2u)] >> (place % 2u * 16u);
            values[values_at(0u, index)] = bitcast<f32>(bits << 16u);
        }",
    ],
);

static MOVE_ROWS: Kernel = Kernel::new("move rows", &[include_str!("../wgsl/move_rows.wgsl")]);

static COLUMN_SUMS: Kernel = Kernel::new(
    "column sums",
    &[COLUMN_SUMS_SOURCE, "fn term(row: u32, column: u32) -> f32 { return terms[terms_at(row, column)]; }"],
);
pub(super) const COLUMN_SUMS_SOURCE: &str = include_str!("../wgsl/column_sums.wgsl");
/// The columns that a workgroup of that kernel sums.
pub(super) const SUMMED_COLUMNS: usize = 32;

/// The source of a move that writes zeros.
const NO_ROW: u32 = u32::MAX;

/// One row that goes to another, or with `None` a row that becomes zeros.
#[derive(Clone, Copy)]
struct Move {
    to: usize,
    from: Option<usize>,
}

impl Gpu {
    pub(crate) fn fill(&mut self, value: f32, out: Matrix) {
        // A shader may assume that no value is infinite.
        let value = value.clamp(f32::MIN, f32::MAX);
        self.for_each_value([("out", out)], |_| Call::new(&FILL).number("value", value));
    }

    pub(crate) fn copy(&mut self, source: Matrix, out: Matrix) {
        self.combine(1.0, source, 0.0, out);
    }

    pub(crate) fn add(&mut self, source: Matrix, out: Matrix) {
        self.combine(1.0, source, 1.0, out);
    }

    /// Replaces `out` with `of_source · source + of_out · out`, or if `of_out` is zero, with `source` to the bit.
    pub(crate) fn combine(&mut self, of_source: f32, source: Matrix, of_out: f32, out: Matrix) {
        self.for_each_value([("out", out), ("source", source)], |_| {
            let call = Call::new(&COMBINE).constant("KEEPS_OUT", of_out != 0.0);
            call.number("of_source", of_source).number("of_out", of_out)
        });
    }

    pub(crate) fn scale(&mut self, factor: f32, values: Matrix) {
        self.for_each_value([("values", values)], |_| Call::new(&SCALE).number("factor", factor));
    }

    pub(crate) fn round_to_bf16(&mut self, values: Matrix) {
        self.for_each_value([("values", values)], |_| Call::new(&ROUND));
    }

    /// Rounds one row of `values` to bf16, and writes it to `halves` after the first `skipped` values there.
    pub(crate) fn narrow(&mut self, values: Matrix, halves: Region, skipped: usize) {
        for (call, skipped, len) in bf16_calls(&NARROW, values, halves, skipped) {
            self.run_on_each(call, 1, (skipped + len).div_ceil(2));
        }
    }

    /// The reverse of [`narrow`](Self::narrow).
    pub(crate) fn widen(&mut self, halves: Region, skipped: usize, values: Matrix) {
        for (call, _, len) in bf16_calls(&WIDEN, values, halves, skipped) {
            self.run_on_each(call, 1, len);
        }
    }

    /// Moves the rows at `indices`, which ascend, to the front of `matrix`.
    pub(crate) fn gather_rows(&mut self, indices: &[u32], matrix: Matrix) {
        let moves = indices.iter().enumerate().map(|(to, &from)| Move { to, from: Some(from as usize) });
        self.move_rows(moves, None, matrix, None);
    }

    /// Moves the first rows of `matrix` back to `indices`, and sets all others to zero.
    pub(crate) fn scatter_rows(&mut self, indices: &[u32], matrix: Matrix) {
        let moves = (0..matrix.rows).rev().map(|to| Move { to, from: indices.binary_search(&(to as u32)).ok() });
        self.move_rows(moves, None, matrix, None);
    }

    /// For each pair in turn, copies the second's row of `source` to the first's of `out`. With a `scale`, it adds that
    /// many times the row instead.
    pub(crate) fn copy_rows(
        &mut self,
        pairs: impl Iterator<Item = (usize, usize)>,
        source: Matrix,
        out: Matrix,
        scale: Option<f32>,
    ) {
        self.move_rows(pairs.map(|(to, from)| Move { to, from: Some(from) }), Some(source), out, scale);
    }

    fn move_rows(
        &mut self,
        moves: impl Iterator<Item = Move>,
        source: Option<Matrix>,
        out: Matrix,
        scale: Option<f32>,
    ) {
        let moves: Vec<Move> = moves.collect();
        for moves in moves.chunks(MOST_ROWS) {
            let words = moves.iter().flat_map(|one| [one.to as u32, one.from.map_or(NO_ROW, |row| row as u32)]);
            let call = Call::new(&MOVE_ROWS)
                .constant("IS_IN_PLACE", source.is_none())
                .constant("ADDS", scale.is_some())
                .matrix("source", source.unwrap_or(self.no_matrix()))
                .matrix("out", out)
                .number("moves", moves.len())
                .number("columns", out.columns)
                .number("scale", scale.unwrap_or(1.0))
                .list(words);
            self.run(call, [out.columns.div_ceil(64), 1], WORK_OF_A_VALUE * moves.len() * out.columns);
        }
    }

    /// Adds the sum of the rows of `terms` to `sums`, which is one row.
    pub(crate) fn add_column_sums(&mut self, terms: Matrix, sums: Matrix) {
        for rows in row_pieces(&[terms]) {
            let call = Call::new(&COLUMN_SUMS).matrix("terms", terms.slice_rows(rows.clone())).matrix("sums", sums);
            let call = call.number("rows", rows.len()).number("columns", terms.columns);
            self.run(call, [terms.columns.div_ceil(SUMMED_COLUMNS), 1], WORK_OF_A_VALUE * rows.len() * terms.columns);
        }
    }
}

/// The calls between a row of `values` and its bf16 form, each with the values that it skips and that it has.
fn bf16_calls(
    kernel: &'static Kernel,
    values: Matrix,
    halves: Region,
    skipped: usize,
) -> impl Iterator<Item = (Call, usize, usize)> {
    pieces(values.columns, MOST_VALUES).map(move |piece| {
        let first = skipped + piece.start;
        let words = halves.slice(first / 2 * 4..(first + piece.len()).div_ceil(2) * 4);
        let call = Call::new(kernel).matrix("values", values.slice_columns(piece.clone())).words("halves", words);
        (call.number("skipped", first % 2).number("len", piece.len()), first % 2, piece.len())
    })
}
