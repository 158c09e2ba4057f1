//! The layers against candle's dense autograd.

use candle_core::{CudaDevice, DType, Device, Module, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use tightfit_candle::quant::{Code, Format, Precision, Scheme};
use tightfit_candle::{LoraConfig, PackedLinear, QloraLinear, pack};
use tightfit_testkit::{assert_close, assert_error, assert_relative, max_difference};

use crate::{builder, flat, random, variable};

const NF4: Scheme = Scheme::new(Code::Nf4);

fn dequantized(layer: &PackedLinear) -> Result<Tensor> {
    Tensor::from_iter(layer.weight().to_array(), &Device::Cpu)?.reshape(layer.weight().shape())
}

#[test]
fn every_gradient_matches_dense_autograd_on_the_dequantized_weight() -> Result<()> {
    for format in [NF4.with_double_quant(true).into(), Scheme::new(Code::Int8).into(), Format::Bf16] {
        for is_dora in [false, true] {
            for (rows, inputs, outputs) in [(1, 1, 1), (3, 37, 21), (50, 300, 70)] {
                check_gradients(format, is_dora, rows, inputs, outputs)?;
            }
        }
    }
    Ok(())
}

#[test]
fn int8_rounds_the_frozen_product_in_both_passes() -> Result<()> {
    let base = PackedLinear::new(pack(&random((70, 130), 1), NF4)?, None)?;
    let x = Var::from_tensor(&random((20, 130), 2))?;
    let dy = random((20, 70), 3);
    let run = |base: PackedLinear| -> Result<[Vec<f32>; 2]> {
        let y = QloraLinear::new(base, LoraConfig::new(4, 8.0), builder(&VarMap::new()))?.forward(&x)?;
        let gradients = (&y * &dy)?.sum_all()?.backward()?;
        Ok([flat(&y), flat(gradients.get(&x).unwrap())])
    };
    for (rounded, exact) in run(base.clone().with_precision(Precision::Int8)?)?.iter().zip(&run(base)?) {
        assert_relative("int8", rounded, exact, 0.02);
        assert!(max_difference(rounded, exact) > 1e-4);
    }
    Ok(())
}

fn check_gradients(format: Format, is_dora: bool, rows: usize, inputs: usize, outputs: usize) -> Result<()> {
    // The weight and the input are transposed, so that neither is contiguous.
    let bias = Var::from_tensor(&random(outputs, 1))?;
    let base = PackedLinear::new(pack(&random((inputs, outputs), 2).t()?, format)?, Some(bias.as_tensor().clone()))?;
    let source = Var::from_tensor(&random((inputs, rows, 2), 3))?;
    let x = source.permute((2, 1, 0))?; // [2, rows, inputs]

    let mut map = VarMap::new();
    let config = LoraConfig::new(4, 3.0).with_dora(is_dora).with_rank_stabilized(true);
    let layer = QloraLinear::new(base.clone(), config, builder(&map))?;
    assert_relative("a new adapter", &flat(&layer.forward(&x)?), &flat(&base.forward(&x)?), 1e-5);

    map.set_one("lora_B.weight", random((outputs, 4), 4))?;
    let update = (variable(&map, "lora_B.weight").matmul(&variable(&map, "lora_A.weight"))? * 1.5)?;
    let mut weight = (dequantized(&base)? + update)?; // [outputs, inputs]
    if is_dora {
        let lengths = weight.sqr()?.sum(1)?.sqrt()?.detach();
        let factors = variable(&map, "lora_magnitude_vector").div(&lengths)?;
        weight = weight.broadcast_mul(&factors.unsqueeze(1)?)?;
    }
    let y = layer.forward(&x)?;
    let expected_y = x.contiguous()?.broadcast_matmul(&weight.t()?)?.broadcast_add(&bias)?;
    assert_relative("y", &flat(&y), &flat(&expected_y), 1e-5);

    let backward = |y: Tensor| (y.t()? * random((2, outputs, rows), 5))?.sum_all()?.backward();
    let gradients = backward(y)?;
    let expected_gradients = backward(expected_y)?;
    for variable in map.all_vars().iter().chain([&source, &bias]) {
        let gradient = flat(gradients.get(variable).unwrap());
        let expected = flat(expected_gradients.get(variable).unwrap());
        assert_relative(&format!("{format}, {:?}", variable.dims()), &gradient, &expected, 1e-4);
    }
    Ok(())
}

#[test]
fn dropout_thins_the_adapters_input_alone() -> Result<()> {
    for is_dora in [false, true] {
        let base = PackedLinear::new(pack(&random((8, 1), 1), NF4)?, None)?;
        let mut map = VarMap::new();
        let layer = QloraLinear::new(base.clone(), LoraConfig::new(2, 4.0).with_dora(is_dora), builder(&map))?;
        map.set_one("lora_B.weight", random((8, 2), 2))?;

        // With one input, the adapter's whole effect on a row is either gone or doubled.
        let x = Tensor::ones((64, 1), DType::F32, &Device::Cpu)?;
        let effect = |y: Tensor| (y - base.forward(&x)?)?.to_vec2::<f32>();
        let doubled = Vec::from_iter(effect(layer.forward(&x)?)?[0].iter().map(|value| 2.0 * value));
        let rows = effect(layer.forward_with_dropout(&x, 0.5)?)?;
        let (gone, kept): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.iter().all(|value| value.abs() < 1e-6));
        assert!(!gone.is_empty());
        assert!(!kept.is_empty());
        for row in kept {
            assert_close("a kept row", row, &doubled, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn other_types_and_shapes_come_back_as_they_went_in() -> Result<()> {
    let weight = Tensor::new(&[[0f32, 0.0], [1.0, 2.0]], &Device::Cpu)?;
    let base = PackedLinear::new(pack(&weight, Format::F32)?, None)?;
    let layer = QloraLinear::new(base, LoraConfig::new(1, 1.0).with_dora(true), builder(&VarMap::new()))?;
    let y = layer.forward(&Tensor::ones(2, DType::BF16, &Device::Cpu)?)?;
    assert_eq!(y.dtype(), DType::BF16);
    assert_eq!(y.dims(), [2]);
    assert_eq!(flat(&y), [0.0, 3.0]);
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused_by_name() -> Result<()> {
    let weight = || pack(&random((4, 6), 1), NF4);
    let base = PackedLinear::new(weight()?, None)?;
    let on_gpu = VarBuilder::zeros(DType::F32, &Device::Cuda(CudaDevice));
    assert_error(QloraLinear::new(base.clone(), LoraConfig::new(2, 2.0), on_gpu), &["CUDA", "CPU only"]);
    assert_error(QloraLinear::new(base.clone(), LoraConfig::new(0, 1.0), builder(&VarMap::new())), &["rank"]);
    assert_error(base.forward(&random((3, 4), 1)), &["[3, 4]", "[.., 6]"]);
    assert_error(PackedLinear::new(weight()?, Some(random(6, 1))), &["bias", "4 outputs"]);
    assert_error(PackedLinear::new(pack(&random(6, 1), NF4)?, None), &["matrix"]);
    assert_error(pack(&Tensor::new(&[1.0, f32::NAN], &Device::Cpu)?, NF4), &["[1]", "NaN"]);
    Ok(())
}
