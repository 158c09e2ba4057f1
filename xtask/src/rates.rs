//! Kernel rates, on the tensor that `tools/rates.py` uses. Each figure is a median.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use tightfit_optim4bit::{Adam, Precision, Settings};
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{
    Code, Format, Grouping, Output, PackedTensor, Product, Random, Scheme, Scratch, Symmetry, matmul,
};

const SIDE: usize = 4096;
const ROWS: usize = 256;

/// Millions of the tensor's values a second.
fn rate<T, E: Into<anyhow::Error>>(mut work: impl FnMut() -> Result<T, E>) -> Result<f64> {
    let mut seconds = [0.0; 11];
    for time in &mut seconds {
        let started = Instant::now();
        black_box(work().map_err(Into::into)?);
        *time = started.elapsed().as_secs_f64();
    }
    Ok((SIDE * SIDE) as f64 / 1e6 / crate::speed::median(seconds))
}

fn formats() -> Vec<Format> {
    let [nf4, fp4, int4, int8] = [Code::Nf4, Code::Fp4, Code::Int4, Code::Int8].map(Scheme::new);
    let (affine, blocks) = (int4.with_symmetry(Symmetry::Affine), Grouping::Block(64));
    let schemes = [
        int8,
        int8.with_grouping(Grouping::Tensor),
        int8.with_symmetry(Symmetry::ZeroPoint),
        int8.with_symmetry(Symmetry::Affine).with_grouping(blocks),
        nf4,
        nf4.with_double_quant(true),
        fp4.with_double_quant(true),
        int4.with_double_quant(true),
        int4.with_symmetry(Symmetry::ZeroPoint).with_double_quant(true),
        affine,
        affine.with_grouping(Grouping::Block(32)),
    ];
    [Format::F32, Format::F16, Format::Bf16].into_iter().chain(schemes.map(Format::from)).collect()
}

pub fn run() -> Result<()> {
    let normal = |rows, seed| {
        Array2::from_shape_fn((rows, SIDE), |(row, column)| Random::new(seed).normal((row * SIDE + column) as u64))
    };
    let (weight, x, mut y, mut buffer) = (normal(SIDE, 0), normal(ROWS, 1), normal(ROWS, 2), vec![0.0; SIDE * SIDE]);
    let scratch = &mut Scratch::default();
    println!(
        "| Format | Bits | Error | Pack | Decode | Decode to a new array | Forward | Backward |\n|---|---|---|---|---|---|---|---|"
    );
    for format in formats() {
        let packed = PackedTensor::pack(&weight, format)?;
        let (pack, decode) =
            (rate(|| PackedTensor::pack(&weight, format))?, rate(|| packed.decode_into(0, &mut buffer))?);
        let fresh = rate(|| anyhow::Ok(packed.to_array()))?;
        let mut gflops = |rhs| {
            anyhow::Ok(
                rate(|| matmul(&[Product::new(x.view(), rhs)], Output::Set(y.view_mut()), scratch))?
                    * 2e-3
                    * ROWS as f64,
            )
        };
        let (forward, backward) = (gflops(packed.matrix().t())?, gflops(packed.matrix())?);
        let (bits, error) = (packed.bits_per_weight(), 100.0 * packed.deviation(&weight)?.relative);
        println!(
            "| {format} | {bits:.3} | {error:.2}% | {pack:.0} | {decode:.0} | {fresh:.0} | {forward:.0} | {backward:.0} |"
        );
    }
    println!("\nRates are in millions of values a second; products, of {ROWS} rows, are in GFLOP/s.\n");

    println!("| Moments | Bytes a weight | Step |\n|---|---|---|");
    let gradient = weight.as_slice().expect("a new array is contiguous");
    let precisions = [
        ("32 bits", Precision::BITS_32),
        ("8 bits", Precision::BITS_8),
        ("4 bits", Precision::BITS_4),
        ("adaptive", Precision::ADAPTIVE),
    ];
    for (name, precision) in precisions {
        let mut adam = Adam::new(Settings::default().with_precision(precision).with_weight_decay(0.01))?;
        let handle = adam.add("weights", gradient.len())?;
        let step = rate(|| adam.step_tensor(handle, &mut buffer, gradient, 1.0))?;
        println!("| {name} | {:.3} | {step:.0} |", adam.state_bytes() as f64 / gradient.len() as f64);
    }
    Ok(())
}
