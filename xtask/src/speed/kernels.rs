//! The speed of the NF4 matrix product on 4096×4096 weights.

use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use tightfit_quant_core::{Code, Isa, Matrix, Output, PackedTensor, Precision, Product, Scheme, Scratch, matmul};

use super::machine;
use crate::measure::{median, normal_matrix, print_headings, ratio, timed};
use crate::peers;

const SIDE: usize = 4096;
const SAMPLES: usize = 41;

/// The medians of a product's samples.
struct Speed {
    gflops: f64,
    share_of_peak: f64,
}

pub fn run(with_peers: bool) -> Result<()> {
    // Without the peers, these have no figures, and their columns stay empty.
    let python = if with_peers { peers::json(&mut peers::python("rates.py")?)? } else { Value::Null };
    let gemm = if with_peers { time_gemm_crate()? } else { Value::Null };
    let weight = PackedTensor::pack(&normal_matrix(SIDE, SIDE, 0), Scheme::new(Code::Nf4).with_double_quant(true))?;
    let scratch = &mut Scratch::default();

    let peers = ["bitsandbytes", "PyTorch, f32", "gemm, f32"];
    print_headings(&[["NF4 product", "Rows", "Precision", "GOP/s", "Of its peak"].as_slice(), &peers].concat());
    for (direction, matrix) in [("forward", weight.matrix().t()), ("backward", weight.matrix())] {
        for (rows, precision) in [1, 16, 256].into_iter().flat_map(in_each_precision) {
            let ours = time_product(matrix, rows, precision, scratch)?;
            let peer_cell = |gflops: &Value| match gflops.as_f64() {
                Some(theirs) => format!("{theirs:.1}; {}", ratio(ours.gflops / theirs)),
                None => String::new(),
            };
            // The script times only the forward product.
            let python = if direction == "forward" { &python } else { &Value::Null };
            let peer_cells = [
                peer_cell(&python[format!("nf4_matmul_{rows}_gflops")]),
                peer_cell(&python[format!("f32_matmul_{rows}_gflops")]),
                peer_cell(&gemm[format!("{direction}_{rows}")]),
            ];
            let percent = 100.0 * ours.share_of_peak;
            let peer_cells = peer_cells.join(" | ");
            println!("| {direction} | {rows} | {precision} | {:.0} | {percent:.0}% | {peer_cells} |", ours.gflops);
        }
    }
    Ok(())
}

fn in_each_precision(rows: usize) -> impl Iterator<Item = (usize, Precision)> {
    Isa::current().precisions().map(move |precision| (rows, precision))
}

/// Times y [rows, SIDE] = x [rows, SIDE] · `matrix` [SIDE, SIDE].
fn time_product(matrix: Matrix<'_>, rows: usize, precision: Precision, scratch: &mut Scratch) -> Result<Speed> {
    let x = normal_matrix(rows, SIDE, 1);
    let mut y = normal_matrix(rows, SIDE, 2);
    let product = [Product::new(x.view(), matrix).with_precision(precision)];
    let mut rates = Vec::new();
    let mut shares = Vec::new();
    for _ in 0..SAMPLES {
        let (result, seconds) = timed(|| matmul(&product, Output::Set(y.view_mut()), scratch));
        result?;
        let gflops = (2 * rows * SIDE * SIDE) as f64 / 1e9 / seconds;
        rates.push(gflops);
        // The peak is measured beside each sample, as a shared machine's speed drifts.
        shares.push(gflops / machine::peak(precision));
    }
    Ok(Speed { gflops: median(&rates), share_of_peak: median(&shares) })
}

fn time_gemm_crate() -> Result<Value> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    peers::json(cargo.args(["run", "--quiet", "--release", "--package", "gemm-peer"]).current_dir(peers::repository()))
}
