//! The crate's error type.

use tightfit_quant_core::Precision;

/// Why a GPU could not be opened, or could not do some work.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// The machine has no adapter that wgpu can use.
    #[error("no GPU was found. Install your GPU's driver for Vulkan, Metal or DirectX 12, or use the CPU")]
    NoAdapter,
    /// There are adapters, but not this many.
    #[error("there is no GPU number {number}, as this machine has {count}, counted from 0")]
    NoSuchAdapter { number: usize, count: usize },
    /// The driver refused to open the adapter, or the adapter is below wgpu's default limits.
    #[error("{name} cannot be used: {reason}. Update its driver, or use another device")]
    Unusable { name: String, reason: String },
    /// The adapter has no arithmetic in this precision.
    #[error("{name} has no {precision} arithmetic; it has {available}")]
    Precision { name: String, precision: Precision, available: String },
    /// One piece of memory is larger than the adapter can allocate or give to a kernel.
    #[error(
        "{what} would take {bytes} bytes in one piece, and this GPU's limit is {limit}. Use shorter rows or fewer at a \
         time, or another device"
    )]
    TooLarge { what: &'static str, bytes: usize, limit: usize },
    /// The driver has no more memory to give.
    #[error("the GPU ran out of memory for {what}. Close other programs that use it, or give a lower GPU budget")]
    OutOfMemory { what: &'static str },
    /// The driver has reset the GPU, or the GPU was removed. What was on it is gone.
    #[error("the GPU was lost ({reason}). Start again, from the last checkpoint if there is one")]
    Lost { reason: String },
    /// The driver or wgpu refused some work.
    #[error("the GPU refused its work: {reason}. Update its driver, or use another device")]
    Refused { reason: String },
    /// A tensor was given to another [`Gpu`](crate::Gpu) than the one that made it.
    #[error("the tensor belongs to another GPU")]
    Foreign,
    /// A tensor has the wrong shape or format, or a value that its new format cannot hold.
    #[error(transparent)]
    Tensor(#[from] tightfit_quant_core::Error),
}

impl From<Error> for tightfit_transformer::Error {
    fn from(error: Error) -> Self {
        Self::Device(Box::new(error))
    }
}
