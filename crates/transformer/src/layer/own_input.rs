//! What follows the MLP in Gemma 4, in both directions: the layer's own input, and a factor on its whole output.
//!
//! This part is small, so it has nothing on the tape and always runs forward again.

use tightfit_model::internal::LayerInputSpec;

use super::{Layer, TokenRows};
use crate::Destination::{Add, Set};
use crate::{Error, Ops, Outputs, Place, View};

impl<'a, D: Ops> Layer<'a, D> {
    /// Brings any own input of the tokens that go on from the stash.
    pub(super) fn fetch_own_input(&mut self) -> Result<(), Error> {
        let Some((input, place)) = self.own_input_and_place() else { return Ok(()) };
        self.device.unstash(place, input)?;
        if self.outputs == Outputs::Targets {
            self.device.gather_rows(&self.batch.targets, input);
        }
        Ok(())
    }

    /// Stashes the gradient that has replaced that input.
    pub(super) fn leave_own_input_gradient(&mut self) -> Result<(), Error> {
        let Some((gradient, place)) = self.own_input_and_place() else { return Ok(()) };
        if self.outputs == Outputs::Targets {
            self.device.scatter_rows(&self.batch.targets, gradient);
        }
        self.device.stash(gradient, place)
    }

    fn own_input_and_place(&self) -> Option<(View<D::Buffer>, Place)> {
        let tokens = &self.all_tokens;
        self.spec
            .input
            .map(|_| (tokens.work.own_input.input, self.memory.layout.own_input(self.index).at(tokens.position)))
    }

    /// Takes a slice of the residual stream from the MLP to the layer's end.
    pub(super) fn finish_slice(&mut self, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        if let Some(spec) = &self.spec.input {
            self.project_own_input(spec, slice, work.stream)?;
            self.device.norm(&spec.norm, work.own_input.output, work.normed)?;
            self.device.add(work.normed, work.stream);
        }
        self.spec.output_scale.map_or(Ok(()), |slot| self.device.scale_by(slot, work.stream))
    }

    /// Goes back from the layer's end to the MLP, whose matrices have been brought back.
    pub(super) fn finish_slice_backward(&mut self, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        let own = work.own_input;
        if let Some(slot) = self.spec.output_scale {
            self.device.scale_by(slot, work.d_stream)?;
        }
        let Some(spec) = &self.spec.input else { return Ok(()) };
        let mlp_norm = self.spec.feed_forward_norms.after.expect("such a layer has one");
        self.device.norm(&mlp_norm, work.mlp_output, own.stream)?;
        self.device.add(work.stream, own.stream);
        self.project_own_input(spec, slice, own.stream)?;

        self.device.copy(work.d_stream, work.d_normed);
        self.device.norm_backward(&spec.norm, own.output, work.d_normed)?;
        self.linear_backward(slice, spec.output, own.gated, work.d_normed, Some(Set(own.d_gated)))?;
        self.device.activation_backward(spec.activation, Some(own.gate), own.input, own.d_gated);
        self.linear_backward(slice, spec.gate, own.stream, own.gate, Some(Add(work.d_stream)))
    }

    /// Gates a slice of the input by the residual `stream`, and projects it up to its norm.
    fn project_own_input(
        &mut self,
        spec: &LayerInputSpec,
        slice: &TokenRows<'a, D::Buffer>,
        stream: View<D::Buffer>,
    ) -> Result<(), Error> {
        let own = slice.work.own_input;
        self.linear(slice, spec.gate, stream, Set(own.gate))?; // [slice, width]
        self.device.activation(spec.activation, Some(own.gate), own.input, own.gated);
        self.linear(slice, spec.output, own.gated, Set(own.output)) // [slice, hidden]
    }
}
