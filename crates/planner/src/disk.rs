//! What a job asks of the disk: its temporary files, what it reads in an update, and what it saves.

use tightfit_model::internal::TensorSpec;

use crate::ledger::{F32_BYTES, to_count};
use crate::scenario::Scenario;
use crate::{Error, MemoryKind, Plan, Planner, Runtime, Streamed, Task};

/// The sizes of the files that a training run leaves, without their headers.
#[derive(Clone, Copy, Debug)]
pub struct SavedSizes {
    /// The adapter, or the model if all of it is trained.
    pub output_bytes: usize,
    /// One checkpoint, which also has the optimizer's moments.
    pub checkpoint_bytes: usize,
}

impl Planner<'_> {
    /// Fills in [`Plan::disk_bytes`] and [`Plan::bytes_read_per_update`].
    pub(crate) fn add_disk_use(&self, plan: &mut Plan) -> Result<(), Error> {
        if plan.job.runtime != Runtime::Tightfit {
            return Ok(());
        }
        (plan.disk_bytes, plan.bytes_read_per_update) = self.with_scenario(plan, |scenario| {
            let peak = self.account(scenario, MemoryKind::Disk)?.needed_bytes()?;
            Ok((peak, to_count(bytes_read_per_update(scenario)?)?))
        })?;
        Ok(())
    }

    /// What the run of `plan` saves. `plan` must be one of this planner's, and for training.
    ///
    /// # Errors
    ///
    /// Fails as [`ledger`](Self::ledger) does.
    #[doc(hidden)]
    pub fn saved_sizes(&self, plan: &Plan) -> Result<SavedSizes, Error> {
        self.with_scenario(plan, |scenario| {
            let mut output = F32_BYTES * scenario.trained_values();
            if plan.job.trains_weights() {
                output = scenario.model.sum(&footprints(scenario)?, |_| true);
            }
            let precision = plan.job.optimizer().precision();
            let mut checkpoint = output;
            for tensors in scenario.trained_tensors() {
                checkpoint += tensors.count as f64 * precision.footprint(tensors.len)? as f64;
            }
            Ok(SavedSizes { output_bytes: to_count(output)?, checkpoint_bytes: to_count(checkpoint)? })
        })
    }
}

/// The bytes that an update reads or, in a job that does not train, those that a pass reads. The few rows of the
/// embedding that its tokens look up are left out.
fn bytes_read_per_update(scenario: &Scenario<'_>) -> Result<f64, Error> {
    let Scenario { model, job, tactics, .. } = *scenario;
    let footprints = footprints(scenario)?;
    let is_streamed = |spec: &TensorSpec| tactics.streamed.covers(spec);
    let head = model.sum(&footprints, |spec| is_streamed(spec) && spec.slot == model.outline.head_slot());
    if tactics.streamed != Streamed::Everything {
        let micro_batches = job.batch_size().div_ceil(job.micro_batch.unwrap_or(1));
        return Ok(if job.task == Task::Train { head * micro_batches as f64 } else { head });
    }
    // All micro-batches go through a layer before the next one is read.
    let forward = model.sum(&footprints, |spec| is_streamed(spec) && spec.layer().is_some());
    let backward = forward * scenario.backward_layers() as f64 / model.outline.layers().len() as f64;
    Ok(forward + backward + head)
}

/// The bytes of one tensor of each group.
fn footprints(scenario: &Scenario<'_>) -> Result<Vec<f64>, Error> {
    let storage = scenario.storage()?;
    scenario.model.specs().map(|spec| Ok(storage.footprint(spec)? as f64)).collect()
}
