//! How every job reads a data file within its memory, and says what it found.

use std::path::PathBuf;

use tightfit_model::Architecture;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::context::Context;
use super::destination::spill_folder;
use super::memory::resident_bytes;
use crate::options::ReadingOptions;
use crate::units::{bytes, count, counted};
use crate::{BadRow, DataFiles, DataReport, Dataset, Error, Fields, Reading, Tokenizer};

const MOST_FILES_NAMED: usize = 3;
/// What reading takes without counting it: 4 MiB of tokens, the readers' code and their buffers.
const UNCOUNTED_BYTES: usize = 7 << 20;
/// A thread's stack, and the words that its tokenizer remembers.
const UNCOUNTED_BYTES_PER_THREAD: usize = 1 << 20;
/// Enough for ordinary rows. Every plan has this much beyond what the process holds, so one that fits is not refused.
const LEAST_SPARE_BYTES: usize = 4 << 20;
/// A ceiling that is passed already cannot be kept, and the plan that follows says more than a refusal here would.
const SPARE_BYTES_BEYOND_CEILING: usize = 256 << 20;

/// How to read rows with these options. Without a `seq_len`, rows stay whole.
pub fn reading(options: &ReadingOptions, seq_len: Option<usize>, fields: Fields) -> Reading {
    let mut reading = options.reading(seq_len, fields);
    reading.folder = spill_folder();
    reading
}

/// Calls `read` with `reading`, limited to the memory that the ceiling leaves this process. If that is too little, the
/// error says what budget would do.
pub fn read_within_ceiling<T>(
    reading: &Reading,
    context: &Context<'_>,
    read: impl FnOnce(&Reading) -> Result<T, Error>,
) -> Result<T, Error> {
    let ceiling = &context.memory.ceiling;
    let uncounted = UNCOUNTED_BYTES + context.memory.threads * UNCOUNTED_BYTES_PER_THREAD;
    let spare = match ceiling.bytes.checked_sub(resident_bytes().unwrap_or(0)) {
        Some(spare) => spare.saturating_sub(uncounted).max(LEAST_SPARE_BYTES),
        None => SPARE_BYTES_BEYOND_CEILING,
    };
    let mut reading = reading.clone();
    reading.spare_bytes = Some(spare);

    read(&reading).map_err(|error| {
        let Some(missing) = error.missing_bytes() else { return error };
        let taken = resident_bytes().unwrap_or(0) + uncounted + spare;
        // Once the file is open, its rows need room too.
        let megabytes = (taken.max(ceiling.bytes) + missing + LEAST_SPARE_BYTES).div_ceil(1_000_000);
        let problem = message!(
            "{}. The command may use {} ({}), and going on needs {} or more",
            error.message(),
            bytes(ceiling.bytes),
            ceiling.source.as_str(),
            Setting::with_value("budget", format!("{megabytes}MB"))
        );
        Error::WillNotFit { problem, plan: None }
    })
}

/// Tokenizes the rows of `paths` for a model, and reports what was found.
pub fn read_dataset(
    paths: &[PathBuf],
    tokenizer: &Tokenizer,
    architecture: &Architecture,
    reading: &Reading,
    context: &Context<'_>,
) -> Result<(Dataset, DataReport), Error> {
    let position_limit = architecture.position_limit().unwrap_or(usize::MAX);
    let mut reading = reading.clone();
    reading.seq_len = reading.seq_len.min(position_limit);
    reading.context = architecture.max_positions();
    let (data, report) =
        read_within_ceiling(&reading, context, |reading| Dataset::read_all(paths, tokenizer, reading))?;

    context.note(format!(
        "{}: {}, {}, {} of them targets; {}",
        files_in_words(paths),
        counted(total_rows(&data, &report), "row"),
        counted(total_tokens(&data, &report), "token"),
        count(data.target_tokens()),
        report.mapping
    ));
    for warning in &report.warnings {
        context.warn(warning.clone());
    }
    for warning in row_warnings(&data, &report, &reading, position_limit) {
        context.warn(warning);
    }
    Ok((data, report))
}

/// The rows that were kept, and those that were only measured.
pub fn total_rows(data: &Dataset, report: &DataReport) -> usize {
    data.rows() + report.measured_lengths.len()
}

/// The tokens of those rows.
pub fn total_tokens(data: &Dataset, report: &DataReport) -> usize {
    data.tokens() + report.measured_lengths.iter().sum::<usize>()
}

/// Names the files of a folder that a job does not read, as a word in a name may have decided that by chance.
/// `setting` is the one that named the folder.
pub fn note_passed_over(files: &DataFiles, used: &[&[PathBuf]], setting: &'static str, context: &Context<'_>) {
    let others = files.passed_over(used);
    if !others.is_empty() {
        context.note(message!(
            "Passing over {}, by the split in the name. To read a file, name it with {}",
            files_in_words(&others),
            Setting::named(setting)
        ));
    }
}

pub fn files_in_words(paths: &[PathBuf]) -> String {
    let names: Vec<_> = paths.iter().take(MOST_FILES_NAMED).map(|path| path.display().to_string()).collect();
    match paths.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {}", names.join(", "), counted(more, "more file")),
    }
}

/// What became of the rows that are not as in their files. `position_limit` is the most tokens that the model can run.
fn row_warnings(data: &Dataset, report: &DataReport, reading: &Reading, position_limit: usize) -> Vec<Message> {
    let were =
        |rows: usize, thing: &str| format!("{} {}", counted(rows, thing), if rows == 1 { "was" } else { "were" });
    let seq_len = reading.seq_len;
    let advice = if seq_len == position_limit {
        "The model can take no more".into()
    } else {
        message!("Raise {}", Setting::named("seq_len"))
    };

    let mut warnings = Vec::new();
    if let Some(BadRow { path, place, problem, .. }) = &report.first_skipped {
        let rows = were(report.skipped_rows, "bad row");
        let which = if report.skipped_rows == 1 { "It" } else { "The first" };
        let path = path.display();
        warnings.push(message!("{rows} skipped. {which} is in {path}, {place}: {}", problem.clone()));
    }
    if report.truncated_rows > 0 {
        let rows = were(report.truncated_rows, "row");
        warnings.push(message!("{rows} cut to {seq_len} tokens. {}", advice.clone()));
    }
    if report.dropped_rows > 0 {
        let rows = were(report.dropped_rows, "row");
        warnings.push(message!("{rows} left out, as the answer starts beyond {seq_len} tokens. {}", advice));
    }
    match reading.context {
        Some(context) if report.overlong_rows > 0 => warnings.push(message!(
            "training will refuse rows beyond the model's context. {} fits, and would cut {}",
            Setting::with_value("seq_len", context),
            counted(report.overlong_rows, "row")
        )),
        Some(context) if data.longest_row() > context => {
            let longest = data.longest_row();
            warnings.push(message!("a row has {longest} tokens, but the model was made for at most {context}"));
        }
        _ => {}
    }
    warnings
}
