//! Notices labels that were probably meant to be the same, such as `Good` and `good.`.

use std::collections::{HashMap, HashSet};

use tokenizers::NormalizedString;

use crate::Place;
use crate::data::row::quoted;

/// Answers that are more varied than this are not classes, and are no longer compared.
const MOST_LABELS: usize = 1000;
/// An answer that is longer than this is not a class.
const MOST_LABEL_BYTES: usize = 100;

#[derive(Default)]
pub struct LabelSpellings {
    seen: HashSet<String>,
    /// The first spelling of each label, by its [`normalized`] form.
    first_spellings: HashMap<String, String>,
    warning: Option<String>,
}

/// A label without the differences that are probably slips: its Unicode form, a last full stop and letter case.
fn normalized(label: &str) -> String {
    NormalizedString::from(label).nfkc().get().trim().trim_end_matches('.').to_lowercase()
}

impl LabelSpellings {
    /// Compares the label of the row at `place` with the earlier ones.
    pub fn record(&mut self, label: &str, place: Place) {
        if self.warning.is_some() || self.seen.len() >= MOST_LABELS || label.len() > MOST_LABEL_BYTES {
            return;
        }
        let is_new = self.seen.insert(label.into());
        if is_new && let Some(first) = self.first_spellings.insert(normalized(label), label.into()) {
            self.warning = Some(format!(
                "the label {} in {place} is spelled {} before it. The two are trained as different answers",
                quoted([label]),
                quoted([first.as_str()])
            ));
        }
    }

    /// A warning about the first label that had two spellings, if one did.
    pub fn into_warning(self) -> Option<String> {
        self.warning
    }
}
