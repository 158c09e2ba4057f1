//! Whether an adapter belongs on a base. On other weights of the same shapes it would run, and answer wrongly.

use anyhow::{Result, bail};
use tightfit_model::Checkpoint;

use crate::source::Source;
use crate::subject::{RecordedBase, Subject, recorded_base};

/// Refuses `checkpoint`, the subject's base, if its adapter was trained on other weights.
pub fn require_same_base(subject: &Subject, checkpoint: &Checkpoint) -> Result<()> {
    let Some(adapter) = &subject.adapter else { return Ok(()) };
    if subject.allows_other_base {
        return Ok(());
    }
    let Some(base) = recorded_base(adapter)? else { return Ok(()) };
    let by_fingerprint = subject.record.as_ref().map(|record| record.was_trained_on(checkpoint)).transpose()?.flatten();
    let is_same = match by_fingerprint {
        Some(is_same) => Some(is_same),
        None if subject.source.is_called(&base.location) => Some(true),
        None => has_weights_of(checkpoint, &base)?,
    };
    let base = base.location;
    if is_same.is_none() {
        note!("warning: the adapter names {base} as its base, and has no fingerprint to check these weights against");
    }
    if is_same != Some(false) {
        return Ok(());
    }
    if checkpoint.architecture().quantization().is_some() && checkpoint.original_fingerprint().is_none() {
        bail!(
            "{} was trained on {base}, and the quantized model {} does not say what it was made from. Make the copy \
             again with tightfit quantize or, if you know that it is one, pass --allow-other-base",
            adapter.display(),
            subject.base_name
        );
    }
    let problem = match subject.source.is_called(&base) {
        true => {
            format!("the weights of {} have changed since {} was trained on them", subject.base_name, adapter.display())
        }
        false => format!("{} was trained on {base}, and {} has other weights", adapter.display(), subject.base_name),
    };
    bail!("{problem}. Name the model that it was trained on, or pass --allow-other-base")
}

/// Compares with the base itself, if that is at hand and can tell.
fn has_weights_of(checkpoint: &Checkpoint, base: &RecordedBase) -> Result<Option<bool>> {
    let folder = Source::folder_at_hand(&base.location, base.revision.as_deref());
    let Some(named) = folder.and_then(|folder| Checkpoint::open(&folder).ok()) else { return Ok(None) };
    if named.weights_fingerprint()? == checkpoint.weights_fingerprint()? {
        return Ok(Some(true));
    }
    // Another tool's quantized copy does not say what it was made from.
    let original = |model: &Checkpoint| match model.architecture().quantization() {
        Some(_) => Ok(model.original_fingerprint()),
        None => model.weights_fingerprint().map(Some),
    };
    Ok(original(&named)?.zip(original(checkpoint)?).map(|(one, other)| one == other))
}
