//! A GPU's own limits, and each kernel and a whole step against them.

use anyhow::Result;
use tightfit_gpu::internal::{KernelRate, Peaks};
use tightfit_gpu::{Adapter, AdapterKind, Gpu};
use tightfit_model::Outline;
use tightfit_quant_core::Precision;

use super::rounds::run_in_rounds;
use super::training::{our_run, training_data};
use super::{MODEL, Options, Part};
use crate::measure::{median, print_headings};

pub fn run(number: usize, options: &Options) -> Result<()> {
    let mut gpu = Gpu::open(&Adapter::numbered(number)?)?;
    let info = gpu.info().clone();
    let peaks = gpu.peaks()?;
    println!("{} ({}, {} on {})", info.name, info.kind, info.driver, info.backend);
    println!("Peak in f32: {:.0} GOP/s. Memory: {:.0} GB/s.\n", peaks.operations / 1e9, peaks.bytes / 1e9);

    if options.only.is_none_or(|only| only == Part::Kernels) {
        // Software would take minutes on a real model's width.
        let width = if info.kind == AdapterKind::Software { 1024 } else { 4096 };
        print_headings(&[&format!("512 tokens, {width} wide"), "ms", "Rate", "Of the peak"]);
        for rate in [gpu.product_rates(width)?, gpu.layer_rates(width)?].concat() {
            print_kernel(&rate, peaks);
        }
    }
    for note in gpu.take_notes() {
        println!("{note}");
    }
    drop(gpu);
    if options.only.is_none_or(|only| only == Part::Training) {
        time_steps(number, &info.precisions, peaks, options)?;
    }
    Ok(())
}

fn print_kernel(rate: &KernelRate, peaks: Peaks) {
    let (amount, peak, unit) = match rate.operations {
        Some(operations) => (operations, peaks.operations, "GOP/s"),
        None => (rate.bytes.unwrap_or(f64::NAN), peaks.bytes, "GB/s"),
    };
    let a_second = amount / rate.seconds;
    println!(
        "| {} | {:.2} | {:.1} {unit} | {:.0}% |",
        rate.name,
        1e3 * rate.seconds,
        a_second / 1e9,
        100.0 * a_second / peak
    );
}

/// Times QLoRA in each precision, and then with its layers streamed.
fn time_steps(number: usize, precisions: &[Precision], peaks: Peaks, options: &Options) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let data = training_data(options, folder.path())?;
    let mut runs: Vec<String> = precisions.iter().map(|precision| format!("--precision {precision}")).collect();
    runs.push("--precision f32 --streaming on".into());
    let command = |flags| {
        our_run(MODEL.as_ref(), &format!("--method qlora --device {number} {flags}"), options, &data, folder.path())
    };
    let results = run_in_rounds(options.rounds, &mut runs.iter().map(command).collect::<Result<Vec<_>>>()?)?;

    // A token takes a multiply-add with each weight, forward and backward. Attention and the adapters are left out.
    let outline = Outline::parse("SmolLM2-135M")?.expect("it is built in");
    let operations_of_a_token = 4.0 * outline.parameters() as f64;
    println!();
    print_headings(&[
        "QLoRA step",
        "Tokens/s",
        "Of the f32 peak",
        "GPU, MB",
        "Dispatches",
        "Submissions",
        "Up, MB",
        "Down, kB",
    ]);
    for (flags, results) in runs.iter().zip(results) {
        let figure = |pointer| results.numbers(pointer).map(|numbers| median(&numbers));
        let rate = figure("/tokens_per_second")?;
        println!(
            "| `{flags}` | {rate:.0} | {:.0}% | {:.0} | {} | {} | {:.1} | {:.1} |",
            100.0 * rate * operations_of_a_token / peaks.operations,
            figure("/peak_gpu_bytes")? / 1e6,
            figure("/gpu_step/dispatches")?,
            figure("/gpu_step/submissions")?,
            figure("/gpu_step/uploaded_bytes")? / 1e6,
            figure("/gpu_step/downloaded_bytes")? / 1e3,
        );
    }
    Ok(())
}
