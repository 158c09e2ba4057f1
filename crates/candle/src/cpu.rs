//! Reading the values of candle's tensors, which must be on the CPU.

use candle_core::{CpuStorage, Device, Layout, Result, Storage, Tensor, WithDType, bail};

/// Refuses any other device than the CPU. `what` names the tensor in the error.
pub(crate) fn require_cpu(what: &str, device: &Device) -> Result<()> {
    let kind = match device {
        Device::Cpu => return Ok(()),
        Device::Cuda(_) => "CUDA",
        Device::Metal(_) => "Metal",
    };
    bail!("{what} is on a {kind} device, and tightfit runs on the CPU only. Move it with `to_device`")
}

/// Borrows the values of a contiguous tensor.
pub(crate) fn values<'a, T: WithDType>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [T]> {
    let Some((start, end)) = layout.contiguous_offsets() else { bail!("the tensor is not contiguous") };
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
