//! The matrix product over packed and dense operands.
//!
//! The work is divided between a driver, which is written once, and a kernel for each kind of arithmetic:
//!
//! - `blocks` cuts the output into tasks for the threads.
//! - `driver` computes one block. It cuts each product of the sum into pieces of the sizes that its kernel asks for.
//! - `kernel` has the `Kernel` trait: what a panel holds, how the operands are packed, and how they are multiplied.
//! - `precision` chooses each product's kernel, which is `f32_kernel`, `bf16_kernel` or `int8_kernel`.
//! - `few_rows` takes the products that have too few rows for any kernel's panels.
//!
//! Each output value is summed in one fixed order, so the result does not depend on how the work was cut. A product
//! of a few rows has another order, unless a [`SumOrder`] says otherwise.

mod bf16_kernel;
mod blocks;
mod driver;
mod f32_kernel;
mod few_rows;
mod int8_kernel;
mod kernel;
mod matrix;
mod piece;
mod precision;
mod rows;
mod scratch;
mod staging;
mod store;

use ndarray::{ArrayBase, ArrayView2, ArrayViewMut2, Ix2, ViewRepr};

pub use matrix::Matrix;
pub use precision::Precision;
pub use scratch::{Scratch, SumOrder, Worker};

use crate::Error;

/// `ArrayView2` with its element type spelled out. With the default, a struct that holds one is invariant in `'a`.
type View<'a> = ArrayBase<ViewRepr<&'a f32>, Ix2, f32>;

/// One term of a sum: `scale · lhs · rhs`.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    lhs: View<'a>,   // [rows, depth]
    rhs: Matrix<'a>, // [depth, columns]
    scale: f32,
    precision: Precision,
}

impl<'a> Product<'a> {
    /// The product `lhs · rhs`. For a layer's forward pass, `rhs` is `weight.matrix().t()`; for its backward pass,
    /// it is `weight.matrix()`.
    pub fn new(lhs: ArrayView2<'a, f32>, rhs: impl Into<Matrix<'a>>) -> Self {
        Self { lhs, rhs: rhs.into(), scale: 1.0, precision: Precision::F32 }
    }

    /// The same product times `scale`.
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale: self.scale * scale, ..self }
    }

    /// The same product in another arithmetic than f32. The products of one sum may differ in this.
    ///
    /// A product of up to eight rows stays in f32 where rounding its weights would take longer than it saves. That is
    /// so unless it is in int8, and `rhs` is the transpose of a symmetric quantized tensor whose rows and blocks are
    /// multiples of 64 long.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

/// Where a result goes.
#[derive(Debug)]
pub enum Output<'a> {
    /// The result replaces what the view holds.
    Set(ArrayBase<ViewRepr<&'a mut f32>, Ix2, f32>),
    /// The result is added to what the view holds.
    Add(ArrayBase<ViewRepr<&'a mut f32>, Ix2, f32>),
}

impl Output<'_> {
    /// The destination.
    pub fn view_mut(&mut self) -> ArrayViewMut2<'_, f32> {
        let (Output::Set(view) | Output::Add(view)) = self;
        view.view_mut()
    }

    /// The same destination, borrowed for a shorter time.
    pub fn reborrow(&mut self) -> Output<'_> {
        match self {
            Output::Set(view) => Output::Set(view.view_mut()),
            Output::Add(view) => Output::Add(view.view_mut()),
        }
    }
}

/// Writes or adds the sum of `products` to `out`, in one threaded pass and without allocating.
///
/// # Errors
/// [`Error::Shape`] if a product's operands do not fit each other or the output, and [`Error::Precision`] if the CPU
/// lacks its precision. Nothing is written then.
pub fn matmul(products: &[Product<'_>], out: Output<'_>, scratch: &mut Scratch) -> Result<(), Error> {
    driver::multiply(products, out, scratch.workers())
}
