//! The matrix product over packed and dense operands.
//!
//! The work is divided between a driver, which is written once, and a kernel for each kind of arithmetic:
//!
//! - `blocks` cuts the output into tasks for the threads.
//! - `driver` computes one block. It cuts each product of the sum into pieces of the sizes that its kernel asks for.
//! - `kernel` has the `Kernel` trait: what a panel holds, how the operands are packed, and how they are multiplied.
//! - `precision` chooses the kernel of each product, and `f32_kernel` is the kernel for f32.
//!
//! Each output value is summed in one fixed order, so the result does not depend on how the work was cut. A product
//! of a few rows takes a path of its own, with another order.

mod blocks;
mod driver;
mod f32_kernel;
mod kernel;
mod matrix;
mod precision;
mod rows;
mod scratch;
#[cfg(test)]
mod tests;

use ndarray::{ArrayBase, ArrayView2, ArrayViewMut2, Ix2, ViewRepr};

use kernel::Shape;
pub use matrix::Matrix;
use precision::Precision;
pub use scratch::{Scratch, Worker};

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

    fn shape(&self) -> Shape {
        let (depth, columns) = self.rhs.dim();
        Shape { rows: self.lhs.nrows(), depth, columns }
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
/// [`Error::Shape`] if a product's operands do not fit each other or the output. Nothing is written then.
pub fn matmul(products: &[Product<'_>], out: Output<'_>, scratch: &mut Scratch) -> Result<(), Error> {
    driver::multiply(products, out, scratch.workers())
}
