//! Measures how many greedy answers match the data's exactly. A loss can fall a long way with no answer right.

mod scoring;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tightfit_planner::internal::PromptCounter;
use tightfit_planner::{Extent, Sequences, Workload};
use tightfit_transformer::internal::Requests;

use crate::data::RowKind;
use crate::text::MarkedToken;
use crate::{Dataset, Error, Vocabulary};
use scoring::Scoring;

/// Exact match is measured only if no answer has more tokens than this.
const MOST_ANSWER_TOKENS: usize = 32;
/// How many tokens a right answer may have beyond the data's longest, as the model may spell it in other pieces.
const SLACK_TOKENS: usize = 8;
/// Answers that are more varied than this are not labels.
const MOST_LABELS: usize = 256;
/// Answers in a field that is not named like a label count as labels if each occurs this often, on average.
const LEAST_ROWS_PER_LABEL: usize = 3;

/// The rows of a data set as questions, each with its last answer.
#[derive(Clone, Debug)]
pub struct AccuracyTest<'a> {
    data: &'a Dataset,
    vocabulary: &'a Vocabulary,
    /// Every valid answer, sorted. It is empty if the answers are not labels.
    labels: Vec<String>,
    /// The most tokens that the model may generate for one answer.
    most_new_tokens: usize,
    /// The tokens in the longest prompt.
    longest_prompt: usize,
    prompts: Sequences,
}

/// Why exact match cannot be measured on a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoAccuracy {
    /// The rows are not conversations.
    #[error("the rows are plain text, with no answers")]
    PlainText,
    /// An answer is too long for exact match to say much.
    #[error("an answer has {tokens} tokens, and exact match is for answers of up to {MOST_ANSWER_TOKENS}")]
    LongAnswer {
        /// Its length.
        tokens: usize,
    },
    /// Every answer was cut off before its end.
    #[error("no answer ends with a stop token")]
    NoWholeAnswer,
}

/// How many of an [`AccuracyTest`]'s answers were right.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// How many rows were asked.
    pub rows: usize,
    /// The share of them that were answered exactly, apart from spaces at the ends.
    pub exact_match: f64,
    /// Further figures, if the answers are labels.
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
    /// How many answers were no label at all.
    pub invalid_answers: usize,
}

/// A row's last answer, without its stop token, and all the tokens before it.
struct Question {
    prompt: Vec<u32>,
    answer: Vec<u32>,
}

impl Question {
    /// It is `None` if the row's answer was cut off before its stop token.
    fn of_row(row: &[MarkedToken], vocabulary: &Vocabulary) -> Option<Self> {
        let last_target = row.iter().rposition(|&(_, is_target)| is_target)?;
        let answer_start = row[..last_target].iter().rposition(|&(_, is_target)| !is_target)? + 1;
        let (prompt, rest) = row.split_at(answer_start);
        let answer_len = rest.iter().position(|&(id, _)| vocabulary.is_stop(id))?;
        let ids = |tokens: &[MarkedToken]| tokens.iter().map(|&(id, _)| id).collect();
        Some(Self { prompt: ids(prompt), answer: ids(&rest[..answer_len]) })
    }

    /// The answer's length, without what the chat template writes before every answer.
    fn own_answer_tokens(&self, vocabulary: &Vocabulary) -> usize {
        self.answer.len().saturating_sub(vocabulary.answer_prefix_tokens())
    }
}

/// The questions of the rows that have a whole answer.
fn questions(data: &Dataset, vocabulary: &Vocabulary) -> impl Iterator<Item = Result<Question, Error>> {
    (0..data.rows()).filter_map(move |index| match data.row(index) {
        Ok(row) => Question::of_row(&row, vocabulary).map(Ok),
        Err(error) => Some(Err(error)),
    })
}

/// An answer in the form in which it is compared.
fn answer_text(tokens: &[u32], vocabulary: &Vocabulary) -> String {
    vocabulary.decode(tokens).trim().to_owned()
}

