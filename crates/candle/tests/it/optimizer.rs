use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, LayerNorm, Optimizer, ParamsAdamW, VarBuilder, VarMap, ops};
use tightfit_candle::optim4bit::{Precision, Settings};
use tightfit_candle::quant::Format;
use tightfit_candle::{AdamW4bit, LoraConfig, PackedLinear, QloraLinear, pack};
use tightfit_testkit::{assert_close, assert_error};

use crate::{flat, random};

fn variables(dtype: DType) -> Vec<Var> {
    (0..12).map(|seed| Var::from_tensor(&random((64, 80), seed).to_dtype(dtype).unwrap()).unwrap()).collect()
}

/// Through a transposition, so that they are not contiguous.
fn gradients(variables: &[Var]) -> Result<GradStore> {
    let square = |variable: &Var| variable.t()?.to_dtype(DType::F32)?.sqr()?.sum_all();
    Tensor::stack(&variables.iter().map(square).collect::<Result<Vec<_>>>()?, 0)?.sum_all()?.backward()
}

fn values(variables: &[Var]) -> Vec<f32> {
    variables.iter().flat_map(|variable| flat(variable)).collect()
}

fn train(optimizer: &mut impl Optimizer, variables: &[Var], steps: std::ops::Range<usize>) -> Result<Vec<f32>> {
    for step in steps {
        optimizer.set_learning_rate(0.01 / (1 + step) as f64);
        optimizer.step(&gradients(variables)?)?;
    }
    Ok(values(variables))
}

#[test]
fn it_takes_candles_steps() -> Result<()> {
    let [theirs, exact, packed] = [DType::F32; 3].map(variables);
    let (start, config) = (values(&theirs), ParamsAdamW { weight_decay: 0.3, beta1: 0.8, ..Default::default() });
    let expected = train(&mut AdamW::new(theirs.clone(), config.clone())?, &theirs, 0..6)?;
    let settings = Settings::default().with_weight_decay(0.3).with_betas(0.8, 0.999).with_precision(Precision::BITS_32);
    let mut optimizer = AdamW4bit::with_settings((0..).map(|n: u8| n.to_string()).zip(exact.clone()), settings)?;
    assert_close("32 bits", &train(&mut optimizer, &exact, 0..6)?, &expected, 1e-6);

    let mut optimizer = AdamW4bit::new(packed.clone(), config)?;
    let distance = |one: &[f32]| one.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    assert!(distance(&train(&mut optimizer, &packed, 0..6)?) < 0.25 * distance(&start));
    assert!(optimizer.state_bytes() as f64 <= 1.1 * start.len() as f64);
    Ok(())
}

#[test]
fn saved_state_goes_on_bit_for_bit_whatever_the_order_of_the_variables() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let (folder, [whole, resumed]) = (tempfile::tempdir()?, [dtype; 2].map(variables));
        let (path, mut first) = (folder.path().join("state"), AdamW4bit::new(whole.clone(), Default::default())?);
        train(&mut first, &whole, 0..3)?;
        first.save(&path)?;
        whole.iter().zip(&resumed).try_for_each(|(from, to)| to.set(from))?;
        let mut second = AdamW4bit::new(resumed.iter().rev().cloned().collect(), Default::default())?;
        second.load(&path)?;
        assert_eq!(second.learning_rate(), first.learning_rate());
        assert!(train(&mut first, &whole, 3..6)? == train(&mut second, &resumed, 3..6)?);
        assert_error(
            AdamW4bit::new(whole[1..].into(), Default::default())?.load(&path),
            &["5120 values", "variable 11"],
        );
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
    optimizer.set_learning_rate(0.1);
    assert!((optimizer.step_clipped(&store, 1.0)? / 1e20 / 5120f64.sqrt() - 1.0).abs() < 1e-6);
    assert_error(AdamW4bit::new(variables(DType::F16), Default::default()), &["F16", "F32 or BF16"]);
    assert_error(AdamW4bit::new(vec![all[0].clone(); 2], Default::default()), &["twice"]);
    Ok(())
}

#[test]
fn an_adapter_that_gets_no_gradient_is_an_error() -> Result<()> {
    let map = VarMap::new();
    let layer = |name| {
        let base = PackedLinear::new(pack(&random((8, 8), 1), Format::F32)?, None)?;
        let variables = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
        QloraLinear::new(base, LoraConfig::new(2, 4.0), variables.pp(name))
    };
    let (first, second) = (layer("first")?, layer("second")?);
    let hidden = first.forward(&random((3, 8), 2))?;
    let loss = |normed: Tensor| second.forward(&normed)?.sqr()?.sum_all();
    let (weight, bias) = (random(8, 3), random(8, 4));
    let mut optimizer = AdamW4bit::from_var_map(&map, Settings::default())?;
    let all = map.all_vars();
    let before = values(&all);

    let fused = LayerNorm::new(weight.clone(), bias.clone(), 1e-5).forward(&hidden)?;
    let refusal = optimizer.backward_step(&loss(fused)?);
    assert_error(refusal, &["`first.lora_A.weight` and 1 more", "no gradient", "layer_norm_slow"]);
    assert!(values(&all) == before);

    optimizer.backward_step(&loss(ops::layer_norm_slow(&hidden, &weight, &bias, 1e-5)?)?)?;
    assert!(flat(&map.data().lock().unwrap()["first.lora_B.weight"]).iter().all(|&value| value != 0.0));
    Ok(())
}
