//! A layer's backward pass, which takes the steps of the forward pass in reverse.
//!
//! Before each step it brings back the matrices that the forward pass had there: from the tape or, in a layer that has
//! none, by running forward again from the layer's input.

use tightfit_model::internal::{ExpertsSpec, FeedForward, Mixer, MlpSpec, NormSpec};

use super::{Layer, TokenRows};
use crate::Destination::Set;
use crate::layout::{Kept, Work};
use crate::{Error, Ops, Outputs, View};

impl<'a, D: Ops> Layer<'a, D> {
    /// Adds to the gradients of what is trained in the layer. If `needs_input_gradient`, it also turns the residual
    /// stream's gradient from that of the layer's output into that of its input.
    pub(crate) fn backward(&mut self, needs_input_gradient: bool) -> Result<(), Error> {
        let capacity = &self.memory.capacity;

        self.bring_back_mixing()?;
        match &self.spec.feed_forward {
            FeedForward::Dense(mlp) => self.back_to_mixing_through_mlp(mlp)?,
            FeedForward::Experts(experts) => self.back_to_mixing_through_experts(experts)?,
        }
        self.mixing_backward()?;
        for slice in self.all_tokens.slices(capacity) {
            self.bring_back_projections(&slice)?;
            self.projections_backward(&slice, needs_input_gradient)?;
        }
        Ok(())
    }

    fn back_to_mixing_through_mlp(&mut self, mlp: &MlpSpec) -> Result<(), Error> {
        self.fetch_own_input()?;
        for slice in self.output_tokens.slices(&self.memory.capacity) {
            self.bring_back_feed_forward(mlp, &slice)?;
            self.finish_slice_backward(&slice)?;
            self.feed_forward_backward(mlp, &slice)?;
            self.output_projection_backward(&slice)?;
        }
        self.leave_own_input_gradient()
    }

    /// The experts need all tokens at once, so the output projection has turns of its own before and after them.
    fn back_to_mixing_through_experts(&mut self, experts: &ExpertsSpec) -> Result<(), Error> {
        let tokens = self.output_tokens;
        if self.has_tape() {
            self.restore(&tokens, &[Kept::MlpInput])?;
        } else {
            for slice in tokens.slices(&self.memory.capacity) {
                self.add_attended(&slice)?;
            }
        }
        self.experts_backward(experts)?;
        for slice in tokens.slices(&self.memory.capacity) {
            let input = self.gate_result(&slice.work)?;
            if !self.has_tape() {
                self.linear_save(&slice, self.spec.mixer.output(), input)?;
            }
            self.output_projection_backward(&slice)?;
        }
        Ok(())
    }

    /// Brings back all that the mixing had, with its result and any gate.
    fn bring_back_mixing(&mut self) -> Result<(), Error> {
        let tokens = self.all_tokens;
        if !self.has_tape() {
            self.restore_input(&tokens)?;
            return self.mix();
        }
        let outputs = self.output_tokens;
        self.restore(&tokens, &[Kept::Qkv])?;
        self.restore(&outputs, &[Kept::Attended, Kept::OutputGate])?;
        match &self.spec.mixer {
            Mixer::Attention(_) | Mixer::ShortConvolution(_) => {}
            Mixer::DeltaNet(mixer) => self.compute_features(mixer)?,
        }
        Ok(())
    }

    /// Brings back all that a slice had from the mixer's result on. The residual stream is then the MLP's input.
    fn bring_back_feed_forward(&mut self, mlp: &MlpSpec, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        let norms = self.spec.feed_forward_norms;
        if self.has_tape() {
            self.restore(slice, &[Kept::AttentionOutput, Kept::MlpInput, Kept::Gate, Kept::Up, Kept::MlpOutput])?;
            self.gate_result(&work)?;
            self.apply_function(mlp, &work);
            return self.normalize_stream(norms.before, &work);
        }
        self.add_attended(slice)?;
        self.activate(mlp, slice)?;
        // The last product is needed only by a norm after it.
        if norms.after.is_none() {
            return self.linear_save(slice, mlp.down, work.activated);
        }
        self.linear(slice, mlp.down, work.activated, Set(work.mlp_output))?; // [slice, hidden]
        self.keep(slice, Kept::MlpOutput)
    }

    fn feed_forward_backward(&mut self, mlp: &MlpSpec, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        let norms = self.spec.feed_forward_norms;
        let d_output = self.output_gradient(&work, norms.after, work.mlp_output)?; // [slice, hidden]
        self.linear_backward(slice, mlp.down, work.activated, d_output, Some(Set(work.d_activated)))?;
        self.activate_backward(mlp, slice)?;
        self.add_to_stream_gradient(norms.before, &work)
    }

