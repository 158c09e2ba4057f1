//! The optimizer against candle's own AdamW, and the steps that it refuses.

use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{DType, Module, Result, Tensor, Var};
use candle_nn::{AdamW, LayerNorm, Optimizer, ParamsAdamW, VarMap, ops};
use tightfit_candle::optim4bit::{Precision, Settings};
use tightfit_candle::quant::Format;
use tightfit_candle::{AdamW4bit, LoraConfig, PackedLinear, QloraLinear, pack};
use tightfit_testkit::{assert_close, assert_error};

use crate::{builder, flat, random, variable};

/// Makes twelve new variables, which have the same values at every call.
fn variables(dtype: DType) -> Vec<Var> {
    (0..12).map(|seed| Var::from_tensor(&random((64, 80), seed).to_dtype(dtype).unwrap()).unwrap()).collect()
}

/// The gradients of the sum of squares. They come through a transposition, so that they are not contiguous.
fn gradients(variables: &[Var]) -> Result<GradStore> {
    let mut sums = Vec::new();
    for variable in variables {
        sums.push(variable.t()?.to_dtype(DType::F32)?.sqr()?.sum_all()?);
    }
    Tensor::stack(&sums, 0)?.sum_all()?.backward()
}

fn values(variables: &[Var]) -> Vec<f32> {
    variables.iter().flat_map(|variable| flat(variable)).collect()
}

/// Takes these steps at a falling learning rate, and returns the variables' values.
fn train(optimizer: &mut impl Optimizer, variables: &[Var], steps: Range<usize>) -> Result<Vec<f32>> {
    for step in steps {
        optimizer.set_learning_rate(0.01 / (1 + step) as f64);
        optimizer.step(&gradients(variables)?)?;
    }
    Ok(values(variables))
}

fn distance(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(one, other)| (one - other).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn it_takes_candles_steps() -> Result<()> {
    let theirs = variables(DType::F32);
    let start = values(&theirs);
    let config = ParamsAdamW { weight_decay: 0.3, beta1: 0.8, ..Default::default() };
    let expected = train(&mut AdamW::new(theirs.clone(), config.clone())?, &theirs, 0..6)?;

    let exact = variables(DType::F32);
    let names = (0..exact.len()).map(|number| number.to_string());
    let settings = Settings::default().with_weight_decay(0.3).with_betas(0.8, 0.999).with_precision(Precision::BITS_32);
    let mut optimizer = AdamW4bit::with_settings(names.zip(exact.clone()), settings)?;
    assert_close("32 bits", &train(&mut optimizer, &exact, 0..6)?, &expected, 1e-6);

    let packed = variables(DType::F32);
    let mut optimizer = AdamW4bit::new(packed.clone(), config)?;
    let end = train(&mut optimizer, &packed, 0..6)?;
    assert!(distance(&end, &expected) < 0.25 * distance(&start, &expected));
    assert!(optimizer.state_bytes() as f64 <= 1.1 * start.len() as f64);
    Ok(())
}

#[test]
fn saved_state_goes_on_bit_for_bit_whatever_the_order_of_the_variables() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("state");
        let unbroken = variables(dtype);
        let mut first = AdamW4bit::new(unbroken.clone(), Default::default())?;
        train(&mut first, &unbroken, 0..3)?;
        first.save(&path)?;

        let resumed = variables(dtype);
        for (from, to) in unbroken.iter().zip(&resumed) {
            to.set(from)?;
        }
        let mut second = AdamW4bit::new(resumed.iter().rev().cloned().collect(), Default::default())?;
        second.load(&path)?;
        assert_eq!(second.learning_rate(), first.learning_rate());
        assert!(train(&mut first, &unbroken, 3..6)? == train(&mut second, &resumed, 3..6)?);

        let mut with_one_fewer = AdamW4bit::new(unbroken[1..].into(), Default::default())?;
        assert_error(with_one_fewer.load(&path), &["5120 values", "variable 11"]);
    }
    Ok(())
}

#[test]
fn a_bad_step_changes_nothing() -> Result<()> {
    let all = variables(DType::F32);
    let mut optimizer = AdamW4bit::new(all.clone(), Default::default())?.with_optional(&all[..1]);
    let before = values(&all);
    let mut store = gradients(&all[1..])?;
    assert_eq!(optimizer.without_gradient(&store), ["variable 0"]);
    store.insert(&all[9], (all[9].ones_like()? * f64::INFINITY)?);
    assert_error(optimizer.step(&store), &["`variable 9`", "infinity"]);
    store.insert(&all[9], (all[9].ones_like()? * 1e20)?);
    assert_error(optimizer.step(&store), &["Clip"]);
    optimizer.set_learning_rate(f64::NAN);
    assert_error(optimizer.step_clipped(&store, 1.0), &["learning rate"]);
    assert!(values(&all) == before);

    // Clipping makes the huge gradient usable, and its 5,120 values give nearly all of the norm.
    optimizer.set_learning_rate(0.1);
    let norm = optimizer.step_clipped(&store, 1.0)?;
    assert!((norm / 1e20 / 5120f64.sqrt() - 1.0).abs() < 1e-6);
    Ok(())
}

#[test]
fn a_variable_that_cannot_be_trained_is_refused() {
    assert_error(AdamW4bit::new(variables(DType::F16), Default::default()), &["F16", "F32 or BF16"]);
    let repeated = vec![variables(DType::F32).remove(0); 2];
    assert_error(AdamW4bit::new(repeated, Default::default()), &["twice"]);
}

#[test]
fn an_adapter_that_gets_no_gradient_is_an_error() -> Result<()> {
    let map = VarMap::new();
    let layer = |name| {
        let base = PackedLinear::new(pack(&random((8, 8), 1), Format::F32)?, None)?;
        QloraLinear::new(base, LoraConfig::new(2, 4.0), builder(&map).pp(name))
    };
    let first = layer("first")?;
    let second = layer("second")?;
    let hidden = first.forward(&random((3, 8), 2))?;
    let loss = |normed: Tensor| second.forward(&normed)?.sqr()?.sum_all();
    let mut optimizer = AdamW4bit::from_var_map(&map, Settings::default())?;
    let all = map.all_vars();
    let before = values(&all);

    let weight = random(8, 3);
    let bias = random(8, 4);
    let fused = LayerNorm::new(weight.clone(), bias.clone(), 1e-5).forward(&hidden)?;
    let refusal = optimizer.backward_step(&loss(fused)?);
    assert_error(refusal, &["`first.lora_A.weight` and 1 more", "no gradient", "layer_norm_slow"]);
    assert!(values(&all) == before);

    optimizer.backward_step(&loss(ops::layer_norm_slow(&hidden, &weight, &bias, 1e-5)?)?)?;
    assert!(flat(&variable(&map, "first.lora_B.weight")).iter().all(|&value| value != 0.0));
    Ok(())
}
