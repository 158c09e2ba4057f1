//! Showing what training would make of a data file.

use std::collections::BTreeMap;

use serde::Serialize;
use tightfit_planner::Objective;

use super::context::Context;
use super::data_files::{self, files_in_words, note_passed_over, read_dataset};
use super::data_sources::{self, Wanted};
use super::model::ResolvedModel;
use crate::data::Ranking;
use crate::options::DataOptions;
use crate::text::MarkedToken;
use crate::{Error, Tokenizer};

/// The share of rows that the suggested length holds whole.
const SUGGESTED_SHARE: f64 = 0.99;
/// The suggested length is rounded up to a multiple of this.
const SUGGESTED_MULTIPLE: usize = 64;

/// What [`Runner::inspect_data`](super::Runner::inspect_data) found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DataOutcome {
    /// The rows that would be trained on.
    pub rows: usize,
    /// All of their tokens.
    pub tokens: usize,
    /// The tokens that the model would learn to predict.
    pub target_tokens: usize,
    /// Rows that were cut to the length.
    pub truncated_rows: usize,
    /// Rows that were left out, as their answer starts beyond the length.
    pub dropped_rows: usize,
    /// Bad rows that were passed over.
    pub skipped_rows: usize,
    /// Rows beyond the model's context, which training would refuse.
    pub overlong_rows: usize,
    /// Which fields became which turns, in words.
    pub mapping: String,
    /// A hash of the tokens, in hexadecimal.
    pub fingerprint: String,
    /// The median length of a row, in tokens.
    pub median_length: usize,
    /// The length of the longest row.
    pub longest_length: usize,
    /// A length that holds 99% of the rows whole.
    pub suggested_seq_len: usize,
    /// How many rows that length holds whole.
    #[serde(skip)]
    pub rows_within_suggestion: usize,
    /// The rows by their length.
    pub histogram: Vec<LengthBin>,
    /// What training would minimise.
    pub objective: Objective,
    /// The text of the first rows, or of their chosen sides.
    pub samples: Vec<Vec<Span>>,
    /// The text of their rejected sides, if the rows are pairs.
    pub rejected_samples: Vec<Vec<Span>>,
    /// Whether each one's answer is a good one, if the answers are marked.
    pub sample_labels: Vec<bool>,
}

/// The rows whose length is at most a power of two, and above half of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LengthBin {
    /// The power of two.
    pub up_to: usize,
    /// How many rows there are.
    pub rows: usize,
}

/// A stretch of a row whose tokens are all trained, or all not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Span {
    /// Its text, with any special tokens.
    pub text: String,
    /// Whether the model learns to predict it.
    pub trained: bool,
}

pub fn inspect(options: &DataOptions, context: &Context<'_>) -> Result<DataOutcome, Error> {
    let model = ResolvedModel::resolve(&options.model_options(), context)?;
    let record = model.record.as_ref();
    let recorded = record.map(|record| record.prompting.clone()).unwrap_or_default();
    let tokenizer = model.tokenizer(&context.prompting_for_training(&options.reading.prompting, recorded)?, context)?;
    let mut reading = data_files::reading(&options.reading, options.seq_len, options.reading.fields(record));
    reading.allows_overlong_rows = true;
    reading.objective = options.loss.objective;

    data_sources::require_used(&options.reading, &options.data, &[])?;
    let files = data_sources::find(&options.data, &options.reading, Wanted::Training, context)?;
    note_passed_over(&files, &[&files.training], "data", context);
    let shown = if files.training.is_empty() { files.to_evaluate() } else { &files.training };
    let (data, report) = read_dataset(shown, &tokenizer, &model.architecture, &reading, context)?;
    if !files.training.is_empty() && !files.evaluation.is_empty() {
        context.note(format!("Training evaluates on {}", files_in_words(&files.evaluation)));
    }

    let objective = options.loss.objective.unwrap_or(data.usual_objective());
    options.loss.settings(objective, None)?;

    let (mut samples, mut rejected_samples, mut sample_labels) = (Vec::new(), Vec::new(), Vec::new());
    for row in 0..data.rows().min(options.rows) {
        samples.push(spans(&data.row(row)?, &tokenizer));
        match data.ranking(row)? {
            Ranking::None => {}
            Ranking::Above(rejected) => rejected_samples.push(spans(&rejected, &tokenizer)),
            Ranking::Marked(is_desirable) => sample_labels.push(is_desirable),
        }
    }
    let lengths = &report.lengths;
    let context_len = model.architecture.max_positions().unwrap_or(usize::MAX);
    let suggested_seq_len = quantile(lengths, SUGGESTED_SHARE).next_multiple_of(SUGGESTED_MULTIPLE).min(context_len);
    Ok(DataOutcome {
        rows: data_files::total_rows(&data, &report),
        tokens: data_files::total_tokens(&data, &report),
        target_tokens: data.target_tokens(),
        truncated_rows: report.truncated_rows,
        dropped_rows: report.dropped_rows,
        skipped_rows: report.skipped_rows,
        overlong_rows: report.overlong_rows,
        mapping: report.mapping.to_string(),
        fingerprint: format!("{:016x}", data.fingerprint()),
        median_length: quantile(lengths, 0.5),
        longest_length: quantile(lengths, 1.0),
        suggested_seq_len,
        rows_within_suggestion: lengths.range(..=suggested_seq_len).map(|(_, rows)| rows).sum(),
        histogram: histogram(lengths),
        objective,
        samples,
        rejected_samples,
        sample_labels,
    })
}

/// The least length that `share` of the rows are within.
fn quantile(rows_by_length: &BTreeMap<usize, usize>, share: f64) -> usize {
    let wanted = share * rows_by_length.values().sum::<usize>() as f64;
    let mut seen = 0;
    for (&len, rows) in rows_by_length {
        seen += rows;
        if seen as f64 >= wanted {
            return len;
        }
    }
    0
}

fn histogram(rows_by_length: &BTreeMap<usize, usize>) -> Vec<LengthBin> {
    let first_power = quantile(rows_by_length, 0.0).next_power_of_two().ilog2();
    let last_power = quantile(rows_by_length, 1.0).next_power_of_two().ilog2();
    let bin = |power: u32| {
        let up_to = 1 << power;
        LengthBin { up_to, rows: rows_by_length.range(up_to / 2 + 1..=up_to).map(|(_, rows)| rows).sum() }
    };
    (first_power..=last_power).map(bin).collect()
}

fn spans(row: &[MarkedToken], tokenizer: &Tokenizer) -> Vec<Span> {
    let mut spans = Vec::new();
    for tokens in row.chunk_by(|(_, one), (_, next)| one == next) {
        let ids: Vec<u32> = tokens.iter().map(|&(id, _)| id).collect();
        let (_, trained) = tokens[0];
        spans.push(Span { text: tokenizer.decode(&ids), trained });
    }
    spans
}
