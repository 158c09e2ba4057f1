//! Takes one file's rows to tokens. Rows wait in a queue, so that a group of them can be tokenized in parallel.

use std::ops::ControlFlow;

use rayon::prelude::*;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Objective, Setting};

use super::DatasetBuilder;
use crate::data::RowKind;
use crate::data::files::{for_each_row, read_error};
use crate::data::memory_limit::Shortage;
use crate::data::row::Row;
use crate::data::shapes::{Example, Mapping, Purpose};
use crate::data::tokenizing::{self, TextSize, example_bytes};
use crate::{Error, Place};

/// The queue is tokenized once it holds this many bytes.
const QUEUE_BYTES: usize = 64 << 10;
/// A row with more text than this is measured in pieces before it is tokenized, however much memory there is.
const LARGE_ROW_BYTES: usize = 1 << 20;

/// A row's example, or what is wrong with that one row. An [`Error`], by contrast, ends the reading.
type ExampleOrProblem = Result<Example, Message>;

/// A row that waits to be tokenized. A bad row waits too, so that problems are reported in the order of the file.
struct QueuedRow {
    number: usize,
    place: Place,
    example: ExampleOrProblem,
}

struct RowReader<'a, 'b> {
    builder: &'b mut DatasetBuilder<'a>,
    /// The file's shape, once a row has shown it.
    mapping: Option<Mapping>,
    queue: Vec<QueuedRow>,
    queued_bytes: usize,
}

