//! Measuring how fast this machine multiplies.

use std::time::{Duration, Instant};

use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Format, Isa, Output, PackedTensor, Precision, Product, Scratch, matmul};

use crate::Error;
use crate::runner::device::ChosenGpu;

/// From this many rows on, a product runs at its full speed.
const MOST_ROWS: usize = 256;
const FEWEST_PRODUCTS: usize = 3;
/// As a code, a float or a scale, this byte stands for a number of an ordinary size. Tiny ones can be slow.
const FILLER: u8 = 0x3c;

/// A product that stands for those of a job.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Sample {
    rows: usize,
    inputs: usize,
    outputs: usize,
    format: Format,
    precision: Precision,
}

impl Sample {
    /// Training spreads each weight over many tokens, so neither their format nor their number matters much.
    pub fn of_training(tokens_per_pass: usize, precision: Precision) -> Self {
        let outputs = 1024 * rayon::current_num_threads().div_ceil(2);
        Self { rows: tokens_per_pass.clamp(1, MOST_ROWS), inputs: 512, outputs, format: Format::Bf16, precision }
    }

    /// Generation waits for its weights, so the sample must not fit in the CPU's caches unless all `weights` do.
    pub fn of_generation(answers: usize, weights: usize, format: Format, precision: Precision) -> Self {
        let inputs = 4096;
        let outputs = (weights / inputs).clamp(64, 8192);
        Self { rows: answers.min(MOST_ROWS), inputs, outputs, format, precision }
    }
}

/// The multiply-adds a second of a GPU, or of the current rayon pool. Each kind of product is measured only once.
pub struct ProductRates {
    measuring_time: Duration,
    known: Vec<(Sample, f64)>,
    /// A GPU was timed when it was first opened, and that stands for every product.
    on_gpu: Option<f64>,
}

impl ProductRates {
    pub fn new(measuring_time: Duration, gpu: Option<&ChosenGpu>) -> Self {
        Self { measuring_time, known: Vec::new(), on_gpu: gpu.map(|gpu| gpu.product_rate) }
    }

    pub(super) fn of(&mut self, sample: Sample) -> Result<f64, Error> {
        let measured = self.known.iter().find(|(known, _)| *known == sample).map(|&(_, rate)| rate);
        if let Some(rate) = self.on_gpu.or(measured) {
            return Ok(rate);
        }
        let rate = measure(sample, self.measuring_time)?;
        self.known.push((sample, rate));
        Ok(rate)
    }
}

fn measure(sample: Sample, time: Duration) -> Result<f64, Error> {
    let Sample { rows, inputs, outputs, format, precision } = sample;
    // A plan for another machine may have a precision that this one lacks.
    let precision = if Isa::current().require(precision).is_ok() { precision } else { Precision::F32 };
    let mut weight = PackedTensor::blank(&[outputs, inputs], format, 0)?;
    weight.parts_mut().for_each(|part| part.fill(FILLER));
    let x = Array2::ones((rows, inputs));
    let mut y = Array2::zeros((rows, outputs));
    let mut scratch = Scratch::new(rayon::current_num_threads());
    let mut multiply = || {
        let product = Product::new(x.view(), weight.matrix().t()).with_precision(precision);
        matmul(&[product], Output::Set(y.view_mut()), &mut scratch)
    };

    let started = Instant::now();
    let mut times = Vec::new();
    while times.len() < FEWEST_PRODUCTS || started.elapsed() < time {
        let product_started = Instant::now();
        multiply()?;
        times.push(product_started.elapsed());
    }
    // The median passes over the first product, which wakes the threads, and any that another program interrupted.
    times.sort_unstable();
    Ok((rows * inputs * outputs) as f64 / times[times.len() / 2].as_secs_f64())
}