/// The different answers of both data sets, sorted. There are none if the answers are not labels.
fn find_labels(data: &Dataset, training: Option<&Dataset>, vocabulary: &Vocabulary) -> Result<Vec<String>, Error> {
    let mut labels = BTreeSet::new();
    let mut rows = 0;
    for set in std::iter::once(data).chain(training) {
        rows += set.rows();
        for question in questions(set, vocabulary) {
            let question = question?;
            labels.insert(answer_text(&question.answer, vocabulary));
            if labels.len() > MOST_LABELS || question.own_answer_tokens(vocabulary) > MOST_ANSWER_TOKENS {
                return Ok(Vec::new());
            }
        }
    }
    let answers_repeat = rows >= LEAST_ROWS_PER_LABEL * labels.len();
    if data.kind != RowKind::Labels && !answers_repeat {
        return Ok(Vec::new());
    }
    Ok(labels.into_iter().collect())
}

impl<'a> AccuracyTest<'a> {
    /// A test on `data`, or `None` unless that is conversations with short answers.
    ///
    /// The answers count as labels if their field is named like one, or if they and those of `training` are few and
    /// repeat.
    ///
    /// # Errors
    /// If a temporary file of tokens cannot be read.
    pub fn new(
        data: &'a Dataset,
        training: Option<&Dataset>,
        vocabulary: &'a Vocabulary,
    ) -> Result<Option<Self>, Error> {
        Self::or_reason(data, training, vocabulary).map(Result::ok)
    }

    /// Like [`new`](Self::new), with the reason if there can be no test.
    ///
    /// # Errors
    /// If a temporary file of tokens cannot be read.
    pub fn or_reason(
        data: &'a Dataset,
        training: Option<&Dataset>,
        vocabulary: &'a Vocabulary,
    ) -> Result<Result<Self, NoAccuracy>, Error> {
        if !data.is_chat() {
            return Ok(Err(NoAccuracy::PlainText));
        }
        let mut longest_prompt = 0;
        let mut longest_answer = 0;
        let mut prompts = PromptCounter::default();
        for question in questions(data, vocabulary) {
            let question = question?;
            let tokens = question.own_answer_tokens(vocabulary);
            if tokens > MOST_ANSWER_TOKENS {
                return Ok(Err(NoAccuracy::LongAnswer { tokens }));
            }
            longest_prompt = longest_prompt.max(question.prompt.len());
            longest_answer = longest_answer.max(question.answer.len());
            prompts.add(&question.prompt);
        }
        if longest_prompt == 0 {
            return Ok(Err(NoAccuracy::NoWholeAnswer));
        }
        let labels = find_labels(data, training, vocabulary)?;
        let most_new_tokens = longest_answer + SLACK_TOKENS;
        Ok(Ok(Self { data, vocabulary, labels, most_new_tokens, longest_prompt, prompts: prompts.sequences() }))
    }

    /// Has `generate` answer every question, and scores the answers. `progress` is told how many rows are done.
    pub(crate) fn score(
        &self,
        generate: impl FnOnce(&mut dyn Requests<Error>) -> Result<(), Error>,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Accuracy, Error> {
        let mut scoring = Scoring::new(self, questions(self.data, self.vocabulary), progress);
        generate(&mut scoring)?;
        Ok(scoring.accuracy())
    }
}

/// The data is first evaluated for its loss, and then its questions are asked.
impl Workload for AccuracyTest<'_> {
    fn most_tokens(&self, rows: usize) -> usize {
        self.data.most_tokens(rows)
    }

    fn evaluation(&self) -> Option<Extent> {
        self.data.evaluation()
    }

    fn generation(&self) -> Option<usize> {
        Some(self.longest_prompt + self.most_new_tokens)
    }

    fn prompts(&self) -> Option<Sequences> {
        Some(self.prompts)
    }
}
