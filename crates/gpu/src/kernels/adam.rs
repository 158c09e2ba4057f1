//! AdamW's step.

use tightfit_optim4bit::Precision;
use tightfit_optim4bit::internal::{SPAN, StepConstants};
use tightfit_quant_core::{Code, Scheme};

use super::{BITS, WORK_OF_A_VALUE, pieces};
use crate::context::{Call, Gpu, Kernel, Region};

static ADAM: Kernel =
    Kernel::new("AdamW", &[BITS, include_str!("../wgsl/moments.wgsl"), include_str!("../wgsl/adam.wgsl")]);

/// The values that a workgroup updates, which share their moments' scales.
const BLOCK: usize = 128;
/// The values in one call. They are whole spans.
const MOST_VALUES: usize = 1 << 22;

/// Some whole spans of a trained tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AdamPart {
    pub values: Region,
    pub is_bf16: bool,
    /// It has an f32 for each value.
    pub gradient: Region,
    pub moments: Region,
    /// The number of the tensor's values before it.
    pub first_position: usize,
}

impl Gpu {
    /// Updates a part whose moments have the formats that `precision` gives every tensor.
    pub(crate) fn adam(&mut self, part: AdamPart, precision: Precision, step: &StepConstants) {
        let moment_bytes = |len| precision.footprint(len).expect("the moments were allocated with it");
        let value_bytes = if part.is_bf16 { 2 } else { 4 };
        let [format, _] = precision.formats(SPAN);
        let [rounding_low, rounding_high] = step.weight_rounding_keys;
        for piece in pieces(part.gradient.row().columns, MOST_VALUES) {
            let call = Call::new(&ADAM)
                .constant("MOMENT_BITS", format.bits())
                .constant("IS_BF16", part.is_bf16)
                .words("values", part.values.slice(value_bytes * piece.start..value_bytes * piece.end))
                .matrix("gradient", part.gradient.row().slice_columns(piece.clone()))
                .words("moments", part.moments.slice(moment_bytes(piece.start)..moment_bytes(piece.end)))
                .number("len", piece.len())
                .number("first_position", part.first_position + piece.start)
                .number("gradient_scale", step.gradient_scale)
                .number("decay_factor", step.decay_factor)
                .number("one_minus_beta1", step.one_minus_beta1)
                .number("beta2", step.beta2)
                .number("one_minus_beta2", step.one_minus_beta2)
                .number("root_correction", step.root_correction)
                .number("epsilon", step.epsilon)
                .number("step_size", step.step_size)
                .number("first_dither", step.first_dither)
                .number("second_dither", step.second_dither)
                .number("rounding_low", rounding_low)
                .number("rounding_high", rounding_high)
                .list(Scheme::new(Code::Nf4).levels().map(f32::to_bits));
            self.run(call, [piece.len().div_ceil(BLOCK), 1], 8 * WORK_OF_A_VALUE * piece.len());
        }
    }
}
