//! Norms, rotary positions and the MLP's function.

use tightfit_model::internal::{Activation, NormKind, NormSpec};

use super::{CURVES, EACH_VALUE, FUNCTION, REDUCE, WORK_OF_A_VALUE, function_number, row_pieces};
use crate::context::{Call, Gpu, Kernel, Matrix};

static NORM: Kernel = Kernel::new("norm", &[REDUCE, include_str!("../wgsl/norm.wgsl")]);

static ACTIVATION: Kernel =
    Kernel::new("activation", &[EACH_VALUE, CURVES, FUNCTION, include_str!("../wgsl/activation.wgsl")]);

/// A thread turns one pair, whose values are half of a head's turned part apart. The list has each row's position.
static ROPE: Kernel = Kernel::new(
    "rotary positions",
    &[
        EACH_VALUE,
        "fn apply(row: u32, index: u32) {
            let pair = index % args.pairs;
            let cosine = table[table_at(list(row), pair)];
            let sine = table[table_at(list(row), args.pairs + pair)] * args.direction;
            let at = heads_at(row, index / args.pairs * args.head_size + pair);
            let first = heads[at];
            let second = heads[at + args.pairs];
            heads[at] = first * cosine - second * sine;
            heads[at + args.pairs] = second * cosine + first * sine;
        }",
    ],
);

/// A norm with its tensors, each of which is one row.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub spec: &'a NormSpec,
    pub weight: Option<Matrix>,
    pub bias: Option<Matrix>,
}

impl Gpu {
    pub(crate) fn norm(&mut self, norm: Norm<'_>, x: Matrix, out: Matrix) {
        self.run_norm(norm, x, out, false);
    }

    /// Turns `gradient` into that of `x`, and leaves in `x` each vector's share of the weight's gradient.
    pub(crate) fn norm_backward(&mut self, norm: Norm<'_>, x: Matrix, gradient: Matrix) {
        self.run_norm(Norm { bias: None, ..norm }, x, gradient, true);
    }

    fn run_norm(&mut self, Norm { spec, weight, bias }: Norm<'_>, x: Matrix, out: Matrix, is_backward: bool) {
        for rows in row_pieces(&[x, out]) {
            let call = Call::new(&NORM)
                .constant("IS_BACKWARD", is_backward)
                .constant("CENTRES", spec.kind == NormKind::Layer)
                .constant("HAS_GAINS", weight.is_some())
                .constant("HAS_BIAS", bias.is_some())
                .matrix("x", x.slice_rows(rows.clone()))
                .matrix("out", out.slice_rows(rows.clone()))
                .matrix("gains", weight.unwrap_or(self.no_matrix()))
                .matrix("bias", bias.unwrap_or(self.no_matrix()))
                .number("width", spec.width)
                .number("epsilon", spec.epsilon)
                .number("added_to_gains", if spec.kind == NormKind::RmsPlusOne { 1.0 } else { 0.0 });
            self.run(call, [rows.len(), x.columns / spec.width], WORK_OF_A_VALUE * rows.len() * x.columns);
        }
    }

    /// Turns each head by its token's position or, with a `direction` of -1, back.
    pub(crate) fn rope(&mut self, table: Matrix, positions: &[u32], head_size: usize, heads: Matrix, direction: f32) {
        for rows in row_pieces(&[heads]) {
            let call = Call::new(&ROPE)
                .matrix("table", table)
                .matrix("heads", heads.slice_rows(rows.clone()))
                .number("pairs", table.columns / 2)
                .number("head_size", head_size)
                .number("direction", direction)
                .list(positions[rows.clone()].iter().copied());
            self.run_on_each(call, rows.len(), heads.columns / head_size * table.columns / 2);
        }
    }

    /// Writes `function(gate) · up` to `out`, or `function(up)`. In the backward pass, `out` holds its gradient, and the
    /// other two are replaced with theirs.
    pub(crate) fn activate(
        &mut self,
        function: Activation,
        gate: Option<Matrix>,
        up: Matrix,
        out: Matrix,
        is_backward: bool,
    ) {
        let no_gate = self.spare.matrix(up.rows, 0);
        self.for_each_value([("out", out), ("up", up), ("gate", gate.unwrap_or(no_gate))], |_| {
            let call = Call::new(&ACTIVATION).constant("FUNCTION", function_number(function));
            call.constant("IS_GATED", gate.is_some()).constant("IS_BACKWARD", is_backward)
        });
    }
}
