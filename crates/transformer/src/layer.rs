//! One decoder layer, forward and backward.

use tightfit_lora::Adapter;
use tightfit_model::Projection::{self, Down, Gate, Key, Query, Up, Value};
use tightfit_model::{Architecture, Layer, LayerSlot, Slot, Tensor};
use tightfit_quant_core::Output::{self, Add, Set};
use tightfit_quant_core::ndarray::ArrayRef2;

use crate::buffers::{Buffer, Tape, Work};
use crate::ops::Cpu;
use crate::ops::attention::{Attention, Backward};
use crate::ops::elementwise::{copy, swiglu, swiglu_backward};
use crate::ops::linear::{Linear, add_row_sum, add_weight_gradient};
use crate::ops::norm::Norm;
use crate::{Batch, Error, Gradients};

/// A layer's parameters, for one batch.
pub(crate) struct LayerPass<'a> {
    pub architecture: &'a Architecture,
    pub index: usize,
    pub weights: &'a Layer<Tensor>,
    pub adapters: &'a Layer<Adapter>,
    pub batch: &'a Batch,
}

pub(crate) fn norm<'a>(architecture: &Architecture, slot: Slot, weight: Option<&'a Tensor>) -> Result<Norm<'a>, Error> {
    let weight = weight.and_then(Tensor::floats).filter(|weight| weight.len() == architecture.dimensions().hidden);
    Ok(Norm {
        weight: weight.ok_or(Error::Missing { what: "norm weight", slot })?,
        epsilon: architecture.norm_epsilon(),
    })
}

impl LayerPass<'_> {
    /// Adds the layer's output to `work.stream`.
    pub fn forward(
        &self,
        tape: &mut Tape<Buffer<'_>>,
        work: &mut Work<Buffer<'_>>,
        cpu: &mut Cpu<'_>,
    ) -> Result<(), Error> {
        self.forward_half(Projection::Output, tape, work, cpu)?;
        self.forward_half(Down, tape, work, cpu)
    }

    /// Fills the tape again from the layer's input in `work.stream`. The layer's last product is not needed.
    pub fn recompute(
        &self,
        tape: &mut Tape<Buffer<'_>>,
        work: &mut Work<Buffer<'_>>,
        cpu: &mut Cpu<'_>,
    ) -> Result<(), Error> {
        self.forward_half(Projection::Output, tape, work, cpu)?;
        self.forward_to(Down, tape, work, cpu)?;
        self.linear(Down, &mut tape.adapters)?.save(&work.activated, cpu.scratch)
    }

    /// Adds the output of the half of the layer that `projection` is in, attention or the MLP, to `work.stream`.
    pub fn forward_half(
        &self,
        projection: Projection,
        tape: &mut Tape<Buffer<'_>>,
        work: &mut Work<Buffer<'_>>,
        cpu: &mut Cpu<'_>,
    ) -> Result<(), Error> {
        let last = if projection.is_in_mlp() { Down } else { Projection::Output };
        self.forward_to(last, tape, work, cpu)?;
        let input = if last == Down { &work.activated } else { &tape.attended };
        self.linear(last, &mut tape.adapters)?.forward(input, Add(work.stream.view_mut()), cpu.scratch)
    }

    /// Runs from the start of the half that `projection` is in, until its input is ready.
    pub fn forward_to(
        &self,
        projection: Projection,
        tape: &mut Tape<Buffer<'_>>,
        work: &mut Work<Buffer<'_>>,
        cpu: &mut Cpu<'_>,
    ) -> Result<(), Error> {
        let (norm, kept) = match projection.is_in_mlp() {
            true => (LayerSlot::MlpNorm, &mut tape.mlp_input),
            false => (LayerSlot::AttentionNorm, &mut tape.input),
        };
        keep(&work.stream, kept);
        self.norm(norm)?.forward(&work.stream, &mut work.normed);
        let mut project = |projection, out: &mut Buffer<'_>| {
            self.linear(projection, &mut tape.adapters)?.forward(&work.normed, Set(out.view_mut()), cpu.scratch)
        };
        if projection == Down {
            project(Gate, &mut tape.gate)?;
            project(Up, &mut tape.up)?;
            swiglu(&tape.gate, &tape.up, &mut work.activated);
        } else if projection == Projection::Output {
            project(Query, &mut tape.query)?;
            project(Key, &mut tape.key)?;
            project(Value, &mut tape.value)?;
            cpu.rope.forward(&mut tape.query, &self.batch.positions);
            cpu.rope.forward(&mut tape.key, &self.batch.positions);
            self.attention().forward([&tape.query, &tape.key, &tape.value], &mut tape.attended, cpu);
        }
        Ok(())
    }

    /// Turns `work.d_stream` from the gradient of the layer's output into that of its input, if `needs_input`.
    pub fn backward(
        &self,
        tape: &mut Tape<Buffer<'_>>,
        work: &mut Work<Buffer<'_>>,
        gradients: &mut Gradients,
        needs_input: bool,
        cpu: &mut Cpu<'_>,
    ) -> Result<(), Error> {
        let mut pass = BackwardPass { layer: self, saved: &mut tape.adapters, gradients, cpu };
        swiglu(&tape.gate, &tape.up, &mut work.activated);
        pass.linear(Down, &work.activated, &work.d_stream, Some(Set(work.d_activated.view_mut())))?;
        swiglu_backward(&mut tape.gate, &mut tape.up, &work.d_activated);
        pass.norm_and_linears(LayerSlot::MlpNorm, &tape.mlp_input, &[(Gate, &tape.gate), (Up, &tape.up)], work, true)?;

        pass.linear(Projection::Output, &tape.attended, &work.d_stream, Some(Set(work.d_attended.view_mut())))?;
        let (query, key, value) = (&mut *tape.query, &mut *tape.key, &mut *tape.value);
        let shares = [&mut *work.d_keys, &mut *work.d_values];
        self.attention().backward(Backward { query, key, value, d_out: &work.d_attended, shares }, pass.cpu);
        pass.cpu.rope.backward(query, &self.batch.positions);
        pass.cpu.rope.backward(key, &self.batch.positions);
        let outputs = [(Query, &*query), (Key, &*key), (Value, &*value)];
        pass.norm_and_linears(LayerSlot::AttentionNorm, &tape.input, &outputs, work, needs_input)
    }

    fn slot(&self, slot: LayerSlot) -> Slot {
        Slot::Layer(self.index, slot)
    }

    fn norm(&self, slot: LayerSlot) -> Result<Norm<'_>, Error> {
        norm(self.architecture, self.slot(slot), self.weights.get(slot))
    }

    fn attention(&self) -> Attention<'_> {
        let sizes = self.architecture.dimensions();
        Attention {
            row_lengths: &self.batch.row_lengths,
            head_size: sizes.head_size,
            group: sizes.heads / sizes.kv_heads,
        }
    }

    /// `saved` holds what each of the layer's adapters saves, in the order of the projections.
    fn linear<'s>(&'s self, projection: Projection, saved: &'s mut ArrayRef2<f32>) -> Result<Linear<'s>, Error> {
        let (tokens, slot) = (self.batch.tokens(), LayerSlot::Weight(projection));
        let earlier = Projection::ALL.iter().take_while(|&&other| other != projection);
        let start =
            earlier.filter_map(|&other| self.adapters.get(LayerSlot::Weight(other))).map(|a| a.saved_len(tokens)).sum();
        let saved = &mut saved.as_slice_mut().expect("buffers are row-major")[start..];
        Ok(Linear {
            weight: self.weights.get(slot).ok_or(Error::Missing { what: "weight", slot: self.slot(slot) })?.matrix(),
            bias: self.weights.get(LayerSlot::Bias(projection)).and_then(Tensor::floats),
            adapter: self.adapters.get(slot).map(|adapter| (adapter, &mut saved[..adapter.saved_len(tokens)])),
        })
    }
}