/// Adds the rows of the builder's current file.
pub fn read(builder: &mut DatasetBuilder<'_>) -> Result<(), Error> {
    let path = builder.path;
    let context = builder.context;
    let mut reader = RowReader { builder, mapping: None, queue: Vec::new(), queued_bytes: 0 };
    let outcome = for_each_row(path, context, |place, row| {
        reader.take_row(place, row)?;
        Ok(if reader.builder.rows_wanted() > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    });
    // A bad row in the queue is reported before any fault that comes later in the file.
    reader.tokenize_queue()?;
    let _ = outcome?;

    if let Some(mapping) = reader.mapping {
        builder.descriptions.insert(mapping.describe());
        builder.warnings.extend(mapping.warnings());
    }
    Ok(())
}

impl RowReader<'_, '_> {
    fn take_row(&mut self, place: Place, row: Result<Row, Message>) -> Result<(), Error> {
        let reading = self.builder.reading;
        self.builder.rows_read += 1;
        let mut example = match row {
            Ok(row) => self.example_of(place, &row)?,
            Err(problem) => Err(problem),
        };
        if reading.objective == Some(Objective::Sft) {
            example = match example {
                Ok(Example::Pair(sides)) => {
                    let [chosen, _] = *sides;
                    Ok(chosen)
                }
                Ok(Example::Marked(good, true)) => Ok(*good),
                Ok(Example::Marked(_, false)) => {
                    self.builder.undesirable_rows += 1;
                    return Ok(());
                }
                other => other,
            };
        }
        if let Ok(example) = &mut example
            && let Some(seq_len) = reading.cut_length()
        {
            tokenizing::shorten_by_bytes(example, seq_len);
        }

        let bytes = match &example {
            Ok(example) => example_bytes(example),
            Err(problem) => problem.to_string().len(),
        };
        let bytes_left = self.builder.context.memory.bytes_left();
        let is_large = |bytes| bytes > LARGE_ROW_BYTES || TextSize::at_most(bytes).tokenizing_bytes() > bytes_left;
        if is_large(self.queued_bytes + bytes) {
            self.tokenize_queue()?;
        }
        let example = match example {
            Ok(example) if is_large(bytes) => self.check_large_example(place, example)?,
            other => Some(other),
        };
        let Some(example) = example else { return Ok(()) };

        let ends_reading = example.is_err() && !reading.skip_bad_rows;
        self.queue.push(QueuedRow { number: self.builder.rows_read, place, example });
        self.queued_bytes += size_of::<QueuedRow>() + bytes;
        let is_queue_full = self.queued_bytes >= QUEUE_BYTES || self.queue.len() >= self.builder.rows_wanted();
        if is_queue_full || ends_reading || is_large(bytes) {
            self.tokenize_queue()?;
        }
        Ok(())
    }

    /// Makes a row's example. The first row that has a known shape decides the file's mapping.
    fn example_of(&mut self, place: Place, row: &Row) -> Result<ExampleOrProblem, Error> {
        let builder = &mut *self.builder;
        let mapping = match &mut self.mapping {
            Some(mapping) => mapping,
            unknown => match Mapping::detect(row, &builder.context.fields, Purpose::Training) {
                Ok(mapping) => {
                    let is_suited = mapping.require_suited_to(builder.reading.objective);
                    is_suited.map_err(|problem| Error::row(builder.path, place, problem))?;
                    builder.record_kind(mapping.kind())?;
                    unknown.insert(mapping)
                }
                Err(problem) if builder.reading.skip_bad_rows => return Ok(Err(problem)),
                // Every row probably has this shape, so the error does not advise skipping it.
                Err(problem) => return Err(Error::row(builder.path, place, problem)),
            },
        };

        if let Err(shortage) = builder.context.memory.require_for_row(mapping.parsing_bytes(row), "parsing it") {
            return self.without_room(place, shortage);
        }
        let example = mapping.example(row);
        if mapping.kind() == RowKind::Labels
            && let Ok(Example::Chat(conversation)) = &example
            && let Some(label) = conversation.messages.last()
        {
            builder.labels.record(&label.content, place);
        }
        Ok(example)
    }

    /// Shortens and measures a large example, before the memory for tokenizing it is taken.
    ///
    /// Returns `None` for a row that is both longer than the model's context and too large to tokenize. Such a row is
    /// only counted.
    fn check_large_example(&mut self, place: Place, mut example: Example) -> Result<Option<ExampleOrProblem>, Error> {
        let reading = self.builder.reading;
        let tokenizer = self.builder.tokenizer;
        let limit = reading.whole_row_limit().unwrap_or(usize::MAX);
        // A huge row that would be refused need not be measured to its end.
        let may_stop_early = example_bytes(&example) > LARGE_ROW_BYTES && !reading.allows_overlong_rows;
        let most_tokens = if may_stop_early { limit.saturating_mul(2) } else { usize::MAX };

        if let Some(seq_len) = reading.cut_length()
            && let Err(problem) = tokenizing::shorten_by_tokens(tokenizer, &mut example, seq_len)
        {
            return Ok(Some(Err(problem)));
        }
        let size = match tokenizing::measure(tokenizer, &example, most_tokens) {
            Ok(size) => size,
            Err(problem) => return Ok(Some(Err(problem))),
        };

        let remedy = message!(
            "Cut such rows with a smaller {}, or leave them out with {}",
            Setting::named("seq_len"),
            Setting::named("skip_bad_rows")
        );
        let room = self.builder.context.memory.require(size.tokenizing_bytes(), "tokenizing it", &remedy);
        let is_too_large = room.is_err() || size.bytes > LARGE_ROW_BYTES;
        if size.tokens > limit && is_too_large {
            let qualifier = if size.tokens > most_tokens { "more than" } else { "about" };
            let length = format!("{qualifier} {}", size.tokens);
            let still_counts = self.builder.record_overlong_row(place, &length, limit)?;
            if still_counts {
                self.builder.report.count_length(size.tokens);
                self.builder.report.measured_lengths.push(size.tokens);
            }
            return Ok(None);
        }
        match room {
            Ok(()) => Ok(Some(Ok(example))),
            Err(shortage) => Ok(Some(self.without_room(place, shortage)?)),
        }
    }

    /// A row that there is no memory for is a bad row if such rows are skipped, and otherwise ends the reading.
    fn without_room(&self, place: Place, shortage: Shortage) -> Result<ExampleOrProblem, Error> {
        match self.builder.context.memory.skip_row_without_room(place, shortage) {
            Ok(problem) => Ok(Err(problem)),
            Err(cause) => Err(read_error(self.builder.path, cause)),
        }
    }

    /// Tokenizes the queued rows in parallel, and then adds them in order.
    fn tokenize_queue(&mut self) -> Result<(), Error> {
        let tokenizer = self.builder.tokenizer;
        let cut_length = self.builder.reading.cut_length();
        let default_system = self.builder.reading.fields.system.as_deref();
        let has_labels = self.mapping.as_ref().is_some_and(|mapping| mapping.kind() == RowKind::Labels);
        let tokenize = |QueuedRow { number, place, example }| {
            let row = example.and_then(|example| {
                Ok((
                    tokenizing::tokenize(tokenizer, &example, cut_length, has_labels)?,
                    example.prompt_hash(default_system),
                ))
            });
            (number, place, row)
        };
        let rows: Vec<_> = std::mem::take(&mut self.queue).into_par_iter().map(tokenize).collect();
        self.queued_bytes = 0;

        for (number, place, row) in rows {
            match row {
                Ok((row, prompt_hash)) => self.builder.add_row(number, place, row, prompt_hash)?,
                Err(problem) => self.builder.skip_bad_row(place, problem)?,
            }
        }
        Ok(())
    }
}
