//! A frozen layer whose product, in both passes, reads the packed weight.

use std::sync::Arc;

use candle_core::{CpuStorage, CustomOp1, DType, Layout, Module, Result, Shape, Tensor, bail};
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewD, ArrayViewMut2};
use tightfit_quant_core::{Format, Isa, Output, PackedTensor, Precision, Product, Scratch, matmul};

use crate::candle_error;
use crate::cpu::{require_cpu, values, with_values};

/// Packs a tensor. A float [`Format`] keeps it as floats, which is the base of plain LoRA.
///
/// # Errors
/// If the tensor is not on the CPU, a value is not finite, or the format's settings are out of range.
pub fn pack(tensor: &Tensor, format: impl Into<Format>) -> Result<PackedTensor<'static>> {
    with_values(tensor, |values| {
        let array = ArrayViewD::from_shape(tensor.dims(), values).map_err(candle_error)?;
        PackedTensor::pack(array, format).map_err(candle_error)
    })
}

/// A frozen linear layer. Unlike candle's `QMatMul`, it passes gradients back to its input.
#[derive(Clone, Debug)]
pub struct PackedLinear {
    weight: Arc<PackedTensor<'static>>,
    bias: Option<Tensor>,
    precision: Precision,
}

impl PackedLinear {
    /// Makes a layer of an `[outputs, inputs]` weight. Clones share the weight, so many adapters can have one base.
    ///
    /// # Errors
    /// If the weight is not a matrix, or the bias is not on the CPU or does not have one value for each output.
    pub fn new(weight: impl Into<Arc<PackedTensor<'static>>>, bias: Option<Tensor>) -> Result<Self> {
        let weight = weight.into();
        let &[outputs, _] = weight.shape() else {
            bail!("the weight has shape {:?}, not that of a matrix", weight.shape())
        };
        if let Some(bias) = &bias {
            require_cpu("the bias", bias.device())?;
            if bias.dims() != [outputs] {
                bail!("the bias has shape {:?}, but the weight has {outputs} outputs", bias.dims());
            }
        }
        Ok(Self { weight, bias, precision: Precision::F32 })
    }

    /// Packs the weight of one of candle's layers, and keeps its bias.
    ///
    /// # Errors
    /// If [`pack`] refuses the weight, or [`new`](Self::new) refuses the layer.
    pub fn from_linear(linear: &candle_nn::Linear, format: impl Into<Format>) -> Result<Self> {
        Self::new(pack(linear.weight(), format)?, linear.bias().cloned())
    }

    /// Multiplies by the weight in another arithmetic than f32, in both passes. An adapter beside it stays in f32.
    ///
    /// # Errors
    /// If the CPU lacks that precision.
    pub fn with_precision(self, precision: Precision) -> Result<Self> {
        Isa::current().require(precision).map_err(candle_error)?;
        Ok(Self { precision, ..self })
    }

    /// The packed `[outputs, inputs]` weight.
    pub fn weight(&self) -> &PackedTensor<'static> {
        &self.weight
    }

    /// Gives `x` to `product` as a `[rows, inputs]` matrix of f32. Then it adds the bias to the `[rows, outputs]` result,
    /// and restores the leading axes and the type of `x`.
    pub(crate) fn forward_with(&self, x: &Tensor, product: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        require_cpu("the input", x.device())?;
        let (outputs, inputs) = self.weight.matrix().dim();
        if x.dims().last() != Some(&inputs) || !x.dtype().is_float() {
            bail!("the input is {:?} {:?}, but must be floats of [.., {inputs}]", x.dtype(), x.dims());
        }
        let leading_axes = &x.dims()[..x.rank() - 1];
        let rows: usize = leading_axes.iter().product();

        let mut y = product(&x.to_dtype(DType::F32)?.reshape((rows, inputs))?)?;
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(&bias.to_dtype(DType::F32)?)?;
        }
        y.reshape([leading_axes, &[outputs]].concat())?.to_dtype(x.dtype())
    }

    /// Computes `x·Wᵀ`, where `x` is `[rows, inputs]`.
    pub(crate) fn product(&self, x: &Tensor) -> Result<Tensor> {
        x.contiguous()?.apply_op1(PackedProduct {
            weight: self.weight.clone(),
            is_transposed: true,
            precision: self.precision,
        })
    }
}

impl Module for PackedLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_with(x, |rows| self.product(rows))
    }
}

/// The operation `x·Wᵀ` or `x·W`. Each is the other's backward pass.
struct PackedProduct {
    weight: Arc<PackedTensor<'static>>,
    is_transposed: bool,
    precision: Precision,
}

impl CustomOp1 for PackedProduct {
    fn name(&self) -> &'static str {
        "tightfit's packed product"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let weight = if self.is_transposed { self.weight.matrix().t() } else { self.weight.matrix() };
        let x = ArrayView2::from_shape(layout.shape().dims2()?, values(storage, layout)?).map_err(candle_error)?;
        let rows = x.nrows();
        let (_, columns) = weight.dim();
        let mut y = vec![0.0; rows * columns];
        let out = ArrayViewMut2::from_shape((rows, columns), &mut y).map_err(candle_error)?;
        let product = Product::new(x, weight).with_precision(self.precision);
        matmul(&[product], Output::Set(out), &mut Scratch::default()).map_err(candle_error)?;
        Ok((CpuStorage::F32(y), Shape::from((rows, columns))))
    }

    fn bwd(&self, _x: &Tensor, _y: &Tensor, dy: &Tensor) -> Result<Option<Tensor>> {
        let reverse =
            Self { weight: self.weight.clone(), is_transposed: !self.is_transposed, precision: self.precision };
        let dx = dy.contiguous()?.apply_op1(reverse)?;
        Ok(Some(dx))
    }
}
