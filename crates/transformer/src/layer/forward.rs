//! A layer's forward pass.

use tightfit_model::internal::{FeedForward, LinearSpec, Mixer, NormSpec, Projection};
use tightfit_quant_core::Error as TensorError;

use super::{Layer, TokenRows};
use crate::Destination::{Add, Set};
use crate::error::check_at_most;
use crate::layout::{Kept, Work};
use crate::{Error, Ops, Outputs, View};

impl<'a, D: Ops> Layer<'a, D> {
    /// Adds the outputs of the mixer and of the feed-forward part to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn forward(&mut self) -> Result<(), Error> {
        self.mixer()?;
        self.feed_forward()
    }

    /// Adds the mixer's output to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn mixer(&mut self) -> Result<(), Error> {
        self.mix()?;
        for slice in self.output_tokens.slices(&self.memory.capacity) {
            self.add_attended(&slice)?;
        }
        Ok(())
    }

    /// Adds the feed-forward part's output to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn feed_forward(&mut self) -> Result<(), Error> {
        let mlp = match &self.spec.feed_forward {
            FeedForward::Dense(mlp) => mlp,
            FeedForward::Experts(experts) => return self.add_experts(experts),
        };
        self.fetch_own_input()?;
        for slice in self.output_tokens.slices(&self.memory.capacity) {
            self.activate(mlp, &slice)?;
            let norm = self.spec.feed_forward_norms.after;
            self.add_to_stream(&slice, mlp.down, slice.work.activated, norm, Kept::MlpOutput)?;
            self.finish_slice(&slice)?;
        }
        Ok(())
    }

    /// Runs the part of the layer that `projection` is in, up to that projection, and returns its `[tokens, inputs]`
    /// input.
    ///
    /// # Errors
    /// If a weight is not loaded, the batch is longer than one slice, or the layer has experts.
    pub fn input_of(&mut self, projection: Projection) -> Result<View<D::Buffer>, Error> {
        check_at_most("the batch's length", self.batch.tokens(), self.memory.capacity.slice)?;
        let FeedForward::Dense(mlp) = &self.spec.feed_forward else {
            return Err(TensorError::Unsupported { reason: "each expert has an input of its own" }.into());
        };
        let tokens = self.output_tokens;
        let work = tokens.work;
        let norms = match projection {
            Projection::Output => return self.mix().and_then(|()| self.gate_result(&work)),
            Projection::Down => return self.activate(mlp, &tokens).map(|()| work.activated),
            Projection::Gate | Projection::Up | Projection::GateAndUp => self.spec.feed_forward_norms,
            _ => self.spec.mixer_norms,
        };
        self.normalize_stream(norms.before, &work)?;
        Ok(work.normed)
    }

    /// Runs the mixer up to its result, which it leaves in `attended`, with any gate in `output_gate`.
    pub(super) fn mix(&mut self) -> Result<(), Error> {
        let tokens = self.all_tokens;
        let work = tokens.work;
        for slice in tokens.slices(&self.memory.capacity) {
            self.normalize_stream(self.spec.mixer_norms.before, &slice.work)?;
            match &self.spec.mixer {
                Mixer::Attention(attention) => self.project_qkv(attention, &slice)?,
                Mixer::ShortConvolution(mixer) => self.project_for_convolution(mixer, &slice)?,
                Mixer::DeltaNet(mixer) => self.project_for_delta_rule(mixer, &slice)?,
            }
        }
        match &self.spec.mixer {
            Mixer::Attention(attention) => self.attend(attention)?,
            Mixer::ShortConvolution(mixer) => self.convolve(mixer)?,
            Mixer::DeltaNet(mixer) => self.apply_delta_rule(mixer)?,
        }
        if self.outputs == Outputs::Targets {
            for matrix in [work.stream, work.attended, work.output_gate].into_iter().filter(|matrix| matrix.columns > 0)
            {
                self.device.gather_rows(&self.batch.targets, matrix);
            }
        }
        let outputs = self.output_tokens;
        self.keep(&outputs, Kept::Attended)?;
        self.keep(&outputs, Kept::OutputGate)
    }

    /// Takes a slice of `attended` through any norm and gate, and returns the input of the output projection.
    pub(super) fn gate_result(&mut self, work: &Work<D::Buffer>) -> Result<View<D::Buffer>, Error> {
        let Some(gate) = self.spec.mixer.output_gate() else { return Ok(work.attended) };
        let mut result = work.attended;
        if let Some(norm) = gate.norm {
            self.device.norm(&norm, work.attended, work.normed_result)?;
            result = work.normed_result;
        }
        self.device.activation(gate.function, Some(work.output_gate), result, work.gated_result);
        Ok(work.gated_result)
    }

    /// Adds the output projection of a slice of the mixer's result to the residual stream.
    pub(super) fn add_attended(&mut self, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let input = self.gate_result(&slice.work)?;
        self.add_to_stream(slice, self.spec.mixer.output(), input, self.spec.mixer_norms.after, Kept::AttentionOutput)
    }

    /// Adds a projection of `input` to the residual stream. If a `norm` stands between the two, the projection's result
    /// is the matrix `before_norm`.
    fn add_to_stream(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        projection: LinearSpec,
        input: View<D::Buffer>,
        norm: Option<NormSpec>,
        before_norm: Kept,
    ) -> Result<(), Error> {
        let work = slice.work;
        let is_scaled = self.spec.residual_scale != 1.0;
        match norm {
            None if !is_scaled => return self.linear(slice, projection, input, Add(work.stream)), // [slice, hidden]
            None => self.linear(slice, projection, input, Set(work.normed))?,
            Some(norm) => {
                let output = slice.matrix(before_norm);
                self.linear(slice, projection, input, Set(output))?; // [slice, hidden]
                self.keep(slice, before_norm)?;
                self.device.norm(&norm, output, work.normed)?;
            }
        }
        if is_scaled {
            self.device.scale(self.spec.residual_scale, work.normed);
        }
        self.device.add(work.normed, work.stream);
        Ok(())
    }
}
