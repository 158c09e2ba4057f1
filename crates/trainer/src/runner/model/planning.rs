//! Planning a job that uses a model without training it, and fetching the weights if it fits.

use tightfit_lora::Adapter;
use tightfit_model::internal::ReadingProgress;
use tightfit_model::{Architecture, Checkpoint};
use tightfit_planner::{Component, Job, Plan, Planner, Task, Workload};
use tightfit_transformer::internal::Adapters;

use super::ResolvedModel;
use crate::Error;
use crate::engine::Inference;
use crate::runner::context::Context;
use crate::runner::destination::spill_folder;
use crate::runner::disk::Volume;
use crate::runner::memory::{ModelPlan, RowLengths, require_fit};

/// The rows that a job will run. By default there are none.
#[derive(Clone, Copy, Default)]
pub struct PlannedData<'a> {
    pub workload: Option<&'a dyn Workload>,
    /// The memory that the rows take.
    pub bytes: usize,
    /// The memory that the job will take beside the model's, such as that of answers.
    pub later_bytes: usize,
    /// The rows' lengths, if none is cut.
    pub whole_rows: Option<&'a RowLengths>,
}

/// A model whose job fits, and whose weights are on this machine.
pub struct PlannedModel {
    pub checkpoint: Checkpoint,
    pub adapters: Adapters,
    pub plan: ModelPlan,
}

/// Loads the parts of a [`PlannedModel`], and reports the progress.
pub fn load_for_inference<'a>(
    checkpoint: &'a Checkpoint,
    plan: &Plan,
    adapters: Adapters,
    context: &Context<'_>,
) -> Result<Inference<'a>, Error> {
    let listener = context.reading_listener();
    Inference::load_on(context.take_gpu(), checkpoint, plan, adapters, &spill_folder(), ReadingProgress::new(&listener))
}

impl ResolvedModel {
    /// Refuses a job that does not fit, and otherwise fetches the weights.
    pub fn plan(&self, job: &Job, data: PlannedData<'_>, context: &Context<'_>) -> Result<PlannedModel, Error> {
        let adapters = self.load_adapters()?;
        let adapter_bytes: usize = adapters.values().flat_map(Adapter::tensors).map(size_of_val).sum();
        // DoRA also works out the length of each of the base's rows.
        let row_norm_bytes: usize = adapters.values().filter_map(Adapter::magnitudes).map(size_of_val).sum();

        let volume = Volume::of(&spill_folder());
        let plan_for = |architecture: &Architecture| {
            let mut planner = Planner::new(architecture, context.memory.ceiling.clone());
            if let Some(workload) = data.workload {
                planner = planner.with_workload(workload);
            }
            let planner = planner
                .with_room_for(&adapters)
                .with_temporary_files_in_ram(volume.is_ram)
                .with_component(Component::Adapters, adapter_bytes + row_norm_bytes, None)
                .with_component(Component::Data, data.bytes + data.later_bytes, None);
            let planner = context.add_to(planner, architecture.as_ref(), adapter_bytes + data.bytes);
            let plan = ModelPlan::new(&self.name, architecture.as_ref(), planner.plan(job)?);
            let plan = require_fit(plan, planner, job, data.whole_rows).map_err(|error| match job.task {
                // An export makes no temporary files.
                Task::Export => error,
                _ => volume.explain_refusal(error, "Set TMPDIR to a folder on a disk".into()),
            })?;
            let remedies = "allow more memory, or set TMPDIR to a folder on another disk";
            volume.require_room(&[("temporary files", plan.plan.disk_bytes)], remedies.into())?;
            Ok::<_, Error>(plan)
        };
        // Plan once so that nothing is downloaded in vain, and again for the weights as they turn out to be stored.
        plan_for(&self.architecture)?;
        let checkpoint =
            if job.task == Task::Export { self.source.whole_checkpoint()? } else { self.source.checkpoint()? };
        let changes = self.tables_of_adapter(checkpoint.architecture())?;
        let checkpoint = checkpoint.with_tables(&changes)?;
        let plan = plan_for(checkpoint.architecture())?;
        self.require_same_base(&checkpoint, context)?;
        Ok(PlannedModel { checkpoint, adapters, plan })
    }
}
