//! `tightfit data`, and how every command reads a data file and says what it found.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use tightfit_model::Architecture;
use tightfit_planner::Ceiling;
use tightfit_trainer::{BadRow, DataFiles, DataReport, Dataset, Error, Reading, Tokenizer};

use crate::Refusal;
use crate::args::{DataOptions, ModelOptions};
use crate::flags::spelled;
use crate::process::{self, Limits};
use crate::subject::Subject;
use crate::terminal::{bytes, count, counted, print};

/// The share of rows that the suggested length holds whole.
const COVERED: f64 = 0.99;
const BAR: usize = 40;
const MOST_FILES_NAMED: usize = 3;
/// What reading takes without counting it: 4 MiB of tokens, the readers' code and their buffers.
const UNSEEN_BYTES: usize = 7 << 20;
/// A thread's stack, and the words that its tokenizer remembers.
const UNSEEN_BYTES_PER_THREAD: usize = 1 << 20;
/// Enough for ordinary rows. Every plan has this much beyond what the process holds, so one that fits is not refused.
const LEAST_SPARE_BYTES: usize = 4 << 20;
/// A ceiling that is passed already cannot be kept, and the plan that follows says more than a refusal here would.
const SPARE_BYTES_BEYOND_CEILING: usize = 256 << 20;

/// `reading`, within what the ceiling leaves this process.
pub fn within(reading: &Reading, ceiling: &Ceiling) -> Reading {
    let resident = process::resident_bytes().unwrap_or(0);
    let unseen = UNSEEN_BYTES + rayon::current_num_threads() * UNSEEN_BYTES_PER_THREAD;
    let mut reading = reading.clone();
    reading.spare_bytes = Some(match ceiling.bytes.checked_sub(resident) {
        Some(spare) => spare.saturating_sub(unseen).max(LEAST_SPARE_BYTES),
        None => SPARE_BYTES_BEYOND_CEILING,
    });
    reading
}

/// Gives an error for want of memory its exit code, and the budget that it asks for. `reading` is from [`within`].
pub fn explain(error: Error, reading: &Reading, ceiling: &Ceiling) -> anyhow::Error {
    let Some(missing) = error.missing_bytes() else { return error.into() };
    let error = spelled(&error.shortage_message().unwrap_or_else(|| error.message()));
    let taken = process::resident_bytes().unwrap_or(0)
        + UNSEEN_BYTES
        + rayon::current_num_threads() * UNSEEN_BYTES_PER_THREAD
        + reading.spare_bytes.unwrap_or(0);
    // Once the file is open, its rows need room too.
    let megabytes = (taken.max(ceiling.bytes) + missing + LEAST_SPARE_BYTES).div_ceil(1_000_000);
    Refusal::will_not_fit(format!(
        "{error}. The command may use {} ({}), and going on needs --budget {megabytes}MB or more",
        bytes(ceiling.bytes),
        ceiling.source
    ))
    .into()
}

/// Reads data for a model, and says what was found.
pub fn read_data(
    paths: &[PathBuf],
    (tokenizer, architecture): (&Tokenizer, &Architecture),
    reading: &Reading,
    ceiling: &Ceiling,
) -> Result<(Dataset, DataReport)> {
    let mut reading = within(reading, ceiling);
    let limit = architecture.position_limit().unwrap_or(usize::MAX);
    reading.seq_len = reading.seq_len.min(limit);
    reading.context = architecture.max_positions();
    let (data, report) =
        Dataset::read_all(paths, tokenizer, &reading).map_err(|error| explain(error, &reading, ceiling))?;

    let (rows, tokens) = totals(&data, &report);
    note!(
        "{}: {}, {}, {} of them targets; {}",
        files_in_words(paths),
        counted(rows, "row"),
        counted(tokens, "token"),
        count(data.target_tokens()),
        report.mapping
    );
    for warning in report.warnings.iter().map(spelled).chain(row_warnings(&data, &report, &reading, limit)) {
        note!("warning: {warning}");
    }
    Ok((data, report))
}

/// The rows and their tokens, with those that were only measured.
fn totals(data: &Dataset, report: &DataReport) -> (usize, usize) {
    (data.rows() + report.measured_lengths.len(), data.tokens() + report.measured_lengths.iter().sum::<usize>())
}

