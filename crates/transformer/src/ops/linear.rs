//! A projection: a weight, perhaps a bias, and perhaps an adapter.

use tightfit_lora::{Adapter, LoraLinear};
use tightfit_quant_core::ndarray::{Array2, ArrayRef2, ArrayView2, aview1, aview2};
use tightfit_quant_core::{Error as TensorError, Matrix, Output, Product, Random, Scratch, matmul};

use super::Cpu;
use crate::Error;

pub(crate) struct Linear<'a> {
    pub weight: Matrix<'a>,
    pub bias: Option<&'a [f32]>,
    /// With what it saves between the passes.
    pub adapter: Option<(&'a Adapter, &'a mut [f32])>,
    /// The stream and the rows' keys for the adapter's dropout, if that applies.
    pub masks: Option<(Random, &'a [u64])>,
}

impl Linear<'_> {
    pub fn forward(self, x: &ArrayRef2<f32>, mut y: Output<'_>, cpu: &mut Cpu<'_>) -> Result<(), Error> {
        if let Some((adapter, saved)) = self.adapter {
            let (layer, x, y) = (LoraLinear::new(self.weight, adapter)?, x.view(), y.reborrow());
            match self.masks {
                Some((random, keys)) => {
                    layer.with_dropout(random, keys, cpu.dropped)?.forward(x, y, saved, cpu.scratch)?
                }
                None => layer.forward(x, y, saved, cpu.scratch)?,
            }
        } else {
            matmul(&[Product::new(x.view(), self.weight.t())], y.reborrow(), cpu.scratch)?;
        }
        if let Some(bias) = self.bias {
            let mut y = y.view_mut();
            TensorError::check_shape("a bias", &[bias.len()], &[y.ncols()])?;
            y += &aview1(bias);
        }
        Ok(())
    }

    /// Saves what the backward pass needs, without computing the output.
    pub fn save(self, x: &ArrayRef2<f32>, cpu: &mut Cpu<'_>) -> Result<(), Error> {
        let Some((adapter, saved)) = self.adapter else { return Ok(()) };
        let layer = LoraLinear::new(self.weight, adapter)?;
        Ok(match self.masks {
            Some((random, keys)) => layer.with_dropout(random, keys, cpu.dropped)?.save(x.view(), saved, cpu.scratch),
            None => layer.save(x.view(), saved, cpu.scratch),
        }?)
    }

    /// The gradients of the adapter and of `x`.
    pub fn backward(
        self,
        x: &ArrayRef2<f32>,
        dy: &ArrayRef2<f32>,
        dx: Option<Output<'_>>,
        d_adapter: Option<&mut tightfit_lora::Gradients>,
        cpu: &mut Cpu<'_>,
    ) -> Result<(), Error> {
        let (x, dy, scratch) = (x.view(), dy.view(), &mut *cpu.scratch);
        let Some(((adapter, saved), d_adapter)) = self.adapter.zip(d_adapter) else {
            return Ok(dx.map_or(Ok(()), |dx| matmul(&[Product::new(dy, self.weight)], dx, scratch))?);
        };
        let layer = LoraLinear::new(self.weight, adapter)?;
        Ok(match self.masks {
            Some((random, keys)) => {
                layer.with_dropout(random, keys, cpu.dropped)?.backward(x, dy, dx, saved, d_adapter, scratch)
            }
            None => layer.without_dropout().backward(x, dy, dx, saved, d_adapter, scratch),
        }?)
    }
}

/// Adds `dyᵀ·x` to a weight's gradient, if it has one.
pub(crate) fn add_weight_gradient(
    x: ArrayView2<'_, f32>,
    dy: &ArrayRef2<f32>,
    gradient: Option<&mut Array2<f32>>,
    scratch: &mut Scratch,
) -> Result<(), TensorError> {
    gradient.map_or(Ok(()), |gradient| matmul(&[Product::new(dy.t(), x)], Output::Add(gradient.view_mut()), scratch))
}

/// Adds the sum of `rows` to a vector's gradient, if it has one.
pub(crate) fn add_row_sum(
    rows: &ArrayRef2<f32>,
    gradient: Option<&mut Array2<f32>>,
    scratch: &mut Scratch,
) -> Result<(), TensorError> {
    let one = aview2(&[[1.0]]);
    add_weight_gradient(
        rows.view(),
        &one.broadcast((rows.nrows(), 1)).expect("one value broadcasts"),
        gradient,
        scratch,
    )
}
