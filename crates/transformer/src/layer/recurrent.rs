//! The short convolution and Gated DeltaNet, with the projections before them, in both directions.

use tightfit_model::internal::{Activation, ConvolutionSpec, DeltaNetSpec, LinearSpec, ShortConvolutionSpec};

use super::{Layer, TokenRows, side_by_side};
use crate::Destination::{Add, Set};
use crate::layout::{Kept, Work};
use crate::{Convolution, DeltaRule, Error, Ops, View};

/// The output of a short convolution's input projection: the first factor, the gate and the second factor.
fn fused_inputs<B: Copy>(work: &Work<B>) -> View<B> {
    work.fused.with_width(3 * work.stream.columns)
}

/// The columns of `qkv` that Gated DeltaNet convolves, and the delta rule's controls.
fn inputs_and_controls<B: Copy>(work: &Work<B>) -> [View<B>; 2] {
    let channels = work.features.columns;
    [work.qkv.slice_columns(0..channels), work.qkv.slice_columns(channels..work.qkv.columns)]
}

/// The projections of Gated DeltaNet's input, each with the matrix that it gives.
fn delta_projections<B: Copy>(mixer: &DeltaNetSpec, work: &Work<B>) -> [(LinearSpec, View<B>); 4] {
    let [inputs, controls] = inputs_and_controls(work);
    let [strengths, decays] = side_by_side(controls);
    [(mixer.qkv, inputs), (mixer.gate, work.output_gate), (mixer.strength, strengths), (mixer.decay, decays)]
}

impl<'a, D: Ops> Layer<'a, D> {
    /// Computes a slice of a short convolution's input and of its gate, from `normed`.
    pub(super) fn project_for_convolution(
        &mut self,
        mixer: &ShortConvolutionSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let work = slice.work;
        self.project_factors(mixer, slice)?;
        let [_, gate, _] = side_by_side(fused_inputs(&work));
        self.device.copy(gate, work.output_gate);
        self.device.activation(Activation::Identity, Some(work.raw_queries), work.raw_keys, work.qkv);
        Ok(())
    }

    /// Computes the two matrices whose product is that input.
    pub(super) fn project_factors(
        &mut self,
        mixer: &ShortConvolutionSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let work = slice.work;
        self.linear(slice, mixer.input, work.normed, Set(fused_inputs(&work)))?;
        let [first, _, second] = side_by_side(fused_inputs(&work));
        self.device.copy(first, work.raw_queries);
        self.device.copy(second, work.raw_keys);
        self.keep(slice, Kept::RawQueries)?;
        self.keep(slice, Kept::RawKeys)
    }

    pub(super) fn project_for_convolution_backward(
        &mut self,
        mixer: &ShortConvolutionSpec,
        slice: &TokenRows<'a, D::Buffer>,
        d_normed: Option<View<D::Buffer>>,
    ) -> Result<(), Error> {
        let work = slice.work;
        self.device.activation_backward(Activation::Identity, Some(work.raw_queries), work.raw_keys, work.qkv);
        self.join([work.raw_queries, work.output_gate, work.raw_keys], fused_inputs(&work));
        self.linear_backward(slice, mixer.input, work.normed, fused_inputs(&work), d_normed.map(Set))
    }

    /// Writes the convolution of `qkv` to `attended`.
    pub(super) fn convolve(&mut self, mixer: &ShortConvolutionSpec) -> Result<(), Error> {
        let tokens = self.all_tokens;
        self.keep(&tokens, Kept::Qkv)?;
        self.device.convolve(self.convolution(&mixer.convolution), tokens.work.qkv, tokens.work.attended)
    }

    pub(super) fn convolve_backward(&mut self, mixer: &ShortConvolutionSpec) -> Result<(), Error> {
        let work = self.all_tokens.work;
        self.device.convolve_backward(self.convolution(&mixer.convolution), work.qkv, work.attended)
    }

    /// Computes a slice of Gated DeltaNet's `qkv` and of its gate, from `normed`.
    pub(super) fn project_for_delta_rule(
        &mut self,
        mixer: &DeltaNetSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        for (projection, output) in delta_projections(mixer, &slice.work) {
            self.linear(slice, projection, slice.work.normed, Set(output))?;
        }
        Ok(())
    }

    /// Computes only what the backward pass needs of those projections.
    pub(super) fn project_for_delta_rule_again(
        &mut self,
        mixer: &DeltaNetSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        for (projection, _) in delta_projections(mixer, &slice.work) {
            self.linear_save(slice, projection, slice.work.normed)?;
        }
        Ok(())
    }

    pub(super) fn project_for_delta_rule_backward(
        &mut self,
        mixer: &DeltaNetSpec,
        slice: &TokenRows<'a, D::Buffer>,
        d_normed: Option<View<D::Buffer>>,
    ) -> Result<(), Error> {
        let mut d_input = d_normed.map(Set);
        for (projection, d_output) in delta_projections(mixer, &slice.work) {
            self.linear_backward(slice, projection, slice.work.normed, d_output, d_input)?;
            d_input = d_normed.map(Add);
        }
        Ok(())
    }

    /// Convolves `qkv`, and writes the delta rule's result to `attended`.
    pub(super) fn apply_delta_rule(&mut self, mixer: &DeltaNetSpec) -> Result<(), Error> {
        let tokens = self.all_tokens;
        self.keep(&tokens, Kept::Qkv)?;
        self.compute_features(mixer)?;
        self.device.delta_rule(self.delta_rule(mixer), tokens.work.attended)
    }

    pub(super) fn compute_features(&mut self, mixer: &DeltaNetSpec) -> Result<(), Error> {
        let work = self.all_tokens.work;
        let [inputs, _] = inputs_and_controls(&work);
        self.device.convolve(self.convolution(&mixer.convolution), inputs, work.features)
    }

    pub(super) fn delta_rule_backward(&mut self, mixer: &DeltaNetSpec) -> Result<(), Error> {
        let work = self.all_tokens.work;
        let [inputs, _] = inputs_and_controls(&work);
        self.device.delta_rule_backward(self.delta_rule(mixer), work.attended)?;
        self.device.convolve_backward(self.convolution(&mixer.convolution), inputs, work.features)
    }

    fn convolution<'s>(&self, spec: &'s ConvolutionSpec) -> Convolution<'s, D::Buffer>
    where
        'a: 's,
    {
        Convolution { spec, rows: &self.batch.rows, states: self.cache.convolution }
    }

    fn delta_rule<'s>(&self, mixer: &'s DeltaNetSpec) -> DeltaRule<'s, D::Buffer>
    where
        'a: 's,
    {
        let work = self.all_tokens.work;
        let [_, controls] = inputs_and_controls(&work);
        let (features, room) = (work.features, work.rule_room);
        DeltaRule { spec: &mixer.rule, rows: &self.batch.rows, features, controls, room, states: self.cache.rule }
    }
}
