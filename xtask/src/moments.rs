//! How closely each format of moments follows 32-bit Adam, on synthetic gradients.

use anyhow::Result;
use rayon::prelude::*;
use tightfit_optim4bit::{Adam, Levels, MomentFormat, Precision, Rounding, Settings};
use tightfit_quant_core::Random;

const LEN: usize = 4096;
const STEPS: usize = 2000;

/// Normal noise, times a log-normal factor that is drawn for each value every `hold` steps.
fn gradients(spread: f32, hold: usize) -> Vec<Vec<f32>> {
    let gradient = |step: usize| {
        let (noise, scale) = (Random::new(0).fork(step as u64), Random::new(1).fork((step / hold) as u64));
        (0..LEN as u64).map(|at| noise.normal(at) * (spread * scale.normal(at)).exp()).collect()
    };
    (0..STEPS).map(gradient).collect()
}

fn steps(precision: Precision, gradients: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
    let mut adam = Adam::new(Settings::default().with_precision(precision))?;
    let handle = adam.add("weights", LEN)?;
    let step = |gradient: &Vec<f32>| {
        let mut weights = vec![0.0; LEN];
        adam.step_tensor(handle, &mut weights, gradient, 1.0)?;
        Ok(weights)
    };
    gradients.iter().map(step).collect()
}

fn relative_error(steps: &[Vec<f32>], exact: &[Vec<f32>]) -> f64 {
    let pairs =
        steps.iter().flatten().zip(exact.iter().flatten()).map(|(&step, &exact)| (f64::from(step), f64::from(exact)));
    let (error, size) =
        pairs.fold((0.0, 0.0), |(error, size), (step, exact)| (error + (step - exact).powi(2), size + exact * exact));
    (error / size).sqrt()
}

/// The 5th, 50th and 95th percentile of the last step over the exact one.
fn last_ratios(steps: &[Vec<f32>], exact: &[Vec<f32>]) -> [f32; 3] {
    let mut ratios: Vec<f32> =
        steps[STEPS - 1].iter().zip(&exact[STEPS - 1]).map(|(step, exact)| step / exact).collect();
    ratios.sort_by(f32::total_cmp);
    [5, 50, 95].map(|percent| ratios[LEN * percent / 100])
}

fn cases() -> Vec<(String, Precision)> {
    let [first, second] = Precision::BITS_4.formats(LEN);
    let mut cases = vec![
        ("8 bits".into(), Precision::BITS_8),
        ("4 bits, the default".into(), Precision::BITS_4),
        ("4 bits, adaptive".into(), Precision::ADAPTIVE),
    ];
    for levels in [Levels::Nf4, Levels::Linear, Levels::Dynamic, Levels::Log] {
        cases.push((
            format!("first {levels:?}, second 32 bits"),
            Precision::new(MomentFormat::bits_4(levels), MomentFormat::BITS_32),
        ));
    }
    cases.push((
        "first to nearest, second 32 bits".into(),
        Precision::new(first.with_rounding(Rounding::Nearest), MomentFormat::BITS_32),
    ));
    for levels in [Levels::Nf4, Levels::Linear, Levels::Dynamic, Levels::Log] {
        cases.push((
            format!("first 32 bits, second {levels:?}"),
            Precision::new(MomentFormat::BITS_32, MomentFormat::bits_4(levels)),
        ));
    }
    cases.push((
        "first 32 bits, second to nearest".into(),
        Precision::new(MomentFormat::BITS_32, second.with_rounding(Rounding::Nearest)),
    ));
    cases
}

pub fn run() -> Result<()> {
    let kinds = [gradients(0.0, 1), gradients(1.5, 1), gradients(1.0, STEPS / 2)];
    let exact = kinds.iter().map(|kind| steps(Precision::BITS_32, kind)).collect::<Result<Vec<_>>>()?;
    let row = |(name, precision): (String, Precision)| {
        let ours = kinds.iter().map(|kind| steps(precision, kind)).collect::<Result<Vec<_>>>()?;
        let [normal, heavy, shifting] = [0, 1, 2].map(|kind| 100.0 * relative_error(&ours[kind], &exact[kind]));
        let [low, median, high] = last_ratios(&ours[2], &exact[2]);
        Ok(format!("| {name} | {normal:.1}% | {heavy:.1}% | {shifting:.1}% | {low:.2}, {median:.2}, {high:.2} |"))
    };
    println!(
        "| Moments | Normal | Heavy tails | Shifting scales | Last step over exact: 5%, median, 95% |\n|---|---|---|---|---|"
    );
    println!("{}", cases().into_par_iter().map(row).collect::<Result<Vec<_>>>()?.join("\n"));
    Ok(())
}
