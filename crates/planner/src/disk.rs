//! What a job asks of the disk: its temporary files, what it reads in an update, and what it saves.

use tightfit_model::internal::TensorSpec;

use crate::ledger::to_count;
use crate::scenario::Scenario;
use crate::{Error, MemoryKind, Plan, Planner, Runtime, Task, native};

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
            let [(_, mut output), _, (_, moments)] = native::whole_state(scenario)?;
            if plan.job.trains_weights() {
                output = scenario.model.sum(&footprints(scenario)?, |_| true);
            }
            let checkpoint = output + moments;
            Ok(SavedSizes { output_bytes: to_count(output)?, checkpoint_bytes: to_count(checkpoint)? })
        })
    }
}

/// The bytes that an update reads or, in a job that does not train, those that a pass reads. The few rows of the
/// embedding that its tokens look up are left out.
fn bytes_read_per_update(scenario: &Scenario<'_>) -> Result<f64, Error> {
    let Scenario { model, job, tactics, shape, .. } = *scenario;
    let footprints = footprints(scenario)?;
    let is_streamed = |spec: &TensorSpec| tactics.reads_from_disk(spec);
    let head = model.sum(&footprints, |spec| is_streamed(spec) && spec.slot == model.outline.head_slot());
    let layers =
        model.sum(&footprints, |spec| is_streamed(spec) && spec.layer().is_some() && spec.slot.expert().is_none());
    let experts = model.sum(&footprints, |spec| is_streamed(spec) && spec.slot.expert().is_some())
        * share_of_experts_used(scenario);
    let Some(dimensions) = model.outline.dimensions().filter(|_| job.task == Task::Train) else {
        return Ok(head + layers + experts);
    };

    let capacity = native::training_capacity(scenario);
    let in_a_sweep = capacity.footprint(dimensions)?.reads;
    let micro_batches = job.batch_size().div_ceil(job.micro_batch.unwrap_or(1));
    let sweeps = micro_batches.div_ceil(shape.sweep.map_or(1, |sweep| sweep.micro_batches)) as f64;
    // A layer is read on the way forward, and again if the backward pass reaches it.
    let layer_reads = 1.0 + scenario.backward_layers() as f64 / dimensions.layers as f64;
    let inputs = if tactics.inputs_on_disk { in_a_sweep.stash_bytes as f64 } else { 0.0 };
    let mut bytes = sweeps * (layer_reads * layers + in_a_sweep.head as f64 * head + inputs);
    // Each micro-batch reads the experts that its own tokens choose.
    bytes += micro_batches as f64 * layer_reads * experts;
    if tactics.streamed_adapters {
        // Both passes read the adapters. The norm then reads the gradients, and the update all three.
        let [(_, adapters), (_, gradients), (_, moments)] = native::whole_state(scenario)?;
        bytes += (2.0 * sweeps + 1.0) * adapters + (sweeps + 1.0) * gradients + moments;
    }
    Ok(bytes)
}

/// The most of a layer's experts that one pass needs, as a share. In generation a pass has one token of each answer.
fn share_of_experts_used(scenario: &Scenario<'_>) -> f64 {
    let Some(experts) = scenario.model.outline.dimensions().and_then(|sizes| sizes.experts) else { return 0.0 };
    let answers =
        scenario.generation_shape.and_then(|shape| shape.sequences).filter(|_| scenario.job.task == Task::Inference);
    let tokens = answers.map_or(scenario.shape.tokens, |answers| answers.count);
    (tokens as f64 * experts.active as f64 / experts.count as f64).min(1.0)
}

/// The bytes of one tensor of each group.
fn footprints(scenario: &Scenario<'_>) -> Result<Vec<f64>, Error> {
    let storage = scenario.storage()?;
    scenario.model.specs().map(|spec| Ok(storage.footprint(spec)? as f64)).collect()
}
