//! A linear layer: a weight, perhaps a bias, and perhaps an adapter.
//!
//! Its input `x` is `[tokens, inputs]`, its weight is `[outputs, inputs]` and its output `y` is `[tokens, outputs]`.

use tightfit_lora::{AdapterView, GradientsMut, LoraLinear};
use tightfit_quant_core::internal::{parallel, recorder};
use tightfit_quant_core::ndarray::{Array2, ArrayRef2, ArrayView2, Axis, aview1, aview2};
use tightfit_quant_core::{Error as TensorError, Matrix, Output, Product, Scratch, matmul};

use super::arena::Workspace;
use crate::{Dropout, Error};

const PHASE: &str = "Products with the weights";

pub(super) struct LinearLayer<'a> {
    pub weight: Matrix<'a>,
    pub bias: Option<&'a [f32]>,
    pub adapter: Option<AdapterView<'a>>,
    /// What decides the masks, if the batch has dropout.
    pub dropout: Option<Dropout<'a>>,
}

impl<'a> LinearLayer<'a> {
    /// Computes `y`. Any adapter fills `saved` for its backward pass.
    pub fn forward(
        &self,
        x: ArrayView2<'_, f32>,
        mut y: Output<'_>,
        saved: &mut [f32],
        mut workspace: Workspace<'_>,
    ) -> Result<(), Error> {
        let _phase = recorder::phase(PHASE);
        if let Some(adapter) = self.adapter {
            let Workspace { precision, scratch, dropped, .. } = workspace;
            let layer = LoraLinear::new(self.weight, adapter)?.with_precision(precision);
            match self.applied_dropout() {
                Some(Dropout { random, keys }) => {
                    layer.with_dropout(random, keys, dropped)?.forward(x, y.reborrow(), saved, scratch)?;
                }
                None => layer.forward(x, y.reborrow(), saved, scratch)?,
            }
        } else {
            workspace.multiply(Product::new(x, self.weight.t()), y.reborrow())?;
        }
        if let Some(bias) = self.bias {
            let mut y = y.view_mut();
            TensorError::check_shape("a bias", &[bias.len()], &[y.ncols()])?;
            parallel::add(&mut y, &aview1(bias).insert_axis(Axis(0)));
        }
        Ok(())
    }

    /// Fills `saved` as [`forward`](Self::forward) does, without computing the output.
    pub fn save(&self, x: ArrayView2<'_, f32>, saved: &mut [f32], workspace: Workspace<'_>) -> Result<(), Error> {
        let _phase = recorder::phase(PHASE);
        let Some(adapter) = self.adapter else { return Ok(()) };
        let Workspace { precision, scratch, dropped, .. } = workspace;
        let layer = LoraLinear::new(self.weight, adapter)?.with_precision(precision);
        match self.applied_dropout() {
            Some(Dropout { random, keys }) => layer.with_dropout(random, keys, dropped)?.save(x, saved, scratch)?,
            None => layer.save(x, saved, scratch)?,
        }
        Ok(())
    }

    /// Computes the gradient of `x` in a layer that has no adapter.
    pub fn input_backward(
        &self,
        d_y: ArrayView2<'_, f32>,
        d_x: Output<'_>,
        workspace: &mut Workspace<'_>,
    ) -> Result<(), Error> {
        let _phase = recorder::phase(PHASE);
        Ok(workspace.multiply(Product::new(d_y, self.weight), d_x)?)
    }

    /// Adds to the gradient of the layer's adapter, and computes that of `x` if `d_x` is given.
    pub fn adapter_backward(
        &self,
        x: ArrayView2<'_, f32>,
        d_y: ArrayView2<'_, f32>,
        d_x: Option<Output<'_>>,
        saved: &mut [f32],
        d_adapter: GradientsMut<'_>,
        workspace: &mut Workspace<'_>,
    ) -> Result<(), Error> {
        let _phase = recorder::phase(PHASE);
        let Workspace { precision, scratch, dropped, .. } = workspace;
        let adapter = self.adapter.expect("the layer has an adapter");
        let layer = LoraLinear::new(self.weight, adapter)?.with_precision(*precision);
        match self.applied_dropout() {
            Some(Dropout { random, keys }) => {
                layer.with_dropout(random, keys, dropped)?.backward(x, d_y, d_x, saved, d_adapter, scratch)?;
            }
            None => layer.without_dropout().backward(x, d_y, d_x, saved, d_adapter, scratch)?,
        }
        Ok(())
    }

    /// The batch's dropout, unless the adapter's rate is zero.
    fn applied_dropout(&self) -> Option<Dropout<'a>> {
        if self.adapter?.dropout() > 0.0 { self.dropout } else { None }
    }
}

/// Adds `d_yᵀ·x` to a weight's gradient.
pub(super) fn add_weight_gradient(
    x: ArrayView2<'_, f32>,
    d_y: ArrayView2<'_, f32>,
    d_weight: &mut Array2<f32>,
    workspace: &mut Workspace<'_>,
) -> Result<(), TensorError> {
    let _phase = recorder::phase(PHASE);
    workspace.multiply(Product::new(d_y.t(), x), Output::Add(d_weight.view_mut()))
}

/// Adds the sum of `rows` to a vector's gradient, which is one row.
pub(super) fn add_sum_of_rows(
    rows: &ArrayRef2<f32>,
    d_vector: &mut Array2<f32>,
    scratch: &mut Scratch,
) -> Result<(), TensorError> {
    let one = aview2(&[[1.0]]);
    let ones = one.broadcast((rows.nrows(), 1)).expect("one value broadcasts");
    matmul(&[Product::new(ones.t(), rows.view())], Output::Add(d_vector.view_mut()), scratch)
}
