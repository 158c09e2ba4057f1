//! Labels that were probably meant to be one, such as `Good` and `good.`.

use std::collections::{HashMap, HashSet};

use tokenizers::NormalizedString;

use super::row::quoted;
use crate::Place;

/// More labels than this, or longer ones, are not classes.
const MOST_LABELS: usize = 1000;
const MOST_LABEL_BYTES: usize = 100;

#[derive(Default)]
pub(super) struct LabelSpellings {
    seen: HashSet<String>,
    /// The first spelling of each label, by its plainest form.
    firsts: HashMap<String, String>,
    warning: Option<String>,
}

impl LabelSpellings {
    pub fn note(&mut self, label: &str, place: Place) {
        let is_watching = self.warning.is_none() && self.seen.len() < MOST_LABELS;
        if !is_watching || label.len() > MOST_LABEL_BYTES || !self.seen.insert(label.into()) {
            return;
        }
        let plain = NormalizedString::from(label).nfkc().get().trim().trim_end_matches('.').to_lowercase();
        if let Some(first) = self.firsts.insert(plain, label.into()) {
            self.warning = Some(format!(
                "the label {} in {place} is spelled {} before it. The two are trained as different answers",
                quoted([label]),
                quoted([&*first])
            ));
        }
    }

    pub fn warning(self) -> Option<String> {
        self.warning
    }
}
