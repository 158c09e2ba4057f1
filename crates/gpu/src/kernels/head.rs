//! Rows of the embedding and of the head, the softmax, and the few numbers that a step sends back.

use std::ops::Range;

use super::{CURVES, EACH_VALUE, MOST_VALUES, PACKED, REDUCE, WORK_OF_A_VALUE, pieces, row_pieces};
use crate::context::{Call, Gpu, Kernel, Matrix, Region};
use crate::packed::Packed;

/// The workgroups that sum squares, each into a total of its own.
const SUMMERS: usize = 255;
/// The number of a step's totals: those of the squares of its gradients, and then its cross-entropy.
pub(crate) const TOTALS: usize = SUMMERS + 1;

/// The list has pairs of a row of `out` and the table's row that is added to it.
static ADD_TABLE_ROWS: Kernel = Kernel::new(
    "add rows of a table",
    &[
        EACH_VALUE,
        PACKED,
        "fn apply(pair: u32, column: u32) {
            out[out_at(list(2u * pair), column)] += args.scale * weight(list(2u * pair + 1u), column);
        }",
    ],
);

static SOFTMAX: Kernel = Kernel::new("softmax", &[REDUCE, CURVES, include_str!("../wgsl/softmax.wgsl")]);

/// A logit's gradient is its probability, less one for the label, times the slope of any cap.
static LOGIT_GRADIENTS: Kernel = Kernel::new(
    "gradients of logits",
    &[
        EACH_VALUE,
        CURVES,
        "fn apply(row: u32, column: u32) {
            let at = logits_at(row, column);
            let logit = capped(vec4f(logits[at]), args.cap);
            let probability = exp(logit.x - statistics[statistics_at(row, 0u)]) / statistics[statistics_at(row, 1u)];
            logits[at] = (probability - f32(column == list(row))) * cap_slopes(logit, args.cap).x * args.scale;
        }",
    ],
);

static HIDDEN_GRADIENTS: Kernel = Kernel::new(
    "gradients of hidden states",
    &[
        EACH_VALUE,
        CURVES,
        "fn apply(row: u32, column: u32) {
            let at = sums_at(row, column);
            let slope = cap_slopes(vec4f(statistics[statistics_at(row, 2u)]), args.cap).x;
            let mean = sums[at] / statistics[statistics_at(row, 1u)];
            sums[at] = (mean - slope * label_rows[label_rows_at(row, column)]) * args.scale;
        }",
    ],
);

static CROSS_ENTROPY: Kernel = Kernel::new(
    "cross-entropy",
    &[
        REDUCE,
        "@compute @workgroup_size(THREADS)
        fn main(@builtin(local_invocation_index) thread: u32) {
            var sum = 0.0;
            for (var row = thread; row < args.rows; row += THREADS) {
                let at = statistics_at(row, 0u);
                sum += statistics[at] - statistics[at + 2u] + log(statistics[at + 1u]);
            }
            sum = sum_of_all(thread, sum);
            if thread == 0u {
                total[total_at(0u, 0u)] += sum;
            }
        }",
    ],
);

static SQUARES: Kernel = Kernel::new(
    "sums of squares",
    &[
        REDUCE,
        "@compute @workgroup_size(THREADS)
        fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
            var sum = 0.0;
            for (var index = place.x * THREADS + thread; index < args.len; index += args.summers * THREADS) {
                let value = values[values_at(0u, index)];
                sum = fma(value, value, sum);
            }
            sum = sum_of_all(thread, sum);
            if thread == 0u {
                totals[totals_at(0u, place.x)] += sum;
            }
        }",
    ],
);

/// Each label's column in a chunk's logits. A label outside the chunk gets one past its end.
fn columns_of(labels: &[u32], chunk: &Range<usize>) -> impl Iterator<Item = u32> {
    labels.iter().map(|&label| label.wrapping_sub(chunk.start as u32).min(chunk.len() as u32))
}

