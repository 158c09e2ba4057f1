//! Tensors on a GPU, for a program that uses this crate on its own.

use tightfit_quant_core::ndarray::{ArrayD, AsArray, Dimension};
use tightfit_quant_core::{Error as TensorError, Format, PackedTensor, Precision};
use tightfit_transformer::internal::Destination;

use crate::Error;
use crate::context::{Gpu, Heap, HeapPlan};
use crate::kernels::{Direction, Product};
use crate::packed::Packed;

/// A tensor in any [`Format`], in a [`Gpu`]'s memory. Once it is dropped, that GPU frees it before it next allocates.
#[derive(Debug)]
pub struct GpuTensor {
    shape: Vec<usize>,
    pub(crate) packed: Packed,
    _heap: Heap,
}

impl GpuTensor {
    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// How the values are stored.
    pub fn format(&self) -> Format {
        self.packed.format
    }

    /// The bytes of its codes and scales, which are as many as on the host.
    pub fn bytes(&self) -> usize {
        self.format().footprint(&self.shape).expect("it was allocated")
    }
}

impl Gpu {
    /// Allocates a tensor of zeros in f32.
    ///
    /// # Errors
    /// If it is too large, or the GPU has failed.
    pub fn zeros(&mut self, shape: &[usize]) -> Result<GpuTensor, Error> {
        self.blank(shape, Format::F32)
    }

    pub(crate) fn blank(&mut self, shape: &[usize], format: Format) -> Result<GpuTensor, Error> {
        let mut plan = HeapPlan::default();
        let packed = Packed::new(format, shape, &mut |len| plan.take(len))?;
        Ok(GpuTensor { shape: shape.into(), packed, _heap: self.allocate(plan, "a tensor")? })
    }

    /// Copies a packed tensor to the GPU, byte for byte.
    ///
    /// # Errors
    /// As [`zeros`](Self::zeros).
    pub fn upload(&mut self, tensor: &PackedTensor<'_>) -> Result<GpuTensor, Error> {
        let uploaded = self.blank(tensor.shape(), tensor.format())?;
        uploaded.packed.upload(self, tensor);
        self.check()?;
        Ok(uploaded)
    }

    /// Copies any array or view to the GPU, in f32.
    ///
    /// # Errors
    /// As [`zeros`](Self::zeros), and if a value is NaN or infinite.
    pub fn upload_array<'v, D: Dimension>(&mut self, values: impl AsArray<'v, f32, D>) -> Result<GpuTensor, Error> {
        self.upload(&PackedTensor::pack(values, Format::F32)?)
    }

    /// Copies a tensor back to the host in its own format, once all work so far is done.
    ///
    /// # Errors
    /// If a value is NaN or infinite, the tensor is another GPU's, or this one has failed.
    pub fn download(&mut self, tensor: &GpuTensor) -> Result<PackedTensor<'static>, Error> {
        self.require_own(tensor)?;
        tensor.packed.download(self, &tensor.shape)
    }

    /// Like [`download`](Self::download), and decodes the values on the host.
    ///
    /// # Errors
    /// As there.
    pub fn download_array(&mut self, tensor: &GpuTensor) -> Result<ArrayD<f32>, Error> {
        Ok(self.download(tensor)?.to_array())
    }

    /// Writes `x·Wᵀ` to `y`. The `weight` is `[outputs, inputs]` in any format, and stays packed. `x` is `[rows, inputs]`
    /// and `y` is `[rows, outputs]`, both in f32.
    ///
    /// # Errors
    /// If a shape or a format is wrong, the adapter lacks the precision, a tensor is another GPU's, or this one has failed.
    pub fn forward(
        &mut self,
        x: &GpuTensor,
        weight: &GpuTensor,
        y: &mut GpuTensor,
        precision: Precision,
    ) -> Result<(), Error> {
        self.multiply_tensors(Direction::Forward, [x, weight, y], precision)
    }

    /// Writes `dy·W` to `dx`, which is the gradient of [`forward`](Self::forward)'s `x`.
    ///
    /// # Errors
    /// As there.
    pub fn backward(
        &mut self,
        dy: &GpuTensor,
        weight: &GpuTensor,
        dx: &mut GpuTensor,
        precision: Precision,
    ) -> Result<(), Error> {
        self.multiply_tensors(Direction::Backward, [dy, weight, dx], precision)
    }

    fn multiply_tensors(
        &mut self,
        direction: Direction,
        tensors: [&GpuTensor; 3],
        precision: Precision,
    ) -> Result<(), Error> {
        let [left, weight, out] = tensors;
        tensors.into_iter().try_for_each(|tensor| self.require_own(tensor))?;
        if left.format() != Format::F32 || out.format() != Format::F32 {
            return Err(TensorError::Unsupported { reason: "a product's input and output must be in f32" }.into());
        }
        let Packed { rows: outputs, columns: inputs, .. } = weight.packed;
        let (depth, columns) = if direction == Direction::Forward { (inputs, outputs) } else { (outputs, inputs) };
        TensorError::check_shape("the weight", weight.shape(), &[outputs, inputs])?;
        TensorError::check_shape("the input", left.shape(), &[left.packed.rows, depth])?;
        TensorError::check_shape("the output", out.shape(), &[left.packed.rows, columns])?;
        self.ready(precision)?;

        for (left_rows, left) in left.packed.matrices() {
            for (out_rows, out) in out.packed.matrices() {
                let (start, end) = (left_rows.start.max(out_rows.start), left_rows.end.min(out_rows.end));
                if start >= end {
                    continue;
                }
                let out = out.slice_rows(start - out_rows.start..end - out_rows.start);
                if depth == 0 {
                    self.fill(0.0, out);
                    continue;
                }
                let left = left.slice_rows(start - left_rows.start..end - left_rows.start);
                self.multiply(Product::new(direction, left, &weight.packed), Destination::Set(out), precision.into());
            }
        }
        self.check()
    }

    pub(crate) fn require_own(&self, tensor: &GpuTensor) -> Result<(), Error> {
        if self.owns(tensor.packed.any_region()) { Ok(()) } else { Err(Error::Foreign) }
    }
}
