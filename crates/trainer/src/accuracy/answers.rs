//! Asking a test's questions, and setting each answer beside the expected one.

use std::ops::ControlFlow;

use serde::Serialize;
use tightfit_transformer::Sampling;
use tightfit_transformer::internal::{NextToken, Request, Requests};

use super::figures::Tally;
use super::{Accuracy, AccuracyTest, Question, answer_text, questions};
use crate::{Error, FinishReason};

/// A model's answer to one row, beside the row's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The row's number in its files, counted from 1.
    pub row: usize,
    /// What the user says last in the row.
    pub prompt: String,
    /// The row's answer, or the part of it that the pattern finds.
    pub expected: String,
    /// The model's answer, or the part of it that the pattern finds. It is empty if the pattern finds none.
    pub prediction: String,
    /// All of the model's answer, if there is a pattern.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub full_prediction: Option<String>,
    /// Why the model's answer ended.
    pub finish_reason: FinishReason,
    /// Whether the two are the same. Without a pattern, the answer must also have stopped.
    pub correct: bool,
}

/// One answer's tokens, without any that stopped it.
#[derive(Debug)]
pub(super) struct Given {
    tokens: Vec<u32>,
    has_stopped: bool,
}

/// A model's greedy answers to all of a test's questions.
#[derive(Debug)]
pub(crate) struct Answers<'a> {
    test: &'a AccuracyTest<'a>,
    given: Vec<Given>,
}

impl<'a> Answers<'a> {
    /// Has `generate` answer every question. `progress` is told how many rows are done.
    pub fn ask(
        test: &'a AccuracyTest<'a>,
        generate: impl FnOnce(&mut dyn Requests<Error>) -> Result<(), Error>,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let answers = Self { test, given: Vec::with_capacity(test.prompts.count) };
        let mut asking = Asking {
            answers,
            questions: questions(test.data, test.vocabulary),
            prompt: Vec::new(),
            ended: 0,
            progress,
        };
        generate(&mut asking)?;
        Ok(asking.answers)
    }

    /// Each answer, in the order of the rows.
    pub fn predictions(&self) -> impl Iterator<Item = Result<Prediction, Error>> {
        let questions = questions(self.test.data, self.test.vocabulary);
        questions.zip(&self.given).map(|(question, given)| Ok(self.prediction(&question?, given)))
    }

    fn prediction(&self, question: &Question, given: &Given) -> Prediction {
        let AccuracyTest { vocabulary, judging, .. } = self.test;
        let expected = judging.expected_part(&answer_text(&question.answer, vocabulary));
        let whole = answer_text(&given.tokens, vocabulary);
        let (prediction, full_prediction) = match &judging.pattern {
            Some(_) => (judging.part_in(&whole).unwrap_or_default().into(), Some(whole)),
            None => (whole, None),
        };
        Prediction {
            row: question.row,
            prompt: vocabulary.last_question(&question.prompt),
            correct: prediction == expected && (given.has_stopped || judging.pattern.is_some()),
            finish_reason: if given.has_stopped { FinishReason::Stop } else { FinishReason::Length },
            expected,
            prediction,
            full_prediction,
        }
    }

    pub fn accuracy(&self) -> Result<Accuracy, Error> {
        let mut tally = Tally::new(&self.test.labels);
        for prediction in self.predictions() {
            tally.add(&prediction?);
        }
        Ok(tally.accuracy())
    }
}

struct Asking<'a, 'p, Q> {
    answers: Answers<'a>,
    questions: Q,
    /// The prompt of the latest request.
    prompt: Vec<u32>,
    ended: usize,
    progress: &'p mut dyn FnMut(usize) -> Result<(), Error>,
}

impl<Q: Iterator<Item = Result<Question, Error>>> Requests<Error> for Asking<'_, '_, Q> {
    fn next_request(&mut self) -> Result<Option<Request<'_>>, Error> {
        let Some(question) = self.questions.next().transpose()? else { return Ok(None) };
        self.answers.given.push(Given { tokens: Vec::new(), has_stopped: false });
        self.prompt = question.prompt;
        Ok(Some(Request { prompt: &self.prompt, sampling: Sampling::default() }))
    }

    fn on_token(&mut self, token: NextToken) -> Result<ControlFlow<()>, Error> {
        let test = self.answers.test;
        let given = &mut self.answers.given[token.request];
        given.has_stopped = test.vocabulary.is_stop(token.id);
        if !given.has_stopped {
            given.tokens.push(token.id);
        }
        if !given.has_stopped && !token.is_last && given.tokens.len() < test.most_new_tokens {
            return Ok(ControlFlow::Continue(()));
        }
        given.tokens.shrink_to_fit();
        self.ended += 1;
        (self.progress)(self.ended)?;
        Ok(ControlFlow::Break(()))
    }
}
