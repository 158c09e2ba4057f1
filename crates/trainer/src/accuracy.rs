//! Exact match of greedy answers. A loss can fall a long way with no answer right.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use tightfit_planner::{Extent, Workload};

use crate::data::Kind;
use crate::{Dataset, Error, Vocabulary};

/// Tokens in the longest answer that counts as short.
const SHORT: usize = 32;
/// Tokens that a right answer may take beyond the data's longest, by being spelled in other pieces.
const SLACK: usize = 8;
const MOST_LABELS: usize = 256;

/// The rows of a data set as questions, each with its last answer.
#[derive(Clone, Debug)]
pub struct AccuracyTest<'a> {
    data: &'a Dataset,
    vocabulary: &'a Vocabulary,
    /// Every valid answer in order, or none if the answers are not labels.
    labels: Vec<String>,
    longest_answer: usize,
    context: usize,
}

/// Why exact match cannot be measured on a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum NoAccuracy {
    #[error("the rows are plain text, with no answers")]
    PlainText,
    #[error("an answer has {tokens} tokens, and exact match is for answers of up to {SHORT}")]
    LongAnswer { tokens: usize },
    #[error("no answer ends with a stop token")]
    NoWholeAnswer,
}

/// How many of a [`AccuracyTest`]'s answers were right.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The rows that were asked.
    pub rows: usize,
    /// The share of them answered exactly, spaces at the ends aside.
    pub exact_match: f64,
    /// More, if the answers are labels.
    #[serde(flatten)]
    pub labels: Option<LabelAccuracy>,
}

/// What [`Accuracy`] adds for labels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LabelAccuracy {
    /// The share that always giving the commonest label would get right.
    pub majority_baseline: f64,
    /// For each label that some row has, the share of those rows answered with it.
    pub recall: BTreeMap<String, f64>,
    /// Answers that were no label at all.
    pub invalid_answers: usize,
}

/// Each row's prompt and last answer, unless that was cut off before its stop token.
fn questions(data: &Dataset, vocabulary: &Vocabulary) -> impl Iterator<Item = Result<[Vec<u32>; 2], Error>> {
    let split = |row: Vec<(u32, bool)>, inputs: usize| {
        let start = row[..inputs].iter().rposition(|(_, is_target)| !is_target)? + 1;
        let end = start + row[start..].iter().position(|&(id, _)| vocabulary.is_stop(id))?;
        Some([0..start, start..end].map(|part| row[part].iter().map(|&(id, _)| id).collect()))
    };
    (0..data.rows()).filter_map(move |index| data.row(index).map(|row| split(row, data.inputs(index))).transpose())
}

/// An answer's length without what the template writes before every one.
fn own_tokens(answer: &[u32], vocabulary: &Vocabulary) -> usize {
    answer.len().saturating_sub(vocabulary.lead_tokens())
}

/// The distinct answers, or none if they are too many or too long to be labels.
fn distinct(sets: &[&Dataset], vocabulary: &Vocabulary) -> Result<Vec<String>, Error> {
    let mut labels = BTreeSet::new();
    for question in sets.iter().flat_map(|data| questions(data, vocabulary)) {
        let [_, answer] = question?;
        labels.insert(vocabulary.decode(&answer).trim().to_owned());
        if labels.len() > MOST_LABELS || own_tokens(&answer, vocabulary) > SHORT {
            return Ok(Vec::new());
        }
    }
    Ok(Vec::from_iter(labels))
}

impl<'a> AccuracyTest<'a> {
    /// `None` unless `data` is conversations with short answers. They count as labels if their field is called that,
    /// or if they and those of `training` are few and repeat.
    pub fn new(
        data: &'a Dataset,
        training: Option<&Dataset>,
        vocabulary: &'a Vocabulary,
    ) -> Result<Option<Self>, Error> {
        Self::or_reason(data, training, vocabulary).map(Result::ok)
    }

