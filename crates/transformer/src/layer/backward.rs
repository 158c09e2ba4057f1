//! A layer's backward pass.

use tightfit_model::Projection::{self, Down, Gate, Key, Query, QueryKeyValue, Up, Value};
use tightfit_model::{LayerSlot, Slot};
use tightfit_quant_core::Output::{self, Add, Set};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2};

use super::{LayerPass, Memory, bias_of, output_norm};
use crate::buffers::{Buffer, Work};
use crate::ops::linear::{add_row_sum, add_weight_gradient};
use crate::ops::norm::Norm;
use crate::ops::{Cpu, activation, moves};
use crate::{Error, Gradients};

/// [`Norm::backward`], adding to the gradients of the weight and the bias in `slots`. `x` is used up.
pub(crate) fn norm_backward(
    norm: Norm<'_>,
    [weight, bias]: [Slot; 2],
    [x, gradient]: [&mut ArrayRef2<f32>; 2],
    gradients: &mut Gradients,
    cpu: &mut Cpu<'_>,
) -> Result<(), Error> {
    add_row_sum(gradient, gradients.weights.get_mut(bias), cpu.scratch)?;
    norm.backward(x, gradient);
    let shares = x.to_shape((x.len() / norm.weight.len(), norm.weight.len())).expect("a row is whole vectors");
    Ok(add_row_sum(&shares, gradients.weights.get_mut(weight), cpu.scratch)?)
}

impl LayerPass<'_> {
    /// Turns `work.d_stream` from the gradient of the layer's output into that of its input, if `needs_input`.
    pub fn backward(
        &self,
        memory: &mut Memory<'_, '_>,
        gradients: &mut Gradients,
        needs_input: bool,
    ) -> Result<(), Error> {
        self.back_to_attention(&mut memory.first(self.kept()), gradients)?;
        let Memory { tape, saved, cache, work, cpu } = memory;
        if self.narrows {
            moves::scatter(&mut work.d_stream, &self.batch.targets);
            moves::scatter(&mut work.d_attended, &self.batch.targets);
        }
        self.attention().backward(&mut tape.qkv, cache, &work.d_attended, cpu);
        self.rotate(&mut tape.qkv, -1.0);

        let (mut pass, input) =
            (Backward { layer: self, saved, gradients, cpu }, (LayerSlot::AttentionNorm, &mut *tape.input));
        if self.is_fused() {
            return pass.norm_and_linears(input, &[(QueryKeyValue, tape.qkv.view())], work, needs_input);
        }
        let [mut queries, mut keys, values] = self.split(&mut tape.qkv);
        if self.architecture.dimensions().has_head_norms {
            pass.norm(LayerSlot::QueryNorm, &mut tape.raw_queries, &mut queries)?;
            pass.norm(LayerSlot::KeyNorm, &mut tape.raw_keys, &mut keys)?;
        }
        let outputs = [(Query, queries.view()), (Key, keys.view()), (Value, values.view())];
        pass.norm_and_linears(input, &outputs, work, needs_input)
    }

    /// Back through the MLP and attention's last projection, as far as `work.d_attended`.
    fn back_to_attention(&self, memory: &mut Memory<'_, '_>, gradients: &mut Gradients) -> Result<(), Error> {
        let (Memory { tape, saved, work, cpu, .. }, function) = (memory, self.architecture.maths().activation);
        let mut pass = Backward { layer: self, saved, gradients, cpu };
        activation::forward(function, &tape.gate, &tape.up, &mut work.activated);
        let dy = pass.output_gradient(Down, &mut tape.mlp_output, &work.d_stream, &mut work.d_normed)?;
        pass.linear(Down, &work.activated, dy, Some(Set(work.d_activated.view_mut())))?;
        activation::backward(function, &mut tape.gate, &mut tape.up, &work.d_activated);
        let outputs = [(Up, tape.up.view()), (Gate, tape.gate.view())];
        let outputs = &outputs[..1 + usize::from(self.architecture.dimensions().is_gated)];
        pass.norm_and_linears((LayerSlot::MlpNorm, &mut tape.mlp_input), outputs, work, true)?;

        let dy =
            pass.output_gradient(Projection::Output, &mut tape.attention_output, &work.d_stream, &mut work.d_normed)?;
        pass.linear(Projection::Output, &tape.attended, dy, Some(Set(work.d_attended.view_mut())))
    }
}

struct Backward<'a, 'cpu> {
    layer: &'a LayerPass<'a>,
    saved: &'a mut [f32],
    gradients: &'a mut Gradients,
    cpu: &'a mut Cpu<'cpu>,
}

impl Backward<'_, '_> {
    fn norm(&mut self, slot: LayerSlot, x: &mut ArrayRef2<f32>, gradient: &mut ArrayRef2<f32>) -> Result<(), Error> {
        let slots = [slot, bias_of(slot)].map(|slot| self.layer.slot(slot));
        norm_backward(self.layer.norm(slot)?, slots, [x, gradient], self.gradients, self.cpu)
    }

    /// The gradient of the `output` of the projection that ends a half: the stream's, unless a norm lies between.
    fn output_gradient<'b>(
        &mut self,
        last: Projection,
        output: &mut ArrayRef2<f32>,
        d_stream: &'b ArrayRef2<f32>,
        spare: &'b mut ArrayRef2<f32>,
    ) -> Result<&'b ArrayRef2<f32>, Error> {
        if !self.layer.architecture.dimensions().has_output_norms {
            return Ok(d_stream);
        }
        moves::copy(d_stream, spare);
        self.norm(output_norm(last), output, spare)?;
        Ok(spare)
    }

    fn linear(
        &mut self,
        projection: Projection,
        x: &ArrayRef2<f32>,
        dy: &ArrayRef2<f32>,
        dx: Option<Output<'_>>,
    ) -> Result<(), Error> {
        let [slot, bias] = [LayerSlot::Weight, LayerSlot::Bias].map(|kind| self.layer.slot(kind(projection)));
        let (linear, d_adapter) = (self.layer.linear(projection, self.saved)?, self.gradients.adapters.get_mut(slot));
        if linear.adapter.is_some() && d_adapter.is_none() {
            return Err(Error::Missing { what: "adapter's gradient", slot });
        }
        linear.backward(x, dy, dx, d_adapter, self.cpu)?;
        add_weight_gradient(x.view(), dy, self.gradients.weights.get_mut(slot), self.cpu.scratch)?;
        Ok(add_row_sum(dy, self.gradients.weights.get_mut(bias), self.cpu.scratch)?)
    }

    /// Back through the projections that read one norm, given their outputs' gradients, and then through the norm.
    fn norm_and_linears(
        &mut self,
        (slot, input): (LayerSlot, &mut ArrayRef2<f32>),
        outputs: &[(Projection, ArrayView2<'_, f32>)],
        work: &mut Work<Buffer<'_>>,
        needs_input: bool,
    ) -> Result<(), Error> {
        let is_trained = |slot| self.gradients.weights.get(self.layer.slot(slot)).is_some();
        let needs_normed = needs_input || is_trained(slot) || is_trained(bias_of(slot));
        self.layer.norm(slot)?.forward(input, &mut work.normed);
        for (number, (projection, dy)) in outputs.iter().enumerate() {
            let dx = if number == 0 { Set(work.d_normed.view_mut()) } else { Add(work.d_normed.view_mut()) };
            self.linear(*projection, &work.normed, dy, needs_normed.then_some(dx))?;
        }
        if needs_normed {
            self.norm(slot, input, &mut work.d_normed)?;
            moves::add(&work.d_normed, &mut work.d_stream);
        }
        Ok(())
    }
}
