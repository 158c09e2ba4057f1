//! Asking a test's questions, and counting the right answers as they come.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use tightfit_transformer::Sampling;
use tightfit_transformer::internal::{NextToken, Request, Requests};

use super::{Accuracy, AccuracyTest, LabelAccuracy, Question, answer_text};
use crate::Error;

/// How many questions were asked, and how many of them were answered right.
#[derive(Default)]
struct Tally {
    asked: usize,
    right: usize,
}

impl Tally {
    fn add(&mut self, is_right: bool) {
        self.asked += 1;
        if is_right {
            self.right += 1;
        }
    }

    fn share_right(&self) -> f64 {
        self.right as f64 / self.asked as f64
    }
}

/// A question whose answer has not ended.
struct Open {
    expected: String,
    given: Vec<u32>,
}

/// What has become of an answer.
enum Verdict {
    Undecided,
    /// It has ended as a label or, if there are none, as the expected answer.
    Valid(String),
    Invalid,
}

pub(super) struct Scoring<'a, Q> {
    test: &'a AccuracyTest<'a>,
    questions: Q,
    progress: &'a mut dyn FnMut(usize) -> Result<(), Error>,
    /// The prompt of the latest request.
    prompt: Vec<u32>,
    /// The open questions, by the numbers of their requests.
    open: BTreeMap<usize, Open>,
    overall: Tally,
    by_label: BTreeMap<String, Tally>,
    invalid_answers: usize,
}

impl<'a, Q> Scoring<'a, Q> {
    pub fn new(
        test: &'a AccuracyTest<'a>,
        questions: Q,
        progress: &'a mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Self {
        Self {
            test,
            questions,
            progress,
            prompt: Vec::new(),
            open: BTreeMap::new(),
            overall: Tally::default(),
            by_label: BTreeMap::new(),
            invalid_answers: 0,
        }
    }

    pub fn accuracy(self) -> Accuracy {
        let Self { test, overall, by_label, invalid_answers, .. } = self;
        let mut accuracy = Accuracy { rows: overall.asked, exact_match: overall.share_right(), labels: None };
        if !test.labels.is_empty() {
            let rows_of_commonest = by_label.values().map(|tally| tally.asked).max().unwrap_or(0);
            accuracy.labels = Some(LabelAccuracy {
                majority_baseline: rows_of_commonest as f64 / overall.asked as f64,
                recall: by_label.into_iter().map(|(label, tally)| (label, tally.share_right())).collect(),
                invalid_answers,
            });
        }
        accuracy
    }
}

impl Open {
    /// Takes one more token. The answer is invalid as soon as it cannot become a valid one.
    fn take(&mut self, token: NextToken, test: &AccuracyTest<'_>) -> Verdict {
        let valid_answers = if test.labels.is_empty() { std::slice::from_ref(&self.expected) } else { &test.labels };
        if test.vocabulary.is_stop(token.id) {
            let answer = answer_text(&self.given, test.vocabulary);
            return if valid_answers.contains(&answer) { Verdict::Valid(answer) } else { Verdict::Invalid };
        }
        self.given.push(token.id);
        let text = test.vocabulary.decode(&self.given);
        // The last character may not be complete yet.
        let so_far = text.trim_end_matches(char::REPLACEMENT_CHARACTER).trim();
        let may_become_valid = valid_answers.iter().any(|valid| valid.starts_with(so_far));
        let has_room = self.given.len() < test.most_new_tokens && !token.is_last;
        if may_become_valid && has_room { Verdict::Undecided } else { Verdict::Invalid }
    }
}

impl<Q: Iterator<Item = Result<Question, Error>>> Requests<Error> for Scoring<'_, Q> {
    fn next_request(&mut self) -> Result<Option<Request<'_>>, Error> {
        let Some(question) = self.questions.next().transpose()? else { return Ok(None) };
        let number = self.overall.asked + self.open.len();
        let expected = answer_text(&question.answer, self.test.vocabulary);
        self.open.insert(number, Open { expected, given: Vec::new() });
        self.prompt = question.prompt;
        Ok(Some(Request { prompt: &self.prompt, sampling: Sampling::default() }))
    }

    fn on_token(&mut self, token: NextToken) -> Result<ControlFlow<()>, Error> {
        let mut open = self.open.remove(&token.request).expect("only an open question gets tokens");
        let is_right = match open.take(token, self.test) {
            Verdict::Undecided => {
                self.open.insert(token.request, open);
                return Ok(ControlFlow::Continue(()));
            }
            Verdict::Valid(answer) => answer == open.expected,
            Verdict::Invalid => {
                self.invalid_answers += 1;
                false
            }
        };
        self.overall.add(is_right);
        if !self.test.labels.is_empty() {
            self.by_label.entry(open.expected).or_default().add(is_right);
        }
        (self.progress)(self.overall.asked)?;
        Ok(ControlFlow::Break(()))
    }
}
