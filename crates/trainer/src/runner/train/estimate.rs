//! How long a run's steps will take on its real rows, with this machine's cores and disk.

use std::time::Duration;

use super::outcome::DryRun;
use super::planning::TrainingPlan;
use super::setup::Setup;
use crate::runner::disk::{Volume, measure_reading};
use crate::runner::timing::{
    ASSUMED_DISK_SPEED, ProductRates, RowSizes, epochs_of_work, overlapped, reading_speed, seconds_per_row,
};
use crate::{Curriculum, Error};

const MEASURING_TIME: Duration = Duration::from_millis(200);

/// Adds the time to the plan of a run that writes to `volume`. Evaluation and loading are left out.
pub fn estimate(
    setup: &Setup<'_>,
    run: TrainingPlan,
    curriculum: &Curriculum<'_>,
    volume: &Volume,
) -> Result<DryRun, Error> {
    let architecture = &setup.model.architecture;
    let plan = &run.memory.plan;
    let data = curriculum.data;
    let rows = data.rows() as f64;
    let mut sizes = RowSizes {
        tokens: data.tokens() as f64 / rows,
        targets: data.target_tokens() as f64 / rows,
        shared: plan.shape.cached as f64,
    };
    if plan.shape.has_whole_pairs && plan.shape.cached > 0 {
        sizes.tokens = (0..data.rows()).map(|row| data.inputs(row)).sum::<usize>() as f64 / rows;
        sizes.shared = 0.0;
    }
    let mut rates = ProductRates::new(MEASURING_TIME, setup.context.gpu.as_ref());
    let per_row = seconds_per_row(architecture.as_ref(), architecture.dimensions(), plan, sizes, &mut rates)?;
    // Processes divide the rows among themselves, but each reads all of the weights.
    let computing_seconds = epochs_of_work(plan, run.epochs) * rows * per_row / run.processes as f64;

    let folder = if plan.disk_bytes > 0 { &volume.existing_folder } else { setup.model.source.path()? };
    let speed = reading_speed(architecture.as_ref(), plan, || measure_reading(folder).unwrap_or(ASSUMED_DISK_SPEED))?;
    let reading_seconds = run.steps as f64 * plan.bytes_read_per_update as f64 / speed;
    Ok(DryRun {
        estimated_seconds: overlapped(computing_seconds, reading_seconds),
        reading_seconds,
        bytes_read_per_second: (plan.bytes_read_per_update > 0).then_some(speed),
        plan: run,
    })
}