    /// Replaces a slice of `attended`, and of any gate, with its gradient.
    fn output_projection_backward(&mut self, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        let gate = self.spec.mixer.output_gate();
        let input = if gate.is_some() { work.gated_result } else { work.attended };
        let d_output = self.output_gradient(&work, self.spec.mixer_norms.after, work.attention_output)?;
        self.linear_backward(slice, self.spec.mixer.output(), input, d_output, Some(Set(work.d_attended)))?;
        match gate.map(|gate| (gate.function, gate.norm)) {
            None => self.device.copy(work.d_attended, work.attended), // [slice, queries]
            Some((function, None)) => {
                self.device.activation_backward(function, Some(work.output_gate), work.attended, work.d_attended);
            }
            Some((function, Some(norm))) => {
                self.device.activation_backward(function, Some(work.output_gate), work.normed_result, work.d_attended);
                self.device.norm_backward(&norm, work.attended, work.normed_result)?;
                self.device.copy(work.normed_result, work.attended);
            }
        }
        Ok(())
    }

    /// Replaces `qkv` with its gradient, from the gradient in `attended`.
    fn mixing_backward(&mut self) -> Result<(), Error> {
        let work = self.all_tokens.work;
        if self.outputs == Outputs::Targets {
            for matrix in
                [work.d_stream, work.attended, work.output_gate].into_iter().filter(|matrix| matrix.columns > 0)
            {
                self.device.scatter_rows(&self.batch.targets, matrix);
            }
        }
        match &self.spec.mixer {
            Mixer::Attention(attention) => self.attend_backward(attention)?,
            Mixer::ShortConvolution(mixer) => self.convolve_backward(mixer)?,
            Mixer::DeltaNet(mixer) => self.delta_rule_backward(mixer)?,
        }
        Ok(())
    }

    /// Brings back all that a slice had before the mixing. The residual stream is then the layer's input.
    fn bring_back_projections(&mut self, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        self.restore_input(slice)?;
        self.normalize_stream(self.spec.mixer_norms.before, &work)?;
        if self.has_tape() {
            return self.restore(slice, &[Kept::RawQueries, Kept::RawKeys, Kept::RawValues]);
        }
        // What a batch's only slice had is still there from bringing back the mixing.
        if work.stream.rows == self.batch.tokens() {
            return Ok(());
        }
        match &self.spec.mixer {
            Mixer::Attention(attention) => self.project_qkv_again(attention, slice),
            Mixer::ShortConvolution(mixer) => self.project_factors(mixer, slice),
            Mixer::DeltaNet(mixer) => self.project_for_delta_rule_again(mixer, slice),
        }
    }

    /// Goes back from the gradients in a slice of `qkv` and of any gate, through the projections and their norm.
    fn projections_backward(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        needs_input_gradient: bool,
    ) -> Result<(), Error> {
        let norm = self.spec.mixer_norms.before;
        // The lowest trained layer skips the products that lead only to frozen weights.
        let is_needed = needs_input_gradient || norm.is_some_and(|norm| self.is_trained(&norm));
        let d_normed = is_needed.then_some(slice.work.d_normed);
        match &self.spec.mixer {
            Mixer::Attention(attention) => self.project_qkv_backward(attention, slice, d_normed)?,
            Mixer::ShortConvolution(mixer) => self.project_for_convolution_backward(mixer, slice, d_normed)?,
            Mixer::DeltaNet(mixer) => self.project_for_delta_rule_backward(mixer, slice, d_normed)?,
        }
        if is_needed { self.add_to_stream_gradient(norm, &slice.work) } else { Ok(()) }
    }

    /// Takes the gradient in `d_normed` back through any `norm` on a part's input, and adds it to the residual stream's.
    fn add_to_stream_gradient(&mut self, norm: Option<NormSpec>, work: &Work<D::Buffer>) -> Result<(), Error> {
        if let Some(norm) = norm {
            self.device.norm_backward(&norm, work.stream, work.d_normed)?; // [slice, hidden]
        }
        self.device.add(work.d_normed, work.d_stream);
        Ok(())
    }

    /// The `[slice, hidden]` gradient of a projection that adds to the residual stream. It is the stream's own,
    /// unless a `norm` or a factor stands between the two.
    fn output_gradient(
        &mut self,
        work: &Work<D::Buffer>,
        norm: Option<NormSpec>,
        before_norm: View<D::Buffer>,
    ) -> Result<View<D::Buffer>, Error> {
        let is_scaled = self.spec.residual_scale != 1.0;
        if norm.is_none() && !is_scaled {
            return Ok(work.d_stream);
        }
        self.device.copy(work.d_stream, work.d_normed);
        if is_scaled {
            self.device.scale(self.spec.residual_scale, work.d_normed);
        }
        if let Some(norm) = norm {
            self.device.norm_backward(&norm, before_norm, work.d_normed)?;
        }
        Ok(work.d_normed)
    }

    fn is_trained(&self, norm: &NormSpec) -> bool {
        norm.weight.into_iter().chain(norm.bias).any(|slot| self.device.is_trained(slot))
    }
}