/// Names the files of a folder that a command does not read, as a word in a name may have decided that by chance.
pub fn note_passed_over(files: &DataFiles, used: &[&[PathBuf]]) {
    let others = files.passed_over(used);
    if !others.is_empty() {
        note!(
            "Passing over {}, by the split in the name. To read a file, name it with --data",
            files_in_words(&others)
        );
    }
}

fn files_in_words(paths: &[PathBuf]) -> String {
    let names: Vec<_> = paths.iter().take(MOST_FILES_NAMED).map(|path| path.display().to_string()).collect();
    match paths.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {}", names.join(", "), counted(more, "more file")),
    }
}

/// What became of the rows that are not as in their files. `limit` is the most tokens that the model can run.
fn row_warnings(data: &Dataset, report: &DataReport, reading: &Reading, limit: usize) -> Vec<String> {
    let were =
        |rows: usize, thing: &str| format!("{} {}", counted(rows, thing), if rows == 1 { "was" } else { "were" });
    let seq_len = reading.seq_len;
    let advice = if seq_len == limit { "The model can take no more" } else { "Raise --seq-len" };
    let mut warnings = Vec::new();
    if let Some(BadRow { path, place, problem, .. }) = &report.first_skipped {
        let problem = spelled(problem);
        let which = if report.skipped_rows == 1 { "It" } else { "The first" };
        let rows = were(report.skipped_rows, "bad row");
        warnings.push(format!("{rows} skipped. {which} is in {}, {place}: {problem}", path.display()));
    }
    if report.truncated_rows > 0 {
        warnings.push(format!("{} cut to {seq_len} tokens. {advice}", were(report.truncated_rows, "row")));
    }
    if report.dropped_rows > 0 {
        let rows = were(report.dropped_rows, "row");
        warnings.push(format!("{rows} left out, as the answer starts beyond {seq_len} tokens. {advice}"));
    }
    match reading.context {
        Some(context) if report.overlong_rows > 0 => warnings.push(format!(
            "training will refuse rows beyond the model's context. --seq-len {context} fits, and would cut {}",
            counted(report.overlong_rows, "row")
        )),
        Some(context) if data.longest_row() > context => {
            let longest = data.longest_row();
            warnings.push(format!("a row has {longest} tokens, but the model was made for at most {context}"));
        }
        _ => {}
    }
    warnings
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
    let mut reading = options.reading.reading(options.seq_len, options.reading.fields(record));
    reading.allows_overlong_rows = true;
    let files = DataFiles::find(&options.data)?;
    note_passed_over(&files, &[&files.training]);
    let shown = if files.training.is_empty() { files.to_evaluate() } else { &files.training };
    let (data, report) = read_data(shown, (&tokenizer, &subject.architecture), &reading, &ceiling)?;
    if !files.training.is_empty() && !files.evaluation.is_empty() {
        note!("Training evaluates on {}", files_in_words(&files.evaluation));
    }
    let samples =
        (0..data.rows().min(options.rows)).map(|row| spans(&data, row, &tokenizer)).collect::<Result<Vec<_>>>()?;
    let [median, covering, longest] = [0.5, COVERED, 1.0].map(|share| quantile(&report.lengths, share));
    let bins = histogram(&report.lengths);
    let suggested = covering.next_multiple_of(64).min(subject.architecture.max_positions().unwrap_or(usize::MAX));
    if json {
        let sample = |spans: &Vec<(String, bool)>| {
            Value::from_iter(spans.iter().map(|(text, trained)| json!({"text": text, "trained": trained})))
        };
        let (rows, tokens) = totals(&data, &report);
        return print(json!({
            "rows": rows,
            "tokens": tokens,
            "target_tokens": data.target_tokens(),
            "truncated_rows": report.truncated_rows,
            "dropped_rows": report.dropped_rows,
            "skipped_rows": report.skipped_rows,
            "overlong_rows": report.overlong_rows,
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
    print(format!(
        "\nThe median is {} tokens and the longest {}. --seq-len {suggested} holds {} of {} whole",
        count(median),
        count(longest),
        count(whole),
        counted(report.lengths.values().sum(), "row")
    ))
}
