//! `tightfit devices`.

use anyhow::Result;
use serde::Serialize;
use tightfit_trainer::GpuInfo;
use tightfit_trainer::internal::bytes;

use super::Console;

#[derive(Serialize)]
struct Devices {
    devices: Vec<GpuInfo>,
}

pub fn run(console: &Console<'_>) -> Result<()> {
    console.print(&Devices { devices: console.runner().devices() }, |Devices { devices }| {
        if devices.is_empty() {
            return "No GPU was found. If this machine has one, install its driver for Vulkan, Metal or DirectX 12."
                .into();
        }
        let descriptions: Vec<String> = devices.iter().map(description).collect();
        format!("{}\n\nChoose one with --device and its number.", descriptions.join("\n\n"))
    })
}

fn description(gpu: &GpuInfo) -> String {
    let free = gpu.free_bytes.map_or("its driver does not say what is".into(), bytes);
    let shared = if gpu.shares_memory { ", shared with the machine's own" } else { "" };
    let precisions: Vec<String> = gpu.precisions.iter().map(ToString::to_string).collect();
    [
        format!("{}  {} ({})", gpu.number, gpu.name, gpu.kind),
        format!("   Driver      {}, on {}", gpu.driver, gpu.backend),
        format!("   Memory      {free} free{shared}"),
        format!(
            "   Limits      {} a buffer, {} a binding, {} a workgroup",
            bytes(gpu.largest_buffer_bytes),
            bytes(gpu.largest_binding_bytes),
            bytes(gpu.workgroup_bytes)
        ),
        format!("   Precisions  {}", precisions.join(", ")),
    ]
    .join("\n")
}
