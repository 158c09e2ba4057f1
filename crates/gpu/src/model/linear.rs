//! A linear layer: a weight, perhaps a bias, and perhaps an adapter. The arithmetic is that of `lora`.

use tightfit_lora::internal::AdapterShape;
use tightfit_transformer::Error;
use tightfit_transformer::internal::Destination::{Add, Set};
use tightfit_transformer::internal::{AdapterPart, Destination, Linear};

use super::adapters::{AdapterMatrices, DeviceAdapter};
use super::{GpuBuffer, GpuModel};
use crate::context::{Gpu, Matrix, Region};
use crate::kernels::Direction::{Backward, Forward};
use crate::kernels::Operand::{Plain, Transposed};
use crate::kernels::{Arithmetic, Dropping, Product, Rescaling};
use crate::packed::Packed;

/// One linear layer in one pass.
pub(super) struct LinearLayer<'a> {
    gpu: &'a mut Gpu,
    arithmetic: Arithmetic,
    weight: &'a Packed,
    bias: Option<Matrix>,
    adapter: Option<Adapted<'a>>,
}

/// An adapter, with what it saves of some rows.
#[derive(Clone, Copy)]
struct Adapted<'a> {
    adapter: DeviceAdapter,
    /// `[rows, rank]`: the activations between `A` and `B`.
    hidden: Matrix,
    /// With DoRA, its factors and the `[rows, outputs]` outputs before them.
    dora: Option<(Rescaling, Matrix)>,
    /// With dropout, its masks and room for a matrix of the input's shape.
    dropout: Option<(Dropping<'a>, Matrix)>,
}

/// The number of values that an adapter saves of this many rows.
pub(super) fn saved_len(shape: &AdapterShape, rows: usize) -> usize {
    rows * (shape.rank + shape.magnitudes())
}

impl GpuModel<'_> {
    pub(super) fn linear_layer<'s>(
        &'s mut self,
        linear: Linear<'s, GpuBuffer>,
        rows: usize,
    ) -> Result<LinearLayer<'s>, Error> {
        let slot = linear.spec.weight();
        let weight = self.weights.get(slot)?;
        let bias = linear.spec.bias().map(|bias| self.weights.vector(bias)).transpose()?;
        let mut layer = LinearLayer { gpu: &mut self.gpu, arithmetic: self.arithmetic, weight, bias, adapter: None };
        let Some(adapter) = self.adapters.get_mut(slot).filter(|_| !linear.bypasses_adapter) else { return Ok(layer) };

        let shape = adapter.shape;
        let AdapterMatrices { a, b, magnitudes } = adapter.matrices(AdapterPart::Values);
        if shape.is_dora && !std::mem::replace(&mut adapter.has_lengths, true) {
            layer.gpu.inverse_lengths(weight, [a, b], shape.scale(), adapter.inverse_lengths);
        }
        let regions = &self.memory.as_ref().expect("views exist only while their buffers do").regions;
        let saved = Region::of(regions.matrix(linear.saved));
        let unscaled = saved.slice(size_of::<f32>() * rows * shape.rank..saved.len);
        let rescaling = Rescaling { magnitudes, inverse_lengths: adapter.inverse_lengths };
        let dropping =
            linear.dropout.filter(|_| shape.dropout > 0.0).map(|masks| Dropping { masks, rate: shape.dropout as f32 });
        layer.adapter = Some(Adapted {
            adapter: *adapter,
            hidden: saved.matrix(rows, shape.rank),
            dora: shape.is_dora.then(|| (rescaling, unscaled.matrix(rows, shape.outputs))),
            dropout: dropping.map(|dropping| (dropping, regions.dropped.matrix(rows, shape.inputs))),
        });
        Ok(layer)
    }
}

