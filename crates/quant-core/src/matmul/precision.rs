//! Which kernel a product runs on. A new kernel is named here, and nowhere else outside its own files.

use super::f32_kernel;
use super::kernel::Shape;

/// The arithmetic of one product. The products of one sum may differ in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Precision {
    F32,
    /// The operands are rounded to small integers.
    #[cfg(test)]
    Integer,
}

/// The scratch that one thread needs for any product: the largest footprint of any kernel.
pub(super) const MOST_SCRATCH_BYTES: usize = f32_kernel::footprint(Shape::LARGEST).bytes();

/// Evaluates `$body` with `$kernel` bound to the kernel for a [`Precision`] on an [`Isa`](crate::Isa).
macro_rules! with_kernel {
    ($precision:expr, $isa:expr, |$kernel:ident| $body:expr) => {
        match $precision {
            $crate::matmul::Precision::F32 => $crate::with_simd!($isa, |simd| {
                let $kernel = $crate::matmul::f32_kernel::F32Kernel(simd);
                $body
            }),
            #[cfg(test)]
            $crate::matmul::Precision::Integer => {
                let $kernel = $crate::matmul::tests::IntegerKernel;
                $body
            }
        }
    };
}
pub(super) use with_kernel;
