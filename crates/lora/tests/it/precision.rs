//! The frozen weight's products in a lower precision.

use tightfit_lora::ndarray::Array2;
use tightfit_lora::quant::{Code, Isa, Output, PackedTensor, Precision, Random, Scheme, Scratch};
use tightfit_lora::{Error, LoraLinear};
use tightfit_testkit::{assert_close, assert_error, assert_relative, matrix, max_difference};

use crate::adapter;

const ROWS: usize = 12;
const INPUTS: usize = 70;
const OUTPUTS: usize = 90;

/// What both passes give.
struct Results {
    y: Array2<f32>,
    dx: Array2<f32>,
    d_b: Array2<f32>,
}

fn run(is_dora: bool, dropout: f64, precision: Precision, isa: Isa) -> Result<Results, Error> {
    let weight = PackedTensor::pack(&matrix(OUTPUTS, INPUTS, 1), Scheme::new(Code::Nf4))?;
    let adapter = adapter(INPUTS, OUTPUTS, is_dora).with_dropout(dropout)?;
    let layer = LoraLinear::new(&weight, &adapter)?.with_precision(precision);
    let x = matrix(ROWS, INPUTS, 5);
    let dy = matrix(ROWS, OUTPUTS, 6);
    let mut y = Array2::zeros(dy.dim());
    let mut dx = Array2::zeros(x.dim());
    let mut saved = vec![0.0; layer.saved_len(ROWS)];
    let mut gradients = adapter.zero_gradients();
    let scratch = &mut Scratch::with_isa(2, isa);
    let set_dx = Some(Output::Set(dx.view_mut()));
    if dropout == 0.0 {
        layer.forward(x.view(), Output::Set(y.view_mut()), &mut saved, scratch)?;
        layer.backward(x.view(), dy.view(), set_dx, &mut saved, &mut gradients, scratch)?;
    } else {
        let keys = Vec::from_iter(0..ROWS as u64);
        let mut work = vec![0.0; x.len()];
        let mut layer = layer.with_dropout(Random::new(0), &keys, &mut work)?;
        layer.forward(x.view(), Output::Set(y.view_mut()), &mut saved, scratch)?;
        layer.backward(x.view(), dy.view(), set_dx, &mut saved, &mut gradients, scratch)?;
    }
    Ok(Results { y, dx, d_b: gradients.b().to_owned() })
}

#[test]
fn both_passes_round_the_frozen_products_and_leave_the_adapter_in_f32() {
    for isa in Isa::available() {
        for (is_dora, dropout) in [(false, 0.0), (false, 0.3), (true, 0.0), (true, 0.3)] {
            let exact = run(is_dora, dropout, Precision::F32, isa).unwrap();
            for precision in [Precision::Int8, Precision::Bf16] {
                let result = run(is_dora, dropout, precision, isa);
                if isa.require(precision).is_err() {
                    assert_error(result, &["bf16"]);
                    continue;
                }
                let rounded = result.unwrap();
                for (rounded, exact) in [(&rounded.y, &exact.y), (&rounded.dx, &exact.dx)] {
                    assert_relative(isa.name(), rounded, exact, 0.02);
                    assert!(max_difference(rounded, exact) > 1e-4);
                }
                assert_close(isa.name(), &rounded.d_b, &exact.d_b, 0.0);
            }
        }
    }
}
