//! A job's memory: its ceiling, what the process itself takes, and the refusal of a job that will not fit.

mod fit;
mod process;
mod row_lengths;
mod system;
mod tokenizer;

use tightfit_planner::internal::message;
use tightfit_planner::{Ceiling, Setting};

use crate::Error;

pub use fit::{ModelPlan, RefusedPlan, require_fit, will_not_fit};
pub use process::{ProcessMemory, VARIATION_BYTES, with_new_process};
pub use row_lengths::RowLengths;
pub use system::{peak_resident_bytes, resident_bytes};

/// The budget, or else what this machine has free.
pub fn ceiling(budget: Option<usize>) -> Result<Ceiling, Error> {
    if let Some(budget) = budget {
        return Ok(Ceiling::budget(budget));
    }
    Ceiling::this_machine().ok_or_else(|| {
        Error::Machine(message!("cannot tell how much memory is free. Pass {}", Setting::named("budget")))
    })
}
