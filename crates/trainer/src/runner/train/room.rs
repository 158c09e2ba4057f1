//! Refusing a run whose files will not fit in its folder.

use tightfit_planner::internal::{SavedSizes, message};
use tightfit_planner::{Plan, Setting};

use super::folder::PREVIOUS_CHECKPOINT;
use super::setup::Setup;
use crate::runner::disk::Volume;
use crate::{Error, SavedRun};

impl Setup<'_> {
    /// A run keeps its temporary files in its own folder, beside its checkpoints and its output.
    pub fn require_room(&self, volume: &Volume, plan: &Plan, saved: SavedSizes) -> Result<(), Error> {
        let saving = &self.options.saving;
        let is_leader = self.context.group.is_leader();
        // A file stays until its successor is whole. Keeping the best writes the output and the last checkpoint again.
        let outputs = if is_leader { 1 + usize::from(saving.keep_best) } else { 0 };
        let checkpoints = if is_leader && !saving.no_checkpoints { outputs + 1 } else { 0 };
        // The checkpoints that are there already give their room back.
        let size_of_file = |name| volume.folder.join(name).metadata().map_or(0, |file| file.len() as usize);
        let present = size_of_file(SavedRun::FILE) + size_of_file(PREVIOUS_CHECKPOINT);
        let checkpoint_bytes = (checkpoints * saved.checkpoint_bytes).saturating_sub(present);

        let mut remedies = message!("or choose an {} on another disk", Setting::named("out"));
        if checkpoint_bytes > plan.disk_bytes {
            remedies = message!("pass {}, {}", Setting::named("no_checkpoints"), remedies);
        } else if plan.disk_bytes > 0 {
            remedies = message!("allow more memory, {}", remedies);
        }
        let files = [
            ("temporary files", plan.disk_bytes),
            ("checkpoints", checkpoint_bytes),
            ("the output", outputs * saved.output_bytes),
        ];
        volume.require_room(&files, remedies)
    }
}
