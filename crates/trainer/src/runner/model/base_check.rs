//! Whether an adapter belongs on a base. On other weights of the same shapes it would run, and answer wrongly.

use tightfit_model::internal::ReadingProgress;
use tightfit_model::{Checkpoint, Fingerprint};
use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::{ModelSource, RecordedBase, ResolvedModel};
use crate::Error;
use crate::runner::context::Context;

impl ResolvedModel {
    /// Refuses `checkpoint`, which is the model's base, if its adapter was trained on other weights.
    pub fn require_same_base(&self, checkpoint: &Checkpoint, context: &Context<'_>) -> Result<(), Error> {
        let Some(recorded) = &self.recorded_base else { return Ok(()) };
        if self.allows_other_base {
            return Ok(());
        }
        match self.is_same_base(checkpoint, recorded, context)? {
            Some(true) => Ok(()),
            Some(false) => Err(self.other_base(checkpoint, &recorded.location)),
            None => {
                context.warn(format!(
                    "the adapter names {} as its base, and has no fingerprint to check these weights against",
                    recorded.location
                ));
                Ok(())
            }
        }
    }

    /// `None` if there is no way to tell.
    fn is_same_base(
        &self,
        checkpoint: &Checkpoint,
        recorded: &RecordedBase,
        context: &Context<'_>,
    ) -> Result<Option<bool>, Error> {
        let listener = context.reading_listener();
        let progress = ReadingProgress::new(&listener);
        if let Some(record) = &self.record
            && let Some(is_same) = record.was_trained_on_with_progress(checkpoint, progress)?
        {
            return Ok(Some(is_same));
        }
        if self.source.is_called(&recorded.location) {
            return Ok(Some(true));
        }

        // With no fingerprint, compare with the recorded base itself, if that is on this machine.
        let folder = ModelSource::local_folder(&recorded.location, recorded.revision.as_deref(), context.hub);
        let Some(trained_on) = folder.and_then(|folder| Checkpoint::open(&folder).ok()) else { return Ok(None) };
        let trained_fingerprint = trained_on.weights_fingerprint_with_progress(progress)?;
        if trained_fingerprint == checkpoint.weights_fingerprint_with_progress(progress)? {
            return Ok(Some(true));
        }
        match (unquantized_fingerprint(&trained_on)?, unquantized_fingerprint(checkpoint)?) {
            (Some(one), Some(other)) => Ok(Some(one == other)),
            _ => Ok(None),
        }
    }

    fn other_base(&self, checkpoint: &Checkpoint, trained_on: &str) -> Error {
        let adapter = self.run_folder().display();
        let base = &self.base_name;
        let allow = Setting::named("allow_other_base");
        if checkpoint.architecture().is_quantized() && checkpoint.original_fingerprint().is_none() {
            return Error::OtherBase(message!(
                "{adapter} was trained on {trained_on}, and the quantized model {base} does not say what it was made \
                 from. Make the copy again with tightfit quantize or, if you know that it is one, pass {}",
                allow
            ));
        }
        let problem = if self.source.is_called(trained_on) {
            format!("the weights of {base} have changed since {adapter} was trained on them")
        } else {
            format!("{adapter} was trained on {trained_on}, and {base} has other weights")
        };
        Error::OtherBase(message!("{problem}. Name the model that it was trained on, or pass {}", allow))
    }
}

/// The fingerprint of a model's float weights. Another tool's quantized copy does not say what it was made from.
fn unquantized_fingerprint(model: &Checkpoint) -> Result<Option<Fingerprint>, Error> {
    if model.architecture().is_quantized() {
        return Ok(model.original_fingerprint());
    }
    Ok(Some(model.weights_fingerprint()?))
}
