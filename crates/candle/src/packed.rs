//! A frozen layer whose product, in both passes, reads the packed weight.

use std::sync::Arc;

use candle_core::{CpuStorage, CustomOp1, DType, Layout, Module, Result, Shape, Storage, Tensor, WithDType, bail};
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewD, ArrayViewMut2};
use tightfit_quant_core::{Format, Output, PackedTensor, Product, Scratch, matmul};

use crate::{failure, require_cpu};

/// A contiguous tensor's values.
pub(crate) fn values<'a, T: WithDType>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [T]> {
    let (start, end) = layout.contiguous_offsets().ok_or_else(|| failure("the tensor is not contiguous"))?;
    Ok(&storage.as_slice()?[start..end])
}

/// Runs `work` on a tensor's values as `T`. They are copied only if they have another type or are not contiguous.
pub(crate) fn with_values<T: WithDType, R>(tensor: &Tensor, work: impl FnOnce(&[T]) -> Result<R>) -> Result<R> {
    require_cpu("the tensor", tensor.device())?;
    let tensor = tensor.detach().to_dtype(T::DTYPE)?.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { bail!("the tensor is not on the CPU") };
    work(values(storage, layout)?)
}

/// Packs a tensor. A float [`Format`] keeps it as floats, which is plain LoRA's base.
pub fn pack(tensor: &Tensor, format: impl Into<Format>) -> Result<PackedTensor<'static>> {
    with_values(tensor, |values| {
        PackedTensor::pack(ArrayViewD::from_shape(tensor.dims(), values).map_err(failure)?, format).map_err(failure)
    })
}

/// A frozen linear layer. Unlike candle's `QMatMul`, it passes gradients back to its input.
#[derive(Clone, Debug)]
pub struct PackedLinear {
    weight: Arc<PackedTensor<'static>>,
    bias: Option<Tensor>,
}

impl PackedLinear {
    /// `weight` is `[outputs, inputs]`. Clones share it, so many adapters can have one base.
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
        Ok(Self { weight, bias })
    }

    /// Packs a candle layer's weight.
    pub fn from_linear(linear: &candle_nn::Linear, format: impl Into<Format>) -> Result<Self> {
        Self::new(pack(linear.weight(), format)?, linear.bias().cloned())
    }

    /// The weight.
    pub fn weight(&self) -> &PackedTensor<'static> {
        &self.weight
    }

    /// Runs `work` on the rows of `x` in f32, then adds the bias and restores the shape and type.
    pub(crate) fn on_rows(&self, x: &Tensor, work: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        require_cpu("the input", x.device())?;
        let (outputs, inputs) = self.weight.matrix().dim();
        let Some((_, leading)) = x.dims().split_last().filter(|(last, _)| **last == inputs && x.dtype().is_float())
        else {
            bail!("the input is {:?} {:?}, but must be floats of [.., {inputs}]", x.dtype(), x.dims())
        };
        let y = work(&x.to_dtype(DType::F32)?.reshape((leading.iter().product::<usize>(), inputs))?)?;
        let y = self.bias.iter().try_fold(y, |y, bias| y.broadcast_add(&bias.to_dtype(DType::F32)?))?;
        y.reshape([leading, &[outputs]].concat())?.to_dtype(x.dtype())
    }

    /// `rows · Wᵀ`.
    pub(crate) fn product(&self, rows: &Tensor) -> Result<Tensor> {
        rows.contiguous()?.apply_op1(PackedProduct { weight: self.weight.clone(), transposed: true })
    }
}

impl Module for PackedLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.on_rows(x, |rows| self.product(rows))
    }
}

/// `x · Wᵀ` or `x · W`. Each is the other's backward pass.
struct PackedProduct {
    weight: Arc<PackedTensor<'static>>,
    transposed: bool,
}

impl CustomOp1 for PackedProduct {
    fn name(&self) -> &'static str {
        "tightfit's packed product"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let weight = if self.transposed { self.weight.matrix().t() } else { self.weight.matrix() };
        let x = ArrayView2::from_shape(layout.shape().dims2()?, values(storage, layout)?).map_err(failure)?;
        let shape = (x.nrows(), weight.dim().1);
        let mut y = vec![0.0; shape.0 * shape.1];
        let out = ArrayViewMut2::from_shape(shape, &mut y).map_err(failure)?;
        matmul(&[Product::new(x, weight)], Output::Set(out), &mut Scratch::default()).map_err(failure)?;
        Ok((CpuStorage::F32(y), shape.into()))
    }

    fn bwd(&self, _x: &Tensor, _y: &Tensor, dy: &Tensor) -> Result<Option<Tensor>> {
        dy.contiguous()?.apply_op1(Self { weight: self.weight.clone(), transposed: !self.transposed }).map(Some)
    }
}