    /// The same, with the reason if there can be none.
    pub fn or_reason(
        data: &'a Dataset,
        training: Option<&Dataset>,
        vocabulary: &'a Vocabulary,
    ) -> Result<Result<Self, NoAccuracy>, Error> {
        if !data.is_chat() {
            return Ok(Err(NoAccuracy::PlainText));
        }
        let (mut longest_prompt, mut longest_answer) = (0, 0);
        for question in questions(data, vocabulary) {
            let [prompt, answer] = question?;
            (longest_prompt, longest_answer) = (longest_prompt.max(prompt.len()), longest_answer.max(answer.len()));
            if own_tokens(&answer, vocabulary) > SHORT {
                return Ok(Err(NoAccuracy::LongAnswer { tokens: own_tokens(&answer, vocabulary) }));
            }
        }
        if longest_prompt == 0 {
            return Ok(Err(NoAccuracy::NoWholeAnswer));
        }
        let sets = Vec::from_iter([data].into_iter().chain(training));
        let mut labels = distinct(&sets, vocabulary)?;
        if data.kind != Kind::Labels && 3 * labels.len() > sets.iter().map(|set| set.rows()).sum() {
            labels.clear();
        }
        let context = longest_prompt + longest_answer + SLACK;
        Ok(Ok(Self { data, vocabulary, labels, longest_answer, context }))
    }

    /// Asks every question, and marks the answers.
    ///
    /// `generate` continues a prompt greedily, and hands each new token to its callback until that breaks or the
    /// context is full. `progress` is told how many rows are done.
    ///
    /// # Errors
    /// If the data's temporary file cannot be read. An error from `generate` or `progress` ends the test.
    pub fn score(
        &self,
        mut generate: impl FnMut(&[u32], &mut dyn FnMut(u32) -> ControlFlow<()>) -> Result<(), Error>,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Accuracy, Error> {
        let (mut tally, mut invalid_answers, mut rows) = (BTreeMap::<String, (usize, usize)>::new(), 0, 0);
        for question in questions(self.data, self.vocabulary) {
            let [prompt, answer] = question?;
            let expected = self.vocabulary.decode(&answer).trim().to_owned();
            let valid = if self.labels.is_empty() { std::slice::from_ref(&expected) } else { &self.labels };
            let given = self.ask(&mut generate, &prompt, valid)?;
            invalid_answers += usize::from(given.as_ref().is_none_or(|given| !valid.contains(given)));
            let label = if self.labels.is_empty() { "" } else { &expected };
            let (right, asked) = tally.entry(label.into()).or_default();
            *right += usize::from(given.as_ref() == Some(&expected));
            *asked += 1;
            rows += 1;
            progress(rows)?;
        }
        let share = |count: usize| count as f64 / rows as f64;
        let labels = (!self.labels.is_empty()).then(|| LabelAccuracy {
            majority_baseline: share(tally.values().map(|(_, asked)| *asked).max().unwrap_or(0)),
            recall: tally.iter().map(|(label, &(right, asked))| (label.clone(), right as f64 / asked as f64)).collect(),
            invalid_answers,
        });
        Ok(Accuracy { rows, exact_match: share(tally.values().map(|(right, _)| right).sum()), labels })
    }

    /// The greedy answer, or `None` as soon as it cannot become one of the `valid` ones.
    fn ask(
        &self,
        generate: &mut impl FnMut(&[u32], &mut dyn FnMut(u32) -> ControlFlow<()>) -> Result<(), Error>,
        prompt: &[u32],
        valid: &[String],
    ) -> Result<Option<String>, Error> {
        let (mut tokens, mut answer) = (Vec::new(), None);
        generate(prompt, &mut |token| {
            if self.vocabulary.is_stop(token) {
                answer = Some(self.vocabulary.decode(&tokens).trim().to_owned());
                return ControlFlow::Break(());
            }
            tokens.push(token);
            let text = self.vocabulary.decode(&tokens);
            let so_far = text.trim_end_matches(char::REPLACEMENT_CHARACTER).trim();
            let may_match =
                tokens.len() < self.longest_answer + SLACK && valid.iter().any(|one| one.starts_with(so_far));
            if may_match { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(answer)
    }
}

/// Data that is evaluated and then asked.
impl Workload for AccuracyTest<'_> {
    fn most_tokens(&self, rows: usize) -> usize {
        self.data.most_tokens(rows)
    }

    fn evaluation(&self) -> Option<Extent> {
        self.data.evaluation()
    }

    fn generation(&self) -> Option<usize> {
        Some(self.context)
    }
}