impl Gpu {
    /// Adds `scale` times the row of `table` at each of `indices` to the row of `out` in the same place.
    pub(crate) fn add_table_rows(&mut self, table: &Packed, indices: &[u32], scale: f32, out: Matrix) {
        for tokens in row_pieces(&[out]) {
            for (rows, slab) in table.slabs(0..table.rows) {
                let numbered = (0..).zip(&indices[tokens.clone()]);
                let in_slab = numbered.filter(|&(_, &index)| rows.contains(&(index as usize)));
                let pairs: Vec<u32> = in_slab.flat_map(|(token, &index)| [token, index - rows.start as u32]).collect();
                let count = pairs.len() / 2;
                let call = slab.add_to(Call::new(&ADD_TABLE_ROWS)).matrix("out", out.slice_rows(tokens.clone()));
                self.run_on_each(call.number("scale", scale).list(pairs), count, out.columns);
            }
        }
    }

    /// Brings the targets' `statistics`, and any weighted sums, up to date with the logits of one `chunk`. Those become
    /// their exponentials.
    pub(crate) fn softmax(
        &mut self,
        labels: &[u32],
        chunk: &Range<usize>,
        [logits, statistics]: [Matrix; 2],
        weighted_sums: Option<Matrix>,
        cap: Option<f32>,
    ) {
        let weighted_sums = weighted_sums.unwrap_or(self.spare.matrix(logits.rows, 0));
        for rows in row_pieces(&[logits, weighted_sums]) {
            let call = Call::new(&SOFTMAX)
                .matrix("logits", logits.slice_rows(rows.clone()))
                .matrix("statistics", statistics.slice_rows(rows.clone()))
                .matrix("weighted_sums", weighted_sums.slice_rows(rows.clone()))
                .number("columns", logits.columns)
                .number("cap", cap.unwrap_or(0.0))
                .number("summed_columns", weighted_sums.columns)
                .list(columns_of(&labels[rows.clone()], chunk));
            self.run(call, [rows.len(), 1], WORK_OF_A_VALUE * rows.len() * (logits.columns + weighted_sums.columns));
        }
    }

    /// Replaces the logits of one `chunk` with the gradient of `scale` times the cross-entropy.
    pub(crate) fn logit_gradients(
        &mut self,
        labels: &[u32],
        chunk: &Range<usize>,
        [logits, statistics]: [Matrix; 2],
        scale: f32,
        cap: Option<f32>,
    ) {
        self.for_each_value([("logits", logits), ("statistics", statistics)], |rows| {
            Call::new(&LOGIT_GRADIENTS)
                .number("scale", scale)
                .number("cap", cap.unwrap_or(0.0))
                .list(columns_of(&labels[rows], chunk))
        });
    }

    /// Turns each target's weighted sum into the gradient of `scale` times its cross-entropy. `label_rows` has its label's row
    /// of the head.
    pub(crate) fn hidden_gradients(
        &mut self,
        [statistics, label_rows, sums]: [Matrix; 3],
        scale: f32,
        cap: Option<f32>,
    ) {
        let call = |_| Call::new(&HIDDEN_GRADIENTS).number("scale", scale).number("cap", cap.unwrap_or(0.0));
        self.for_each_value([("sums", sums), ("statistics", statistics), ("label_rows", label_rows)], call);
    }

    /// Adds the targets' cross-entropy to the last of the [`TOTALS`].
    pub(crate) fn add_cross_entropy(&mut self, statistics: Matrix, totals: Region) {
        for rows in row_pieces(&[statistics]) {
            let call = Call::new(&CROSS_ENTROPY).matrix("statistics", statistics.slice_rows(rows.clone()));
            let call = call.matrix("total", totals.row().slice_columns(SUMMERS..TOTALS)).number("rows", rows.len());
            self.run(call, [1, 1], WORK_OF_A_VALUE * rows.len());
        }
    }

    /// Adds the squares of one row of `values` to the other totals.
    pub(crate) fn add_squares(&mut self, values: Matrix, totals: Region) {
        const FEWEST_FOR_A_SUMMER: usize = 1024;
        for piece in pieces(values.columns, MOST_VALUES) {
            let summers = piece.len().div_ceil(FEWEST_FOR_A_SUMMER).min(SUMMERS);
            let call = Call::new(&SQUARES).matrix("values", values.slice_columns(piece.clone()));
            let call = call.matrix("totals", totals.row()).number("len", piece.len()).number("summers", summers);
            self.run(call, [summers, 1], WORK_OF_A_VALUE * piece.len());
        }
    }
}
