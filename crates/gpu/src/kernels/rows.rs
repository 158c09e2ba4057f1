//! Kernels that treat each row in its own way, for experts and for the adapters of tables.

use std::ops::Range;

use super::{EACH_VALUE, REDUCE, WORK_OF_A_VALUE, row_pieces};
use crate::context::{Call, Gpu, Kernel, Matrix};

/// The list has pairs of a row of `out` and the row of `source` that goes there.
static ROUTE: Kernel = Kernel::new(
    "route rows",
    &[
        EACH_VALUE,
        "fn apply(pair: u32, column: u32) {
            let at = out_at(list(2u * pair), column);
            var value = source[source_at(list(2u * pair + 1u), column)];
            if ADDS {
                value = out[at] + value * args.scale;
            }
            out[at] = value;
        }",
    ],
);

/// The list has the bits of each row's factor.
static SCALE_ROWS: Kernel = Kernel::new(
    "scale rows",
    &[EACH_VALUE, "fn apply(row: u32, column: u32) { values[values_at(row, column)] *= bitcast<f32>(list(row)); }"],
);

static SCALE_BY: Kernel = Kernel::new(
    "scale by a weight",
    &[EACH_VALUE, "fn apply(row: u32, column: u32) { values[values_at(row, column)] *= factor[factor_at(0u, 0u)]; }"],
);

static ROW_DOTS: Kernel = Kernel::new(
    "dot products of rows",
    &[
        REDUCE,
        "@compute @workgroup_size(THREADS)
        fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
            var sum = 0.0;
            for (var column = thread; column < args.columns; column += THREADS) {
                sum = fma(left[left_at(place.x, column)], right[right_at(place.x, column)], sum);
            }
            sum = sum_of_all(thread, sum);
            if thread == 0u {
                out[out_at(place.x, 0u)] = sum;
            }
        }",
    ],
);

impl Gpu {
    /// Like [`copy_rows`](Self::copy_rows), all at once, for pairs that each have another row of `out`. A pair that names a row
    /// outside either matrix is left out.
    pub(crate) fn route_rows(
        &mut self,
        pairs: impl Iterator<Item = (usize, usize)> + Clone,
        source: Matrix,
        out: Matrix,
        scale: Option<f32>,
    ) {
        let place_in = |rows: &Range<usize>, row: usize| rows.contains(&row).then(|| (row - rows.start) as u32);
        for to in row_pieces(&[out]) {
            for from in row_pieces(&[source]) {
                let inside = pairs.clone().filter_map(|pair| Some([place_in(&to, pair.0)?, place_in(&from, pair.1)?]));
                let words: Vec<u32> = inside.flatten().collect();
                let count = words.len() / 2;
                let call = Call::new(&ROUTE)
                    .constant("ADDS", scale.is_some())
                    .matrix("source", source.slice_rows(from))
                    .matrix("out", out.slice_rows(to.clone()))
                    .number("scale", scale.unwrap_or(1.0));
                self.run_on_each(call.list(words), count, out.columns);
            }
        }
    }

    /// Adds `scale` times each row of `source` to the row of `out` at its index, in order. `first` is the index of the first row of
    /// `out`, and a row whose index lies outside is left out.
    pub(crate) fn add_to_rows(&mut self, indices: &[u32], scale: f32, source: Matrix, (first, out): (usize, Matrix)) {
        for rows in row_pieces(&[out]) {
            let own = first + rows.start..first + rows.end;
            let pairs = indices.iter().map(|&index| index as usize).zip(0..).filter(|(index, _)| own.contains(index));
            self.copy_rows(
                pairs.map(|(index, row)| (index - own.start, row)),
                source,
                out.slice_rows(rows),
                Some(scale),
            );
        }
    }

    pub(crate) fn scale_rows(&mut self, factors: &[f32], values: Matrix) {
        self.for_each_value([("values", values)], |rows| {
            Call::new(&SCALE_ROWS).list(factors[rows].iter().map(|factor| factor.to_bits()))
        });
    }

    /// Multiplies each of `values` by the one value of `factor`.
    pub(crate) fn scale_by(&mut self, factor: Matrix, values: Matrix) {
        self.for_each_value([("values", values)], |_| Call::new(&SCALE_BY).matrix("factor", factor));
    }

    /// Writes the dot product of each row of `left` with that of `right` to `out`, which is one column.
    pub(crate) fn row_dots(&mut self, left: Matrix, right: Matrix, out: Matrix) {
        for rows in row_pieces(&[left, right]) {
            let mut call = Call::new(&ROW_DOTS).number("columns", left.columns);
            for (name, matrix) in [("left", left), ("right", right), ("out", out)] {
                call = call.matrix(name, matrix.slice_rows(rows.clone()));
            }
            self.run(call, [rows.len(), 1], WORK_OF_A_VALUE * rows.len() * left.columns);
        }
    }
}
