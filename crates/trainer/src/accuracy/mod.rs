//! Measures how many greedy answers match the data's exactly. A loss can fall a long way with no answer right.

mod answers;
mod figures;

use std::collections::BTreeSet;

use regex_lite::Regex;
use tightfit_planner::internal::PromptCounter;
use tightfit_planner::{Extent, Sequences, Workload};

use crate::data::RowKind;
use crate::text::MarkedToken;
use crate::{Dataset, Error, Vocabulary};
pub(crate) use answers::Answers;
use answers::Given;
pub use answers::Prediction;
pub use figures::{Accuracy, JsonAccuracy, LabelAccuracy};

/// Unless it is asked for, exact match is measured only if no answer has more tokens than this.
const MOST_ANSWER_TOKENS: usize = 32;
/// An answer may be half as long again as the data's longest, or this many tokens longer if that is more.
const SLACK_TOKENS: usize = 8;
/// Answers that are more varied than this are not labels.
const MOST_LABELS: usize = 256;
/// Answers in a field that is not named like a label count as labels if each occurs this often, on average.
const LEAST_ROWS_PER_LABEL: usize = 3;

/// What the user asks of an [`AccuracyTest`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Judging {
    /// Whether there is a test even if the answers are long or ranked.
    pub is_requested: bool,
    /// Whether the job has no point without one.
    pub is_required: bool,
    /// What finds the part of an answer that is compared.
    pub pattern: Option<Regex>,
    /// The most tokens in an answer.
    pub max_tokens: Option<usize>,
}

impl Judging {
    /// The first group of the pattern's first match in `text`, or all of that match if no group is in it.
    fn part_in<'t>(&self, text: &'t str) -> Option<&'t str> {
        let groups = self.pattern.as_ref()?.captures(text)?;
        Some(groups.iter().skip(1).flatten().next().or(groups.get(0))?.as_str().trim())
    }

    /// A row may have only the short answer that the pattern is to find in the model's.
    fn expected_part(&self, answer: &str) -> String {
        self.part_in(answer).unwrap_or(answer).into()
    }
}

/// The rows of a data set as questions, each with its last answer.
#[derive(Clone, Debug)]
pub struct AccuracyTest<'a> {
    data: &'a Dataset,
    vocabulary: &'a Vocabulary,
    judging: Judging,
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
    /// The rows teach which answers are better, and not what to answer.
    #[error("the rows rank answers")]
    Ranked,
}

/// A row's last answer, without its stop token, and all the tokens before it.
struct Question {
    /// The row's number in its files.
    row: usize,
    prompt: Vec<u32>,
    answer: Vec<u32>,
}

impl Question {
    /// It is `None` if the row's answer was cut off before its stop token.
    fn of_row(number: usize, row: &[MarkedToken], vocabulary: &Vocabulary) -> Option<Self> {
        let last_target = row.iter().rposition(|&(_, is_target)| is_target)?;
        let answer_start = row[..last_target].iter().rposition(|&(_, is_target)| !is_target)? + 1;
        let (prompt, rest) = row.split_at(answer_start);
        let answer_len = rest.iter().position(|&(id, _)| vocabulary.is_stop(id))?;
        let ids = |tokens: &[MarkedToken]| tokens.iter().map(|&(id, _)| id).collect();
        Some(Self { row: number, prompt: ids(prompt), answer: ids(&rest[..answer_len]) })
    }

    /// The answer's length, without what the chat template writes before every answer.
    fn own_answer_tokens(&self, vocabulary: &Vocabulary) -> usize {
        self.answer.len().saturating_sub(vocabulary.answer_prefix_tokens())
    }
}

/// The questions of the rows that have a whole answer, and a good one.
fn questions(data: &Dataset, vocabulary: &Vocabulary) -> impl Iterator<Item = Result<Question, Error>> {
    (0..data.rows()).filter(|&index| data.is_desirable(index)).filter_map(move |index| match data.row(index) {
        Ok(row) => Question::of_row(data.number(index) as usize, &row, vocabulary).map(Ok),
        Err(error) => Some(Err(error)),
    })
}

