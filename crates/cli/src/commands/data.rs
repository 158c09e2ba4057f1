//! `tightfit data`, and how every command reads a data file and says what it found.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use tightfit_model::Architecture;
use tightfit_planner::Ceiling;
use tightfit_trainer::{DataFiles, DataReport, Dataset, Reading, Tokenizer};

use crate::args::{DataOptions, ModelOptions};
use crate::process::Limits;
use crate::subject::Subject;
use crate::terminal::{count, print};

/// The share of rows that the suggested length holds whole.
const COVERED: f64 = 0.99;
const BAR: usize = 40;

pub fn read_data(
    paths: &[PathBuf],
    (tokenizer, architecture): (&Tokenizer, &Architecture),
    reading: &Reading,
    _ceiling: &Ceiling,
) -> Result<(Dataset, DataReport)> {
    let path = &paths[0];
    let (mut reading, limit) = (reading.clone(), architecture.position_limit().unwrap_or(usize::MAX));
    let advice = if limit <= reading.seq_len { "The model can take no more" } else { "Raise --seq-len" };
    reading.seq_len = reading.seq_len.min(limit);
    let ((data, report), seq_len) = (Dataset::read_all(paths, tokenizer, &reading)?, reading.seq_len);
    let (rows, tokens, targets) = (count(data.rows()), count(data.tokens()), count(data.target_tokens()));
    note!("{}: {rows} rows, {tokens} tokens, {targets} of them targets; {}", path.display(), report.mapping);
    if report.is_windows_1252 {
        note!("warning: it is not UTF-8, and was read as Windows-1252. If that is wrong, save it as UTF-8");
    }
    if let Some((place, problem)) = &report.first_skipped {
        note!("warning: {} bad rows were skipped. The first is at {place}: {problem}", count(report.skipped_rows));
    }
    if report.truncated_rows > 0 {
        note!("warning: {} rows were cut to {seq_len} tokens. {advice}", count(report.truncated_rows));
    }
    if report.dropped_rows > 0 {
        note!(
            "warning: {} rows were left out, as their answers start beyond {seq_len} tokens. {advice}",
            count(report.dropped_rows)
        );
    }
    if let Some((place, token)) = &report.first_special_token {
        let rows = count(report.special_token_rows);
        note!(
            "warning: {rows} rows spell a special token, which the model takes for that token. The first is {token} at {place}"
        );
    }
    if let Some(limit) = architecture.max_positions().filter(|&limit| data.longest_row() > limit) {
        note!("warning: a row has {} tokens, but the model was made for at most {limit}", data.longest_row());
    }
    Ok((data, report))
}

/// The least length that `share` of the rows are within.
fn quantile(lengths: &BTreeMap<usize, usize>, share: f64) -> usize {
    let (wanted, mut seen) = (share * lengths.values().sum::<usize>() as f64, 0);
    let reached = lengths.iter().find(|(_, rows)| {
        seen += *rows;
        seen as f64 >= wanted
    });
    reached.map_or(0, |(len, _)| *len)
}

/// Rows by the power of two that their length is at most.
fn histogram(lengths: &BTreeMap<usize, usize>) -> Vec<(usize, usize)> {
    let [first, last] = [0.0, 1.0].map(|share| quantile(lengths, share).next_power_of_two().ilog2());
    (first..=last)
        .map(|power| (1 << power, lengths.range((1 << power) / 2 + 1..=1 << power).map(|(_, rows)| rows).sum()))
        .collect()
}

/// A row's text in runs, each with whether it is trained.
fn spans(data: &Dataset, row: usize, tokenizer: &Tokenizer) -> Result<Vec<(String, bool)>> {
    let text = |run: &[(u32, bool)]| (tokenizer.decode(&Vec::from_iter(run.iter().map(|(id, _)| *id))), run[0].1);
    Ok(data.row(row)?.chunk_by(|a, b| a.1 == b.1).map(text).collect())
}

pub fn run(options: &DataOptions, json: bool) -> Result<()> {
    super::in_pool(options.threads.count(), || show(options, json))
}

fn show(options: &DataOptions, json: bool) -> Result<()> {
    let subject = Subject::open(&ModelOptions::new(&options.model, &options.hub))?;
    let record = subject.record.as_ref();
    let ceiling = super::ceiling(None)?;
    let limits = Limits { ceiling: &ceiling, threads: options.threads.count() };
    let tokenizer = subject.tokenizer(&options.reading.prompting.prompting(record), limits)?;
    let reading = options.reading.reading(options.seq_len, options.reading.fields(record));
    let files = DataFiles::find(&options.data)?;
    let (data, report) = read_data(&files.training, (&tokenizer, &subject.architecture), &reading, &ceiling)?;
    let samples =
        (0..data.rows().min(options.rows)).map(|row| spans(&data, row, &tokenizer)).collect::<Result<Vec<_>>>()?;
    let ([median, covering, longest], bins) =
        ([0.5, COVERED, 1.0].map(|share| quantile(&report.lengths, share)), histogram(&report.lengths));
    let suggested = covering.next_multiple_of(64).min(subject.architecture.max_positions().unwrap_or(usize::MAX));
    if json {
        let sample = |spans: &Vec<(String, bool)>| {
            Value::from_iter(spans.iter().map(|(text, trained)| json!({"text": text, "trained": trained})))
        };
        return print(json!({
            "rows": data.rows(),
            "tokens": data.tokens(),
            "target_tokens": data.target_tokens(),
            "truncated_rows": report.truncated_rows,
            "dropped_rows": report.dropped_rows,
            "skipped_rows": report.skipped_rows,
            "special_token_rows": report.special_token_rows,
            "mapping": report.mapping,
            "fingerprint": format!("{:016x}", data.fingerprint()),
            "median_length": median,
            "longest_length": longest,
            "suggested_seq_len": suggested,
            "histogram": Value::from_iter(bins.iter().map(|(most, rows)| json!({"up_to": most, "rows": rows}))),
            "samples": Value::from_iter(samples.iter().map(sample)),
        }));
    }
    for (number, spans) in (1..).zip(&samples) {
        let text: String =
            spans.iter().map(|(text, trained)| if *trained { format!("⟦{text}⟧") } else { text.clone() }).collect();
        // A file's own control characters must not drive the terminal.
        let text = text.replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "\u{FFFD}");
        print(format!("Row {number}, with what is trained in ⟦ ⟧:\n{text}\n"))?;
    }
    print("Tokens      Rows")?;
    let tallest = bins.iter().map(|(_, rows)| *rows).max().unwrap_or(1);
    for (most, rows) in bins {
        print(format!("≤ {:<7} {:>6} {}", count(most), count(rows), "█".repeat((BAR * rows).div_ceil(tallest))))?;
    }
    let whole: usize = report.lengths.range(..=suggested).map(|(_, rows)| rows).sum();
    let (median, longest, all) = (count(median), count(longest), count(report.lengths.values().sum()));
    print(format!(
        "\nThe median is {median} tokens and the longest {longest}. --seq-len {suggested} holds {} of {all} rows whole",
        count(whole)
    ))
}