/// Copies to the tape, unless there will be no backward pass and so it has no room.
fn keep(stream: &ArrayRef2<f32>, tape: &mut ArrayRef2<f32>) {
    if !tape.is_empty() {
        copy(stream, tape);
    }
}

struct BackwardPass<'a, 'cpu> {
    layer: &'a LayerPass<'a>,
    saved: &'a mut ArrayRef2<f32>,
    gradients: &'a mut Gradients,
    cpu: &'a mut Cpu<'cpu>,
}

impl BackwardPass<'_, '_> {
    fn linear(
        &mut self,
        projection: Projection,
        x: &ArrayRef2<f32>,
        dy: &ArrayRef2<f32>,
        dx: Option<Output<'_>>,
    ) -> Result<(), Error> {
        let (slot, bias) =
            (self.layer.slot(LayerSlot::Weight(projection)), self.layer.slot(LayerSlot::Bias(projection)));
        let (linear, d_adapter) = (self.layer.linear(projection, self.saved)?, self.gradients.adapters.get_mut(slot));
        if linear.adapter.is_some() && d_adapter.is_none() {
            return Err(Error::Missing { what: "adapter's gradient", slot });
        }
        linear.backward(x, dy, dx, d_adapter, self.cpu.scratch)?;
        add_weight_gradient(x.view(), dy, self.gradients.weights.get_mut(slot), self.cpu.scratch)?;
        Ok(add_row_sum(dy, self.gradients.weights.get_mut(bias), self.cpu.scratch)?)
    }

    /// Back through the projections that read one norm, given their outputs' gradients, and then through the norm.
    fn norm_and_linears(
        &mut self,
        slot: LayerSlot,
        input: &ArrayRef2<f32>,
        outputs: &[(Projection, &ArrayRef2<f32>)],
        work: &mut Work<Buffer<'_>>,
        needs_input: bool,
    ) -> Result<(), Error> {
        let (norm, slot) = (self.layer.norm(slot)?, self.layer.slot(slot));
        let needs_normed = needs_input || self.gradients.weights.get(slot).is_some();
        norm.forward(input, &mut work.normed);
        for (number, &(projection, dy)) in outputs.iter().enumerate() {
            let dx = if number == 0 { Set(work.d_normed.view_mut()) } else { Add(work.d_normed.view_mut()) };
            self.linear(projection, &work.normed, dy, needs_normed.then_some(dx))?;
        }
        if needs_normed {
            norm.backward(input, &mut work.d_normed, &mut work.d_stream);
            add_row_sum(&work.d_normed, self.gradients.weights.get_mut(slot), self.cpu.scratch)?;
        }
        Ok(())
    }
}