/// An answer in the form in which it is compared.
fn answer_text(tokens: &[u32], vocabulary: &Vocabulary) -> String {
    vocabulary.decode(tokens).trim().to_owned()
}

/// The different answers of both data sets, sorted. There are none if the answers are not labels.
fn find_labels(
    data: &Dataset,
    training: Option<&Dataset>,
    vocabulary: &Vocabulary,
    judging: &Judging,
) -> Result<Vec<String>, Error> {
    let mut labels = BTreeSet::new();
    let mut rows = 0;
    for set in std::iter::once(data).chain(training) {
        rows += set.rows();
        for question in questions(set, vocabulary) {
            let question = question?;
            let answer = answer_text(&question.answer, vocabulary);
            let label = judging.expected_part(&answer);
            let tokens = question.own_answer_tokens(vocabulary) * label.len().max(1) / answer.len().max(1);
            labels.insert(label);
            if labels.len() > MOST_LABELS || tokens > MOST_ANSWER_TOKENS {
                return Ok(Vec::new());
            }
        }
    }
    // The results of sums repeat too, but a table of them would say nothing.
    let are_found_numbers = judging.pattern.is_some() && labels.iter().any(|label| label.parse::<f64>().is_ok());
    let answers_repeat = rows >= LEAST_ROWS_PER_LABEL * labels.len() && !are_found_numbers;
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
        Self::judging(Judging::default(), data, training, vocabulary)
    }

    /// Like [`or_reason`](Self::or_reason), as the user asks for it.
    pub(crate) fn judging(
        judging: Judging,
        data: &'a Dataset,
        training: Option<&Dataset>,
        vocabulary: &'a Vocabulary,
    ) -> Result<Result<Self, NoAccuracy>, Error> {
        if !data.is_chat() {
            return Ok(Err(NoAccuracy::PlainText));
        }
        if data.is_ranked() && !judging.is_requested {
            return Ok(Err(NoAccuracy::Ranked));
        }
        let mut longest_prompt = 0;
        let mut longest_answer = 0;
        let mut prompts = PromptCounter::default();
        for question in questions(data, vocabulary) {
            let question = question?;
            let tokens = question.own_answer_tokens(vocabulary);
            if tokens > MOST_ANSWER_TOKENS && !judging.is_requested {
                return Ok(Err(NoAccuracy::LongAnswer { tokens }));
            }
            longest_prompt = longest_prompt.max(question.prompt.len());
            longest_answer = longest_answer.max(question.answer.len());
            prompts.add(&question.prompt);
        }
        if longest_prompt == 0 {
            return Ok(Err(NoAccuracy::NoWholeAnswer));
        }
        let labels = find_labels(data, training, vocabulary, &judging)?;
        let most_new_tokens = judging.max_tokens.unwrap_or(longest_answer + SLACK_TOKENS.max(longest_answer / 2));
        Ok(Ok(Self {
            data,
            vocabulary,
            judging,
            labels,
            most_new_tokens,
            longest_prompt,
            prompts: prompts.sequences(),
        }))
    }

    /// The most bytes that a model's answers take.
    pub(crate) fn bytes(&self) -> usize {
        /// What the allocator adds to an answer's tokens.
        const ALLOCATION_BYTES: usize = 32;
        self.prompts.count * (size_of::<Given>() + ALLOCATION_BYTES + size_of::<u32>() * self.most_new_tokens)
    }

    /// A job's length that leaves room for the answers that the user has allowed, within a model's `context`.
    pub(crate) fn seq_len(&self, of_rows: usize, context: Option<usize>) -> usize {
        let allowed = self.judging.max_tokens.map_or(0, |tokens| self.longest_prompt + tokens);
        of_rows.max(allowed.min(context.unwrap_or(usize::MAX)))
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
