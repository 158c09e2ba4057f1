//! The kernels, as methods of [`Gpu`]. Each cuts its work into calls that fit any adapter. The longer shaders are in
//! `wgsl/`.

mod adam;
mod adapters;
mod attention;
mod head;
mod layers;
mod moves;
mod product;
mod recurrent;
mod rows;

use std::ops::Range;

use tightfit_model::internal::Activation;
pub(crate) use tightfit_transformer::internal::pieces;

pub(crate) use adam::AdamPart;
pub(crate) use adapters::{Dropping, Rescaling};
pub(crate) use attention::AttentionMatrices;
pub(crate) use head::TOTALS;
pub(crate) use layers::Norm;
pub use product::Tile;
pub(crate) use product::{Arithmetic, Direction, Operand, Product};
pub(crate) use recurrent::{ConvolutionMatrices, RuleMatrices};

use crate::context::{Call, Gpu, MOST_LISTED, Matrix};

pub(crate) const EACH_VALUE: &str = include_str!("../wgsl/each_value.wgsl");
pub(crate) const BITS: &str = include_str!("../wgsl/bits.wgsl");
pub(crate) const PACKED: &str = concat!(include_str!("../wgsl/gguf.wgsl"), include_str!("../wgsl/packed.wgsl"));
const BLOCKS: &str = include_str!("../wgsl/blocks.wgsl");
const CURVES: &str = include_str!("../wgsl/curves.wgsl");
const FUNCTION: &str = include_str!("../wgsl/function.wgsl");
const REDUCE: &str = include_str!("../wgsl/reduce.wgsl");

/// The most values of a matrix in one call. They fit any binding, and the workgroups of one axis.
pub(crate) const MOST_VALUES: usize = 1 << 23;
/// The most rows in one call, each of which may have two words in its list.
const MOST_ROWS: usize = MOST_LISTED / 2;
/// A product does about this many operations in the time that a value takes to come from memory.
pub(crate) const WORK_OF_A_VALUE: usize = 100;

/// The number that `function.wgsl` has for a function.
fn function_number(function: Activation) -> u32 {
    match function {
        Activation::Identity => 0,
        Activation::Sigmoid => 1,
        Activation::Silu => 2,
        Activation::Gelu => 3,
        other => unimplemented!("the GPU has no kernel for {other:?}"),
    }
}

/// The rows of the first of some matrices, in pieces that one call can take of them all.
fn row_pieces(matrices: &[Matrix]) -> impl Iterator<Item = Range<usize>> + use<> {
    let widest = matrices.iter().map(|matrix| matrix.stride).max().unwrap_or(0);
    let rows = if matrices[0].is_empty() { 0 } else { matrices[0].rows };
    pieces(rows, (MOST_VALUES / widest.max(1)).min(MOST_ROWS))
}

impl Gpu {
    /// Runs a kernel that includes `each_value.wgsl`, on up to [`MOST_VALUES`] places.
    pub(crate) fn run_on_each(&mut self, call: Call, rows: usize, columns: usize) {
        let call = call.number("rows", rows).number("columns", columns);
        self.run(call, [(rows * columns).div_ceil(256), 1], WORK_OF_A_VALUE * rows * columns);
    }

    /// Runs such a kernel on each value of the first of `matrices`, which all have as many rows. `call` gives its other
    /// inputs for a piece of those.
    fn for_each_value<const N: usize>(
        &mut self,
        matrices: [(&'static str, Matrix); N],
        call: impl Fn(Range<usize>) -> Call,
    ) {
        let (_, first) = matrices[0];
        for rows in row_pieces(&matrices.map(|(_, matrix)| matrix)) {
            let mut call = call(rows.clone());
            for (name, matrix) in matrices {
                call = call.matrix(name, matrix.slice_rows(rows.clone()));
            }
            self.run_on_each(call, rows.len(), first.columns);
        }
    }

    /// What stands in for an operand that a kernel does without.
    fn no_matrix(&self) -> Matrix {
        self.spare.matrix(0, 0)
    }
}
