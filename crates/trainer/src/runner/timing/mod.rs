//! How long a job will take, from its arithmetic, what it reads, and a moment's measurement of this machine.

mod arithmetic;
mod products;

use tightfit_planner::{Ceiling, Outline, Plan};

use crate::Error;

pub use arithmetic::{RowSizes, epochs_of_work, seconds_per_generated_token, seconds_per_row};
pub use products::ProductRates;

/// The bytes a second that are assumed of a disk that has not been measured. A SATA SSD reads this fast.
pub const ASSUMED_DISK_SPEED: f64 = 500e6;
/// The bytes a second that one thread copies out of the page cache.
const CACHE_SPEED: f64 = 5e9;

/// The bytes a second at which a job's streamed data is read. `disk_speed` is asked only if the machine has too little
/// memory beside the job's own to keep that data in its page cache.
pub fn reading_speed(model: &Outline, plan: &Plan, disk_speed: impl FnOnce() -> f64) -> Result<f64, Error> {
    let storage = plan.job.storage(model)?;
    let mut streamed_bytes = 0;
    for spec in model.tensors().iter().filter(|spec| plan.tactics.reads_from_disk(spec)) {
        streamed_bytes += storage.footprint(spec)?;
    }
    // The temporary files may hold those very weights, or other things too.
    let on_disk = streamed_bytes.max(plan.disk_bytes);
    let memory = plan.ceiling.hardware_bytes.or_else(|| Ceiling::this_machine().map(|machine| machine.bytes));
    let is_cached = on_disk <= memory.unwrap_or(0).saturating_sub(plan.peak_bytes);
    Ok(if is_cached { CACHE_SPEED } else { disk_speed() })
}

/// The time of work that both computes and reads. The next layer is read while one runs, so the slower of the two counts.
pub fn overlapped(computing_seconds: f64, reading_seconds: f64) -> f64 {
    computing_seconds.max(reading_seconds)
}
