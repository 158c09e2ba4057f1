//! The options that say whether and how answers are scored.

use regex_lite::Regex;
use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::named::{Field, NamedOptions};
use crate::Error;
use crate::accuracy::Judging;

const MOST_ANSWER_TOKENS: usize = 1 << 20;

/// Whether answers are generated and scored, and how. By default they are if all of the data's are short.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AccuracyOptions {
    /// Scores answers of any length. A pattern, a limit on their tokens or a file for them asks for that too.
    pub accuracy: bool,
    /// Does not generate answers to measure exact match.
    pub no_accuracy: bool,
    /// A regular expression whose first group, or else whose whole match, is the part of an answer that is compared.
    pub answer_pattern: Option<String>,
    /// The most tokens in an answer. The default is half as many again as the data's longest has.
    pub max_tokens: Option<usize>,
}

impl AccuracyOptions {
    /// How answers are judged, unless that is declined. `writes_predictions` says whether a file is to have them.
    pub(crate) fn judging(&self, writes_predictions: bool) -> Result<Option<Judging>, Error> {
        if let Some(tokens) = self.max_tokens.filter(|tokens| !(1..=MOST_ANSWER_TOKENS).contains(tokens)) {
            return Err(Error::Usage(message!(
                "{} is {tokens}, but must be from 1 to {MOST_ANSWER_TOKENS}",
                Setting::named("max_tokens")
            )));
        }
        let pattern = self.answer_pattern.as_deref().map(Regex::new).transpose().map_err(|cause| {
            Error::Usage(message!("{} is not a valid regular expression: {cause}", Setting::named("answer_pattern")))
        })?;
        let is_required = writes_predictions || pattern.is_some() || self.max_tokens.is_some();
        let is_requested = is_required || self.accuracy;
        Ok((!self.no_accuracy).then_some(Judging { is_requested, is_required, pattern, max_tokens: self.max_tokens }))
    }
}

impl NamedOptions for AccuracyOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("accuracy", &mut self.accuracy),
            Field::new("no_accuracy", &mut self.no_accuracy).conflicts_with(&[
                "accuracy",
                "answer_pattern",
                "max_tokens",
            ]),
            Field::new("answer_pattern", &mut self.answer_pattern),
            Field::new("max_tokens", &mut self.max_tokens),
        ]
    }
}
