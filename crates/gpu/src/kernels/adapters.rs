//! What dropout and DoRA add to a linear layer.

use tightfit_transformer::internal::{Destination, Dropout};

use super::moves::{COLUMN_SUMS_SOURCE, SUMMED_COLUMNS};
use super::{BITS, EACH_VALUE, PACKED, REDUCE, WORK_OF_A_VALUE, pieces, row_pieces};
use crate::context::{Call, Gpu, Kernel, Matrix, Region};
use crate::packed::Packed;

/// The list has the key of each row's stream of random numbers.
static DROP: Kernel = Kernel::new(
    "dropout",
    &[
        EACH_VALUE,
        BITS,
        "fn apply(row: u32, column: u32) {
            let drawn = fraction(draw(vec2u(list(2u * row), list(2u * row + 1u)), column));
            let kept = select(0.0, source[source_at(row, column)] / (1.0 - args.rate), drawn > args.rate);
            let at = out_at(row, column);
            out[at] = kept + select(0.0, out[at], args.adds != 0u);
        }",
    ],
);

static RESCALE: Kernel = Kernel::new(
    "DoRA",
    &[
        EACH_VALUE,
        "fn apply(row: u32, column: u32) {
            let factor = magnitudes[magnitudes_at(0u, column)] * inverse_lengths[inverse_lengths_at(0u, column)];
            var value = unscaled[unscaled_at(row, column)] * factor;
            if args.has_bias != 0u {
                value += bias[bias_at(0u, column)];
            }
            let at = out_at(row, column);
            out[at] = value + select(0.0, out[at], args.adds != 0u);
        }",
    ],
);

static RESCALE_BACKWARD: Kernel = Kernel::new(
    "DoRA backward",
    &[
        COLUMN_SUMS_SOURCE,
        "fn term(row: u32, column: u32) -> f32 {
            let at = unscaled_at(row, column);
            let gradient = d_y[d_y_at(row, column)] * inverse_lengths[inverse_lengths_at(0u, column)];
            let share = gradient * unscaled[at];
            unscaled[at] = gradient * magnitudes[magnitudes_at(0u, column)];
            return share;
        }",
    ],
);

static ROW_LENGTHS: Kernel = Kernel::new("row lengths", &[PACKED, REDUCE, include_str!("../wgsl/row_lengths.wgsl")]);

/// The masks of one adapter, and the share of the values that they drop.
#[derive(Clone, Copy)]
pub(crate) struct Dropping<'a> {
    pub masks: Dropout<'a>,
    pub rate: f32,
}

/// DoRA multiplies each output by its magnitude over its row's length. Both are one row.
#[derive(Clone, Copy)]
pub(crate) struct Rescaling {
    pub magnitudes: Matrix,
    pub inverse_lengths: Matrix,
}

impl Rescaling {
    fn add_to(self, call: Call) -> Call {
        call.matrix("magnitudes", self.magnitudes).matrix("inverse_lengths", self.inverse_lengths)
    }
}

impl Gpu {
    pub(crate) fn drop_out(&mut self, dropping: Dropping<'_>, source: Matrix, out: Destination<Region>) {
        let Dropout { random, keys } = dropping.masks;
        self.for_each_value([("out", out.view()), ("source", source)], |rows| {
            let call =
                Call::new(&DROP).number("rate", dropping.rate).number("adds", matches!(out, Destination::Add(_)));
            call.list(keys[rows].iter().flat_map(|&key| random.fork(key).lane_keys()))
        });
    }

    pub(crate) fn rescale(&mut self, by: Rescaling, unscaled: Matrix, bias: Option<Matrix>, out: Destination<Region>) {
        let no_bias = self.no_matrix();
        self.for_each_value([("out", out.view()), ("unscaled", unscaled)], |_| {
            let call = by.add_to(Call::new(&RESCALE)).matrix("bias", bias.unwrap_or(no_bias));
            call.number("has_bias", bias.is_some()).number("adds", matches!(out, Destination::Add(_)))
        });
    }

    /// Adds to the magnitudes' gradient, and replaces `unscaled` with its own.
    pub(crate) fn rescale_backward(&mut self, by: Rescaling, unscaled: Matrix, d_y: Matrix, d_magnitudes: Matrix) {
        for rows in row_pieces(&[unscaled, d_y]) {
            let call = by
                .add_to(Call::new(&RESCALE_BACKWARD))
                .matrix("unscaled", unscaled.slice_rows(rows.clone()))
                .matrix("d_y", d_y.slice_rows(rows.clone()))
                .matrix("sums", d_magnitudes)
                .number("rows", rows.len())
                .number("columns", d_y.columns);
            self.run(call, [d_y.columns.div_ceil(SUMMED_COLUMNS), 1], WORK_OF_A_VALUE * rows.len() * d_y.columns);
        }
    }

    /// Writes the reciprocal of the length of each row of `weight + scale · b · a` to `out`, which is one row.
    pub(crate) fn inverse_lengths(&mut self, weight: &Packed, [a, b]: [Matrix; 2], scale: f32, out: Matrix) {
        let work_of_a_row = weight.columns * (WORK_OF_A_VALUE + 8 * a.rows);
        let most_rows = (self.tuning.work_in_a_submission() as usize / work_of_a_row).min(1 << 16);
        for (rows, slab) in weight.slabs(0..weight.rows) {
            for piece in pieces(rows.len(), most_rows) {
                let rows = rows.start + piece.start..rows.start + piece.end;
                let call = slab
                    .slice_rows(piece)
                    .add_to(Call::new(&ROW_LENGTHS))
                    .matrix("a", a)
                    .matrix("b", b.slice_rows(rows.clone()))
                    .matrix("inverse_lengths", out.slice_columns(rows.clone()))
                    .number("rank", a.rows)
                    .number("scale", scale);
                self.run(call, [rows.len().div_ceil(4), 1], rows.len() * work_of_a_row);
            }
        }
    }
}
