//! Finding this machine's GPUs, and what each can do.

use std::fmt;

use serde::Serialize;
use tightfit_quant_core::Precision;

use crate::{Error, free_memory};

/// The workgroup memory that the product with cooperative matrices needs.
const COOPERATIVE_WORKGROUP_BYTES: u32 = 24 << 10;
/// What that product needs of an adapter.
pub(crate) const COOPERATIVE_FEATURES: wgpu::Features =
    wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(wgpu::Features::SHADER_F16).union(wgpu::Features::SUBGROUP);

/// The kinds of adapter, from the most to the least promising.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AdapterKind {
    /// A card with memory of its own.
    Discrete,
    /// A GPU that shares the machine's memory.
    Integrated,
    /// A virtual machine's GPU, or one that does not say what it is.
    Other,
    /// A driver that computes on the CPU. It is far slower than tightfit's own code for the CPU.
    Software,
}

impl fmt::Display for AdapterKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Other => "other",
            Self::Software => "software",
        })
    }
}

/// What an adapter is, and its limits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// Its place in [`Adapter::all`].
    pub number: usize,
    /// The name that its driver gives it.
    pub name: String,
    /// Whether it is a card, a part of the processor, or software.
    pub kind: AdapterKind,
    /// `vulkan`, `metal` or `dx12`.
    pub backend: &'static str,
    /// The driver and its version.
    pub driver: String,
    /// The memory that it had free when it was listed, if its driver tells.
    pub free_bytes: Option<usize>,
    /// The largest buffer that it can allocate.
    pub largest_buffer_bytes: usize,
    /// The most of a buffer that a kernel can reach.
    pub largest_binding_bytes: usize,
    /// The memory that a workgroup's threads can share.
    pub workgroup_bytes: usize,
    /// The arithmetic that it has for products with weights. f16 takes cooperative matrices.
    pub precisions: Vec<Precision>,
}

impl AdapterInfo {
    /// Whether what it holds takes the machine's own memory.
    pub fn shares_memory(&self) -> bool {
        matches!(self.kind, AdapterKind::Integrated | AdapterKind::Software)
    }

    /// Checks that `precision` is one of its [`precisions`](Self::precisions).
    ///
    /// # Errors
    /// [`Error::Precision`], which lists those.
    pub fn require(&self, precision: Precision) -> Result<(), Error> {
        if self.precisions.contains(&precision) {
            return Ok(());
        }
        let names: Vec<String> = self.precisions.iter().map(Precision::to_string).collect();
        Err(Error::Precision { name: self.name.clone(), precision, available: names.join(" and ") })
    }
}

/// A GPU that has not been [opened](crate::Gpu::open).
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) raw: wgpu::Adapter,
    info: AdapterInfo,
}

impl Adapter {
    /// This machine's adapters, with cards first and software last. Listing them loads their drivers.
    pub fn all() -> Vec<Self> {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        // A debug build would otherwise load the validation layers, which take memory that no plan counts.
        descriptor.flags = wgpu::InstanceFlags::empty().with_env();
        // Past its budget, a driver may move buffers to RAM without a word, and then runs many times slower.
        descriptor.memory_budget_thresholds.for_resource_creation = Some(100);
        let instance = wgpu::Instance::new(descriptor);
        let mut found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));

        // Windows has most GPUs twice, and only Vulkan has cooperative matrices.
        let on_vulkan = |info: &wgpu::AdapterInfo| info.backend == wgpu::Backend::Vulkan;
        let infos: Vec<_> = found.iter().map(wgpu::Adapter::get_info).collect();
        found.retain(|adapter| {
            let own = adapter.get_info();
            let is_same = |other: &wgpu::AdapterInfo| (other.vendor, other.device) == (own.vendor, own.device);
            on_vulkan(&own) || !infos.iter().any(|other| on_vulkan(other) && is_same(other))
        });
        found.sort_by_key(kind);
        found.into_iter().enumerate().map(|(number, raw)| Self { info: describe(number, &raw), raw }).collect()
    }

    /// The first of [`all`](Self::all), which is software only if there is nothing else.
    ///
    /// # Errors
    /// [`Error::NoAdapter`] if there is none.
    pub fn best() -> Result<Self, Error> {
        Self::numbered(0)
    }

    /// The adapter at this place in [`all`](Self::all).
    ///
    /// # Errors
    /// If there are not that many.
    pub fn numbered(number: usize) -> Result<Self, Error> {
        let adapters = Self::all();
        let count = adapters.len();
        let missing = if count == 0 { Error::NoAdapter } else { Error::NoSuchAdapter { number, count } };
        adapters.into_iter().nth(number).ok_or(missing)
    }

    /// What it is, and its limits.
    pub fn info(&self) -> &AdapterInfo {
        &self.info
    }
}

fn kind(adapter: &wgpu::Adapter) -> AdapterKind {
    match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => AdapterKind::Discrete,
        wgpu::DeviceType::IntegratedGpu => AdapterKind::Integrated,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => AdapterKind::Other,
        wgpu::DeviceType::Cpu => AdapterKind::Software,
    }
}

fn describe(number: usize, adapter: &wgpu::Adapter) -> AdapterInfo {
    let info = adapter.get_info();
    let limits = adapter.limits();
    let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    let mut precisions = vec![Precision::F32];
    if cooperative_side(adapter).is_some() {
        precisions.push(Precision::F16);
    }
    AdapterInfo {
        number,
        kind: kind(adapter),
        backend: info.backend.to_str(),
        driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
        name: info.name,
        free_bytes: free_memory::of(adapter).map(size),
        largest_buffer_bytes: size(limits.max_buffer_size),
        largest_binding_bytes: size(limits.max_storage_buffer_binding_size),
        workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
        precisions,
    }
}

/// The side of the largest square cooperative matrix that multiplies f16 and sums in f32.
pub(crate) fn cooperative_side(adapter: &wgpu::Adapter) -> Option<u32> {
    let limits = adapter.limits();
    let has_room = limits.max_compute_workgroup_storage_size >= COOPERATIVE_WORKGROUP_BYTES
        && limits.max_compute_invocations_per_workgroup >= 4 * adapter.get_info().subgroup_max_size;
    if !has_room || !adapter.features().contains(COOPERATIVE_FEATURES) {
        return None;
    }
    let is_suitable = |matrix: &wgpu::CooperativeMatrixProperties| {
        matrix.ab_type == wgpu::CooperativeScalarType::F16
            && matrix.cr_type == wgpu::CooperativeScalarType::F32
            && [matrix.n_size, matrix.k_size] == [matrix.m_size; 2]
    };
    adapter.cooperative_matrix_properties().into_iter().filter(is_suitable).map(|matrix| matrix.m_size).max()
}
