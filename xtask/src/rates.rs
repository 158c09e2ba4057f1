//! The rates of packing, decoding, multiplying and optimizing, on the tensor that `tools/rates.py` uses.

use anyhow::Result;
use tightfit_optim4bit::{Adam, Precision, Settings};
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Code, Format, Grouping, Output, PackedTensor, Product, Scheme, Scratch, Symmetry, matmul};

use crate::measure::{median, normal_matrix, print_headings, timed};

/// The tensor is [SIDE, SIDE].
const SIDE: usize = 4096;
/// The number of rows that a product multiplies it with.
const ROWS: usize = 256;

/// The median rate at which `work` goes through the tensor, in millions of values a second.
fn rate<T, E: Into<anyhow::Error>>(mut work: impl FnMut() -> Result<T, E>) -> Result<f64> {
    let mut samples = [0.0; 11];
    for sample in &mut samples {
        // Freeing the result is part of the work.
        let (result, seconds) = timed(|| work().map(|value| drop(std::hint::black_box(value))));
        result.map_err(Into::into)?;
        *sample = seconds;
    }
    Ok((SIDE * SIDE) as f64 / 1e6 / median(&samples))
}

fn formats() -> Vec<Format> {
    let [nf4, fp4, int4, int8] = [Code::Nf4, Code::Fp4, Code::Int4, Code::Int8].map(Scheme::new);
    let affine_int4 = int4.with_symmetry(Symmetry::Affine);
    let schemes = [
        int8,
        int8.with_grouping(Grouping::Tensor),
        int8.with_symmetry(Symmetry::ZeroPoint),
        int8.with_symmetry(Symmetry::Affine).with_grouping(Grouping::Block(64)),
        nf4,
        nf4.with_double_quant(true),
        fp4.with_double_quant(true),
        int4.with_double_quant(true),
        int4.with_symmetry(Symmetry::ZeroPoint).with_double_quant(true),
        affine_int4,
        affine_int4.with_grouping(Grouping::Block(32)),
    ];
    [Format::F32, Format::F16, Format::Bf16].into_iter().chain(schemes.map(Format::from)).collect()
}

pub fn run() -> Result<()> {
    let weight = normal_matrix(SIDE, SIDE, 0);
    let mut buffer = vec![0.0; SIDE * SIDE];
    print_format_rates(&weight, &mut buffer)?;
    print_optimizer_rates(&weight, &mut buffer)
}

/// `buffer` has room for the values of `weight`.
fn print_format_rates(weight: &Array2<f32>, buffer: &mut [f32]) -> Result<()> {
    let x = normal_matrix(ROWS, SIDE, 1);
    let mut y = normal_matrix(ROWS, SIDE, 2);
    let scratch = &mut Scratch::default();
    print_headings(&["Format", "Bits", "Error", "Pack", "Decode", "Decode to a new array", "Forward", "Backward"]);
    for format in formats() {
        let packed = PackedTensor::pack(weight, format)?;
        let pack = rate(|| PackedTensor::pack(weight, format))?;
        let decode = rate(|| packed.decode_into(0, buffer))?;
        let decode_new = rate(|| anyhow::Ok(packed.to_array()))?;
        let mut gflops = |matrix| -> Result<f64> {
            let millions = rate(|| matmul(&[Product::new(x.view(), matrix)], Output::Set(y.view_mut()), scratch))?;
            // Each value of the tensor takes a multiplication and an addition for each row.
            Ok(millions / 1e3 * 2.0 * ROWS as f64)
        };
        let forward = gflops(packed.matrix().t())?;
        let backward = gflops(packed.matrix())?;
        let bits = packed.bits_per_weight();
        let error = 100.0 * packed.deviation(weight)?.relative;
        println!(
            "| {format} | {bits:.3} | {error:.2}% | {pack:.0} | {decode:.0} | {decode_new:.0} | {forward:.0} | \
             {backward:.0} |"
        );
    }
    println!("\nRates are in millions of values a second; products, of {ROWS} rows, are in GFLOP/s.\n");
    Ok(())
}

/// Times updates of `weights`, which has as many values as `gradient`.
fn print_optimizer_rates(gradient: &Array2<f32>, weights: &mut [f32]) -> Result<()> {
    print_headings(&["Moments", "Bytes a weight", "Step"]);
    let gradient = gradient.as_slice().expect("a new array is contiguous");
    let precisions = [
        ("32 bits", Precision::BITS_32),
        ("8 bits", Precision::BITS_8),
        ("4 bits", Precision::BITS_4),
        ("adaptive", Precision::ADAPTIVE),
    ];
    for (name, precision) in precisions {
        let mut adam = Adam::new(Settings::default().with_precision(precision).with_weight_decay(0.01))?;
        let handle = adam.add("weights", gradient.len())?;
        let step = rate(|| adam.step_tensor(handle, weights, gradient, 1.0))?;
        println!("| {name} | {:.3} | {step:.0} |", adam.state_bytes() as f64 / gradient.len() as f64);
    }
    Ok(())
}
