//! A model's answers beside the rows that they are to: the first wrong ones, and a file of all.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::accuracy::Answers;
use crate::data::for_each_numbered_row;
use crate::runner::context::Context;
use crate::runner::data_files::read_within_ceiling;
use crate::runner::row_file::RowFile;
use crate::{Error, Prediction, Reading};

/// How many rows an outcome has as examples.
pub(super) const ROWS_SHOWN: usize = 5;

pub fn first_wrong_rows(answers: &Answers<'_>) -> Result<Vec<Prediction>, Error> {
    answers
        .predictions()
        .filter(|answer| !answer.as_ref().is_ok_and(|answer| answer.correct))
        .take(ROWS_SHOWN)
        .collect()
}

/// A file in which each row has its own fields, and then the model's answer.
pub struct PredictionFile<'a> {
    file: RowFile<'a>,
    path: &'a Path,
    context: &'a Context<'a>,
}

impl<'a> PredictionFile<'a> {
    pub fn create(path: &'a Path, context: &'a Context<'a>) -> Result<Self, Error> {
        Ok(Self { file: RowFile::create(path, context)?, path, context })
    }

    /// Adds the answers to rows that were read from `files`. If the file has those of several models, `model` says whose.
    pub fn add(
        &mut self,
        answers: &Answers<'_>,
        files: &[PathBuf],
        reading: &Reading,
        model: Option<&str>,
    ) -> Result<(), Error> {
        let context = self.context;
        let mut predictions = answers.predictions();
        // A pipe cannot be read again, so its rows have only their prompts.
        if !files.iter().all(|file| file.is_file()) {
            return predictions.try_for_each(|answer| {
                answer.and_then(|answer| self.push(&json!({"prompt": answer.prompt}).to_string(), answer, model))
            });
        }
        let numbers: Vec<u32> =
            answers.predictions().map(|answer| Ok(answer?.row as u32)).collect::<Result<_, Error>>()?;
        read_within_ceiling(reading, context, |reading| {
            for_each_numbered_row(files, reading, &numbers, &mut |row| {
                predictions.next().map_or(Ok(()), |answer| self.push(row, answer?, model))
            })
        })?;
        match predictions.next() {
            Some(_) => {
                Err(Error::content(&files[0], "it has changed since it was read, so the predictions are not written"))
            }
            None => Ok(()),
        }
    }

    fn push(&mut self, row: &str, answer: Prediction, model: Option<&str>) -> Result<(), Error> {
        let mut added = Vec::from_iter(model.map(|model| ("model", json!(model))));
        added.extend([
            ("row", json!(answer.row)),
            ("expected", json!(answer.expected)),
            ("prediction", json!(answer.prediction)),
        ]);
        added.extend(answer.full_prediction.map(|text| ("full_prediction", json!(text))));
        added.extend([("finish_reason", json!(answer.finish_reason)), ("correct", json!(answer.correct))]);
        Ok(self.file.push(row, &added)?)
    }

    pub fn commit(self) -> Result<(), Error> {
        self.file.commit()?;
        self.context.note(format!("The predictions are in {}", self.path.display()));
        Ok(())
    }
}