impl LinearLayer<'_> {
    pub fn forward(&mut self, x: Matrix, y: Destination<Region>) {
        let plain = Product { bias: self.bias, ..Product::new(Forward, x, self.weight) };
        let Some(adapted) = self.adapter else { return self.gpu.multiply(plain, y, self.arithmetic) };
        self.save(x);
        let Some((rescaling, unscaled)) = adapted.dora else {
            let low_rank = Some([adapted.hidden, adapted.adapter.matrices(AdapterPart::Values).b]);
            return self.gpu.multiply(Product { low_rank, ..plain }, y, self.arithmetic);
        };
        self.gpu.rescale(rescaling, unscaled, self.bias, y);
        if let Some((_, dropped)) = adapted.dropout {
            // DoRA has rescaled what the adapter sees. The rest of `x` passes through the weight unscaled.
            self.gpu.combine(1.0, x, -1.0, dropped);
            self.gpu.multiply(Product::new(Forward, dropped, self.weight), Add(y.view()), self.arithmetic);
        }
    }

    /// Computes what any adapter needs for its backward pass.
    pub fn save(&mut self, x: Matrix) {
        let Some(adapted) = self.adapter else { return };
        let shape = adapted.adapter.shape;
        let AdapterMatrices { a, b, .. } = adapted.adapter.matrices(AdapterPart::Values);
        let input = self.adapters_input(adapted, x);
        self.gpu.multiply_dense([Plain(input), Transposed(a)], shape.scale(), shape.rank, Set(adapted.hidden));
        if let Some((_, unscaled)) = adapted.dora {
            let merged = Product { low_rank: Some([adapted.hidden, b]), ..Product::new(Forward, input, self.weight) };
            self.gpu.multiply(merged, Set(unscaled), self.arithmetic);
        }
    }

    /// Adds to the gradients of any adapter, and computes that of `x` if `d_x` is given.
    pub fn backward(&mut self, x: Matrix, d_y: Matrix, d_x: Option<Destination<Region>>) {
        let through_weight = Product::new(Backward, d_y, self.weight);
        let Some(adapted) = self.adapter else {
            return d_x.map_or((), |d_x| self.gpu.multiply(through_weight, d_x, self.arithmetic));
        };
        let (scale, rank) = (adapted.adapter.shape.scale(), adapted.adapter.shape.rank);
        let AdapterMatrices { a, b, .. } = adapted.adapter.matrices(AdapterPart::Values);
        let gradients = adapted.adapter.matrices(AdapterPart::Gradients);
        let mut d_unscaled = d_y;
        if let Some((rescaling, unscaled)) = adapted.dora {
            self.gpu.rescale_backward(rescaling, unscaled, d_y, gradients.magnitudes);
            d_unscaled = unscaled;
        }
        let input = self.adapters_input(adapted, x);
        self.gpu.multiply_dense([Transposed(d_unscaled), Plain(adapted.hidden)], 1.0, rank, Add(gradients.b));
        let d_hidden = adapted.hidden;
        self.gpu.multiply_dense([Plain(d_unscaled), Plain(b)], scale, rank, Set(d_hidden));
        self.gpu.multiply_dense([Transposed(d_hidden), Plain(input)], 1.0, rank, Add(gradients.a));

        let Some(d_x) = d_x else { return };
        let through_both = Product { left: d_unscaled, low_rank: Some([d_hidden, a]), ..through_weight.clone() };
        let Some((dropping, d_dropped)) = adapted.dropout else {
            return self.gpu.multiply(through_both, d_x, self.arithmetic);
        };
        // One part of the gradient reaches `x` only through the masks. With DoRA, it includes what the scaling changes.
        if adapted.dora.is_some() {
            self.gpu.combine(-1.0, d_y, 1.0, d_unscaled);
            self.gpu.multiply(through_both, Set(d_dropped), self.arithmetic);
        } else {
            self.gpu.multiply_dense([Plain(d_hidden), Plain(a)], 1.0, usize::MAX, Set(d_dropped));
        }
        self.gpu.multiply(through_weight, d_x, self.arithmetic);
        self.gpu.drop_out(dropping, d_dropped, Add(d_x.view()));
    }

    /// `x`, after any dropout.
    fn adapters_input(&mut self, adapted: Adapted<'_>, x: Matrix) -> Matrix {
        let Some((dropping, dropped)) = adapted.dropout else { return x };
        self.gpu.drop_out(dropping, x, Set(dropped));
        dropped
    }
}
