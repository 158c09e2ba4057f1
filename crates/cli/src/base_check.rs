//! Whether an adapter belongs on a base. On other weights of the same shapes it would run, and answer wrongly.

use anyhow::{Result, bail};
use tightfit_model::Checkpoint;

use crate::source::Source;
use crate::subject::{Subject, recorded_base};

/// Refuses `checkpoint`, the subject's base, if its adapter was trained on other weights.
pub fn require_same_base(subject: &Subject, checkpoint: &Checkpoint) -> Result<()> {
    let Some(adapter) = &subject.adapter else { return Ok(()) };
    if subject.allows_other_base {
        return Ok(());
    }
    let base = recorded_base(adapter)?.map(|base| base.location);
    let by_fingerprint = subject.record.as_ref().map(|record| record.was_trained_on(checkpoint)).transpose()?.flatten();
    let is_same = match (by_fingerprint, &base) {
        (Some(is_same), _) => is_same,
        (None, Some(base)) if !subject.source.is_called(base) => has_weights_of(checkpoint, base)?.unwrap_or_else(|| {
            note!("warning: the adapter names {base} as its base, and has no fingerprint to check these weights against");
            true
        }),
        (None, _) => true,
    };
    if is_same {
        return Ok(());
    }
    let base = base.unwrap_or_default();
    let problem = match subject.source.is_called(&base) {
        true => {
            format!("the weights of {} have changed since {} was trained on them", subject.base_name, adapter.display())
        }
        false => format!("{} was trained on {base}, and {} has other weights", adapter.display(), subject.base_name),
    };
    bail!("{problem}. Name the model that it was trained on, or pass --allow-other-base")
}

/// Compares with the model called `name` itself, if that is at hand and can tell.
fn has_weights_of(checkpoint: &Checkpoint, name: &str) -> Result<Option<bool>> {
    let Some(named) = Source::folder_at_hand(name).and_then(|folder| Checkpoint::open(&folder).ok()) else {
        return Ok(None);
    };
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
