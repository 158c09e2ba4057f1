//! The NF4 product on 4096×4096 weights.

use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Code, Output, PackedTensor, Product, Random, Scheme, Scratch, matmul};

use super::{machine, median, ratio, seconds};
use crate::peers;

const SIDE: usize = 4096;

fn normal(rows: usize, seed: u64) -> Array2<f32> {
    Array2::from_shape_fn((rows, SIDE), |(row, column)| Random::new(seed).normal((row * SIDE + column) as u64))
}

fn gemm_crate() -> Result<Value> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    peers::json(cargo.args(["run", "--quiet", "--release", "--package", "gemm-peer"]).current_dir(peers::repository()))
}

pub fn run(with_peers: bool) -> Result<()> {
    let (python, gemm) =
        if with_peers { (peers::json(&mut peers::python("rates.py")?)?, gemm_crate()?) } else { Default::default() };
    let (weight, scratch) = (
        PackedTensor::pack(&normal(SIDE, 0), Scheme::new(Code::Nf4).with_double_quant(true))?,
        &mut Scratch::default(),
    );
    println!(
        "| NF4 product | Rows | GFLOP/s | Of the peak | bitsandbytes | PyTorch, f32 | gemm, f32 |\n|---|---|---|---|---|---|---|"
    );
    for (direction, rhs) in [("forward", weight.matrix().t()), ("backward", weight.matrix())] {
        for rows in [1, 16, 256] {
            let (x, mut y, mut samples) = (normal(rows, 1), normal(rows, 2), Vec::new());
            // The peak is taken beside each sample, as a shared machine's speed drifts.
            for _ in 0..41 {
                let mut result = Ok(());
                let time =
                    seconds(|| result = matmul(&[Product::new(x.view(), rhs)], Output::Set(y.view_mut()), scratch));
                samples.push(result.map(|()| ((2 * rows * SIDE * SIDE) as f64 / 1e9 / time, machine::peak()))?);
            }
            let (ours, share) =
                (median(samples.iter().map(|(rate, _)| *rate)), median(samples.iter().map(|(rate, peak)| rate / peak)));
            let in_python =
                |kind| python[format!("{kind}_matmul_{rows}_gflops")].as_f64().filter(|_| direction == "forward");
            let theirs = [in_python("nf4"), in_python("f32"), gemm[format!("{direction}_{rows}")].as_f64()];
            let theirs = theirs.map(|theirs| {
                theirs.map(|theirs| format!("{theirs:.1}; {}", ratio(ours / theirs))).unwrap_or_default()
            });
            println!("| {direction} | {rows} | {ours:.0} | {:.0}% | {} |", 100.0 * share, theirs.join(" | "));
        }
    }
    Ok(())
}
