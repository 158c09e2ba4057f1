//! An MLP up to its down projection, in both directions.

use tightfit_model::internal::{MlpInputs, MlpSpec};

use super::{Layer, TokenRows};
use crate::Destination::{Add, Set};
use crate::layout::{Kept, Work};
use crate::{Error, Ops};

impl<'a, D: Ops> Layer<'a, D> {
    /// Runs a slice through the MLP up to its down projection, whose input it leaves in `activated`.
    pub(super) fn activate(&mut self, mlp: &MlpSpec, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        self.keep(slice, Kept::MlpInput)?;
        self.normalize_stream(self.spec.feed_forward_norms.before, &work)?;
        match mlp.inputs {
            MlpInputs::Plain(up) => self.linear(slice, up, work.normed, Set(work.up))?, // [slice, intermediate]
            MlpInputs::Gated { gate, up } => {
                self.linear(slice, gate, work.normed, Set(work.gate))?;
                self.linear(slice, up, work.normed, Set(work.up))?;
            }
            MlpInputs::Fused(projection) => {
                let fused = work.fused.with_width(2 * mlp.width);
                self.linear(slice, projection, work.normed, Set(fused))?;
                self.split(fused, [work.gate, work.up]);
            }
        }
        self.keep(slice, Kept::Gate)?;
        self.keep(slice, Kept::Up)?;
        self.apply_function(mlp, &work);
        Ok(())
    }

    /// Computes `activated` from `up` and any `gate`.
    pub(super) fn apply_function(&mut self, mlp: &MlpSpec, work: &Work<D::Buffer>) {
        self.device.activation(mlp.activation, mlp.is_gated().then_some(work.gate), work.up, work.activated);
    }

    /// Goes back from `d_activated` to `d_normed`.
    pub(super) fn activate_backward(&mut self, mlp: &MlpSpec, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        // From here on, `gate` and `up` hold their gradients.
        self.device.activation_backward(mlp.activation, mlp.is_gated().then_some(work.gate), work.up, work.d_activated);
        match mlp.inputs {
            MlpInputs::Plain(up) => self.linear_backward(slice, up, work.normed, work.up, Some(Set(work.d_normed))),
            MlpInputs::Gated { gate, up } => {
                self.linear_backward(slice, up, work.normed, work.up, Some(Set(work.d_normed)))?;
                self.linear_backward(slice, gate, work.normed, work.gate, Some(Add(work.d_normed)))
            }
            MlpInputs::Fused(projection) => {
                let d_fused = work.fused.with_width(2 * mlp.width);
                self.join([work.gate, work.up], d_fused);
                self.linear_backward(slice, projection, work.normed, d_fused, Some(Set(work.d_normed)))
            }
        }
    }
}
