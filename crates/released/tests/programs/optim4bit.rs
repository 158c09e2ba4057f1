//! What the first release's README of `tightfit-optim4bit` names.

use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{
    Adam, Group, Levels, MomentFormat, Precision, Rounding, Settings, Update, clip_factor, squared_norm,
};
use tightfit_testkit::{assert_close, values};

use crate::Result;

const LEN: usize = 8192;

pub fn steps_one_tensor_in_any_precision() -> Result {
    let first_moment = MomentFormat::bits_4(Levels::Linear).with_block_size(64).with_rounding(Rounding::Nearest);
    for precision in [Precision::new(first_moment, MomentFormat::BITS_8), Precision::ADAPTIVE] {
        let mut adam = Adam::new(Settings::default().with_learning_rate(0.1).with_precision(precision))?;
        adam.add("weight", LEN)?;
        assert!(adam.state_bytes() < 2 * LEN);

        let mut weight = vec![0.0f32; LEN];
        let gradient = vec![bf16::ONE; LEN];
        let norm = squared_norm(&gradient).sqrt();
        adam.step_tensor("weight", &mut weight, &gradient, clip_factor(norm, 1.0))?;
        // Adam's first step is as long as the learning rate.
        assert_close("the first step", &weight, &[-0.1; LEN], 1e-4);
    }
    Ok(())
}

pub fn changes_settings_and_keeps_statistics() -> Result {
    let settings = Settings::default().with_learning_rate(0.1).with_statistics(0.5);
    let mut adam = Adam::new(settings)?;
    adam.add("weight", LEN)?;
    adam.set_settings(Group::FIRST, settings.with_betas(0.8, 0.99).with_l2_decay(100.0))?;

    // The decay outweighs every gradient, so every weight falls.
    let mut weight = vec![1.0f32; LEN];
    adam.step(&mut [Update::new("weight", &mut weight, &values(LEN, 1))], None)?;
    assert_close("the first step", &weight, &[0.9; LEN], 1e-4);

    // The gradient is uniform between -1 and 1.
    let statistics = adam.statistics("weight")?.expect("the settings ask for them");
    let moments = [statistics.mean, statistics.variance, statistics.skewness].map(|moment| moment as f32);
    assert_close("mean, variance and skewness", &moments, &[0.0, 1.0 / 3.0, 0.0], 0.05);
    assert!(statistics.kurtosis.is_finite() && statistics.norm > 0.0);
    Ok(())
}
