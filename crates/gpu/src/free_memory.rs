//! How much memory an adapter has free. wgpu does not say, so each back end is asked in its own way.
#![allow(unsafe_code)]

/// The bytes that this process could allocate on `adapter` now, if its driver tells.
pub(crate) fn of(adapter: &wgpu::Adapter) -> Option<u64> {
    match adapter.get_info().backend {
        #[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
        wgpu::Backend::Vulkan => on_vulkan(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => on_dx12(adapter),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => on_metal(adapter),
        _ => None,
    }
}

/// What is left of the budget of the largest heap on the device.
#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
fn on_vulkan(adapter: &wgpu::Adapter) -> Option<u64> {
    use ash::vk;

    // SAFETY: the handle is only read from, and is not destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = adapter.shared_instance();
    let has_budget = adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
    if !has_budget || instance.instance_api_version() < vk::API_VERSION_1_1 {
        return None;
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the device is this instance's, which has the function and the extension, as was checked above.
    unsafe {
        instance.raw_instance().get_physical_device_memory_properties2(adapter.raw_physical_device(), &mut properties);
    }
    let memory = properties.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let on_device = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (largest, _) = on_device.max_by_key(|(_, heap)| heap.size)?;
    Some(budget.heap_budget[largest].saturating_sub(budget.heap_usage[largest]))
}

#[cfg(windows)]
fn on_dx12(adapter: &wgpu::Adapter) -> Option<u64> {
    // SAFETY: the handle is only read from, and is not destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // The default group of segments is the adapter's own memory.
    let memory = adapter.raw_adapter().query_video_memory_info(Default::default()).ok()?;
    Some(memory.Budget.saturating_sub(memory.CurrentUsage))
}

#[cfg(target_vendor = "apple")]
fn on_metal(adapter: &wgpu::Adapter) -> Option<u64> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only read from, and is not destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = adapter.raw_device();
    Some(device.recommendedMaxWorkingSetSize().saturating_sub(device.currentAllocatedSize() as u64))
}
