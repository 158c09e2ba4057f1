//! What goes wrong gives an error, and never a panic.

use tightfit_gpu::Adapter;
use tightfit_quant_core::{Format, Precision};
use tightfit_testbed::model::{Model, batch, go_on, rows, training_capacity};
use tightfit_testkit::{assert_error, matrix};
use tightfit_transformer::internal::{NextTokenLoss, StoreMoments, Train};

use crate::Rig;

#[test]
fn misuse_is_refused_and_leaves_the_gpu_usable() {
    let Some(rig) = Rig::find() else { return };
    assert_error(Adapter::numbered(99), &["no GPU number 99"]);
    let mut gpu = rig.open();
    let x = gpu.upload_array(&(matrix(3, 5, 0) * 1e6)).unwrap();
    let mut y = gpu.zeros(&[3, 3]).unwrap();
    let mut wrong = gpu.zeros(&[3, 4]).unwrap();
    assert_error(gpu.forward(&x, &x, &mut wrong, Precision::F32), &["the output"]);
    assert_error(gpu.forward(&x, &x, &mut y, Precision::Int8), &["no int8", "f32"]);
    assert_error(gpu.forward(&x, &x, &mut y, Precision::F16), &["no f16"]);
    assert_error(gpu.convert(&x, Format::F16), &["too large"]);
    assert_error(gpu.zeros(&[1 << 20, 1 << 20]), &["a tensor", "limit"]);
    assert_error(gpu.zeros(&[1, 1 << 28]), &["a tensor", "limit"]);
    assert_error(rig.open().download(&x), &["another GPU"]);
    gpu.forward(&x, &x, &mut y, Precision::F32).unwrap();
    assert!(gpu.download_array(&y).unwrap()[[0, 0]] > 0.0);
}

#[test]
fn empty_tensors_work() {
    let Some(rig) = Rig::find() else { return };
    let mut gpu = rig.open();
    let x = gpu.zeros(&[2, 0]).unwrap();
    let mut y = gpu.upload_array(&matrix(2, 2, 0)).unwrap();
    gpu.forward(&x, &x, &mut y, Precision::F32).unwrap();
    assert_eq!(gpu.download_array(&y).unwrap().as_slice().unwrap(), [0.0; 4]);
    let halves = gpu.convert(&x, Format::Bf16).unwrap();
    assert_eq!(gpu.download(&halves).unwrap().shape(), [2, 0]);
}

#[test]
fn a_lost_gpu_fails_every_step_and_every_save() {
    let Some(rig) = Rig::find() else { return };
    let model = Model::new("llama").with_lora();
    let mut decoder = rig.decoder(&model, training_capacity(1, 0));
    let mut objective = NextTokenLoss::new(1);
    decoder.accumulate(&[batch(&rows())], &mut objective, &mut go_on).unwrap();
    decoder.device_mut().gpu().lose();
    assert_error(decoder.finish(&mut objective), &["was lost", "checkpoint"]);
    assert_error(decoder.accumulate(&[batch(&rows())], &mut objective, &mut go_on), &["was lost"]);
    assert_error(decoder.device_mut().download_parameters(), &["was lost"]);
    assert_error(decoder.device_mut().write_moments(&mut Vec::new()), &["was lost"]);
    assert_error(decoder.allocate(training_capacity(1, 1)), &["was lost"]);
}
