//! The optimizer's state, with moments of 32, 8 and 4 bits.

use anyhow::Result;
use tightfit_optim4bit::{Adam, Settings};
use tightfit_planner::Optimizer;
use tightfit_quant_core::Random;

use crate::{CountingAllocator, POOL_BYTES, Row};

pub(crate) fn measure(allocator: &CountingAllocator, quick: bool) -> Result<Vec<Row>> {
    let side = if quick { 1023 } else { 4096 };
    let gradient: Vec<f32> = (0..side * side).map(|at| Random::new(0).uniform(at) - 0.5).collect();
    let mut weights = vec![0.0; gradient.len()];
    let section = format!("Optimizer state for {side}x{side}");
    let mut rows = Vec::new();
    for optimizer in [Optimizer::Adamw32, Optimizer::Adamw8, Optimizer::Adamw4] {
        let (step, whole) = allocator.measure(|| {
            let mut adam = Adam::new(Settings::default().with_precision(optimizer.precision()))?;
            let handle = adam.add("weights", weights.len())?;
            let (result, step) = allocator.measure(|| adam.step_tensor(handle, &mut weights, &gradient, 1.0));
            result.map(|()| step)
        });
        let estimate = optimizer.precision().footprint(weights.len())? + POOL_BYTES;
        rows.push(Row::new(&section, &optimizer.to_string(), estimate, whole, step?));
    }
    Ok(rows)
}
