//! Compiled kernels and bind groups. Each is made when it is first needed, and then kept.

use rustc_hash::FxHashMap;

use super::Gpu;
use super::call::{Call, NUMBER_BYTES, Scalar};
use super::memory::{BufferId, Window};

/// With the list, these are the eight storage buffers that every adapter allows a kernel.
const MOST_OPERANDS: usize = 7;

pub(super) struct Pipelines {
    /// The layout for each number of operands.
    layouts: Vec<wgpu::BindGroupLayout>,
    compiled: FxHashMap<(&'static str, Vec<Scalar>), wgpu::ComputePipeline>,
    bind_groups: FxHashMap<Vec<Window>, wgpu::BindGroup>,
}

impl Pipelines {
    pub fn new(device: &wgpu::Device) -> Self {
        let layouts = (0..=MOST_OPERANDS).map(|operands| layout(device, operands)).collect();
        Self { layouts, compiled: FxHashMap::default(), bind_groups: FxHashMap::default() }
    }

    /// Drops the bind groups that would keep these buffers alive.
    pub fn forget_bind_groups(&mut self, buffers: &[BufferId]) {
        self.bind_groups.retain(|windows, _| windows.iter().all(|window| !buffers.contains(&window.buffer)));
    }
}

/// The numbers, the list, and then the operands. Those are all writable, as wgpu does not let a kernel have one buffer
/// both ways, and a heap's matrices share their buffers.
fn layout(device: &wgpu::Device, operands: usize) -> wgpu::BindGroupLayout {
    let entry = |binding: usize| {
        let ty = match binding {
            0 => wgpu::BufferBindingType::Uniform,
            _ => wgpu::BufferBindingType::Storage { read_only: binding == 1 },
        };
        wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: binding == 0, min_binding_size: None },
            count: None,
        }
    };
    let entries: Vec<_> = (0..2 + operands).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
}

impl Gpu {
    pub(super) fn pipeline(&mut self, call: &Call) -> wgpu::ComputePipeline {
        let key = (call.kernel.name, call.constants.iter().map(|&(_, value)| value).collect());
        let Pipelines { layouts, compiled, .. } = &mut self.pipelines;
        let pipeline = compiled.entry(key).or_insert_with(|| {
            self.counters.pipelines += 1;
            compile(&self.device, call, &layouts[call.operands.len()])
        });
        pipeline.clone()
    }

    pub(super) fn bind_group(&mut self, windows: Vec<Window>) -> wgpu::BindGroup {
        let Pipelines { layouts, bind_groups, .. } = &mut self.pipelines;
        let bind_group = bind_groups.entry(windows).or_insert_with_key(|windows| {
            self.counters.bind_groups += 1;
            let binding = |buffer, offset: usize, len: usize| {
                let size = wgpu::BufferSize::new(len as u64);
                wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: offset as u64, size })
            };
            let arguments = &self.queue.argument_buffer;
            let operands =
                windows.iter().map(|window| binding(self.buffers.get(window.buffer), window.start, window.len));
            let resources =
                [binding(arguments, 0, NUMBER_BYTES), arguments.as_entire_binding()].into_iter().chain(operands);
            let entries: Vec<_> =
                resources.zip(0..).map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource }).collect();
            let layout = &layouts[windows.len()];
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        bind_group.clone()
    }
}

#[allow(unsafe_code)]
fn compile(device: &wgpu::Device, call: &Call, layout: &wgpu::BindGroupLayout) -> wgpu::ComputePipeline {
    let label = Some(call.kernel.name);
    let source = wgpu::ShaderSource::Wgsl(call.source().expect("a string takes any text").into());
    let checks = wgpu::ShaderRuntimeChecks {
        // A counter in every loop would keep drivers from unrolling those over a tile's registers.
        force_loop_bounding: false,
        // Clamping each index adds a fifth to a product's inner loop, and splits its wide loads from workgroup memory.
        bounds_checks: device.adapter_info().backend != wgpu::Backend::Vulkan,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    // SAFETY: every loop of our kernels counts to a size that the host gives, and so ends. On Vulkan, wgpu has the device itself
    // keep accesses within their buffers, and every other array is indexed by thread numbers and counters that constants bound.
    let module = unsafe { device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks) };
    let layouts = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(layout)], immediate_size: 0 };
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&device.create_pipeline_layout(&layouts)),
        module: &module,
        entry_point: Some("main"),
        // Every kernel writes its workgroup memory before it reads it.
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    })
}
