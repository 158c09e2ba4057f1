//! How closely each format of moments follows 32-bit Adam, on synthetic gradients.

use anyhow::Result;
use rayon::prelude::*;
use tightfit_optim4bit::{Adam, Levels, MomentFormat, Precision, Rounding, Settings};
use tightfit_quant_core::Random;

use crate::measure::print_headings;

/// The number of values in the tensor that is optimized.
const LEN: usize = 4096;
const STEPS: usize = 2000;

/// A tensor's gradient or update at each step, [STEPS, LEN].
type History = Vec<Vec<f32>>;

/// Gradients, with the updates that 32-bit Adam makes of them.
struct Reference {
    gradients: History,
    exact_updates: History,
}

impl Reference {
    /// Each gradient is normal noise times a log-normal scale, whose logarithm has the standard deviation `spread`.
    /// Every value's scale is drawn anew after `steps_per_scale` steps.
    fn new(spread: f32, steps_per_scale: usize) -> Result<Self> {
        let mut gradients = Vec::new();
        for step in 0..STEPS {
            let noise = Random::new(0).fork(step as u64);
            let log_scale = Random::new(1).fork((step / steps_per_scale) as u64);
            gradients
                .push((0..LEN as u64).map(|at| noise.normal(at) * (spread * log_scale.normal(at)).exp()).collect());
        }
        let exact_updates = updates(Precision::BITS_32, &gradients)?;
        Ok(Self { gradients, exact_updates })
    }

    /// The norm of the difference between `updates` and the exact ones, as a percentage of the exact ones' norm.
    fn error_percent(&self, updates: &History) -> f64 {
        let mut squared_error = 0.0;
        let mut squared_norm = 0.0;
        for (&update, &exact) in updates.iter().flatten().zip(self.exact_updates.iter().flatten()) {
            let exact = f64::from(exact);
            squared_error += (f64::from(update) - exact).powi(2);
            squared_norm += exact * exact;
        }
        100.0 * (squared_error / squared_norm).sqrt()
    }

    /// The 5th, 50th and 95th percentile of the last update's values, each divided by the exact one.
    fn last_ratios(&self, updates: &History) -> [f32; 3] {
        let pairs = updates[STEPS - 1].iter().zip(&self.exact_updates[STEPS - 1]);
        let mut ratios: Vec<f32> = pairs.map(|(update, exact)| update / exact).collect();
        ratios.sort_by(f32::total_cmp);
        [5, 50, 95].map(|percent| ratios[LEN * percent / 100])
    }
}

/// The update that Adam makes at each step, with moments in `precision`.
fn updates(precision: Precision, gradients: &History) -> Result<History> {
    let mut adam = Adam::new(Settings::default().with_precision(precision))?;
    let handle = adam.add("weights", LEN)?;
    let mut updates = Vec::new();
    for gradient in gradients {
        // Weights that start at zero end as the update.
        let mut weights = vec![0.0; LEN];
        adam.step_tensor(handle, &mut weights, gradient, 1.0)?;
        updates.push(weights);
    }
    Ok(updates)
}

/// The usual precisions, and then each moment alone in each 4-bit format.
fn cases() -> Vec<(String, Precision)> {
    const ALL_LEVELS: [Levels; 4] = [Levels::Nf4, Levels::Linear, Levels::Dynamic, Levels::Log];
    let only_first = |format| Precision::new(format, MomentFormat::BITS_32);
    let only_second = |format| Precision::new(MomentFormat::BITS_32, format);
    let [first, second] = Precision::BITS_4.formats(LEN);

    let mut cases = vec![
        ("8 bits".into(), Precision::BITS_8),
        ("4 bits, the default".into(), Precision::BITS_4),
        ("4 bits, adaptive".into(), Precision::ADAPTIVE),
    ];
    for levels in ALL_LEVELS {
        cases.push((format!("first {levels:?}, second 32 bits"), only_first(MomentFormat::bits_4(levels))));
    }
    cases.push(("first to nearest, second 32 bits".into(), only_first(first.with_rounding(Rounding::Nearest))));
    for levels in ALL_LEVELS {
        cases.push((format!("first 32 bits, second {levels:?}"), only_second(MomentFormat::bits_4(levels))));
    }
    cases.push(("first 32 bits, second to nearest".into(), only_second(second.with_rounding(Rounding::Nearest))));
    cases
}

pub fn run() -> Result<()> {
    let normal = Reference::new(0.0, 1)?;
    let heavy_tails = Reference::new(1.5, 1)?;
    let shifting_scales = Reference::new(1.0, STEPS / 2)?;
    let table_line = |(name, precision): (String, Precision)| -> Result<String> {
        let mut line = format!("| {name} |");
        for reference in [&normal, &heavy_tails] {
            line += &format!(" {:.1}% |", reference.error_percent(&updates(precision, &reference.gradients)?));
        }
        let shifted = updates(precision, &shifting_scales.gradients)?;
        let error = shifting_scales.error_percent(&shifted);
        let [low, median, high] = shifting_scales.last_ratios(&shifted);
        Ok(format!("{line} {error:.1}% | {low:.2}, {median:.2}, {high:.2} |"))
    };
    print_headings(&["Moments", "Normal", "Heavy tails", "Shifting scales", "Last step over exact: 5%, median, 95%"]);
    let lines = cases().into_par_iter().map(table_line).collect::<Result<Vec<_>>>()?;
    println!("{}", lines.join("\n"));
    Ok(())
}
