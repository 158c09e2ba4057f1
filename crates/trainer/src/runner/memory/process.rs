//! The process's own memory, which the planner's footprints leave out.

use std::sync::atomic::{AtomicUsize, Ordering};

use tightfit_planner::internal::message;
use tightfit_planner::{Ceiling, Component, Outline, Phase, Planner};

use super::fit::budget_for;
use super::{peak_resident_bytes, resident_bytes, system, tokenizer};
use crate::Error;
use crate::text::{Folders, TOKENIZER_FILE};
use crate::units::bytes;

/// The least that is allowed for the program's code, its libraries, and what the allocator keeps after tokenizing and
/// downloading.
const LEAST_PROGRAM_BYTES: usize = 24 << 20;
/// The allowance for libraries and the allocator, less the program's code that no single job runs.
const BEYOND_CODE_BYTES: usize = 4 << 20;
/// Code that first runs, and so first becomes resident, after the plan is made.
const LATER_BYTES: usize = 4 << 20;
/// Linux sums its per-core counts of pages lazily, so two readings of one peak can differ.
const READING_ERROR_BYTES: usize = 1 << 20;
/// How much the process's own share, which each run reads afresh, varies from one run to the next.
pub const VARIATION_BYTES: usize = 2_000_000;
/// A thread's stack and its share of the allocator.
const THREAD_BYTES: usize = 512 << 10;
/// A tensor's larger buffers are rounded up to whole pages.
const TENSOR_BYTES: usize = 12 << 10;
/// What is kept of each token, to turn answers into text.
const VOCABULARY_BYTES_PER_TOKEN: usize = 16;
/// A thread's text in progress and its cache of words.
const TOKENIZER_BYTES_PER_THREAD: usize = 4 << 20;

/// The memory that a job may use, and what the process has taken so far.
pub struct ProcessMemory {
    pub ceiling: Ceiling,
    pub threads: usize,
    /// The process's peak before the job, which a calling program's earlier work may have set.
    earlier_peak: usize,
    /// The room that was required for the tokenizer. A plan counts at least that, or else a budget that it names would
    /// be refused.
    room_for_tokenizer: AtomicUsize,
}

impl ProcessMemory {
    pub fn new(ceiling: Ceiling, threads: usize) -> Self {
        system::return_large_blocks();
        let earlier_peak = peak_resident_bytes().unwrap_or(0);
        Self { ceiling, threads, earlier_peak, room_for_tokenizer: AtomicUsize::new(0) }
    }

    /// Refuses to load the tokenizer in a model's folder if that alone would exceed the ceiling.
    pub fn require_room_for_tokenizer(&self, folders: Folders<'_>, model: &Outline) -> Result<(), Error> {
        // Loading says what is missing.
        if !folders.find(TOKENIZER_FILE).0.exists() && folders.embedded.is_empty() {
            return Ok(());
        }
        system::release_free_memory();
        let ceiling = &self.ceiling;
        let resident = resident_bytes().unwrap_or_else(program_bytes);
        let needed = resident + tokenizer::loading_bytes(Some(folders), model);
        self.room_for_tokenizer.store(needed, Ordering::Relaxed);
        // A budget that the bare program exceeds cannot be kept. It serves to ask for the smallest one that works, which
        // only the whole plan can say.
        let asks_for_a_budget = resident > ceiling.bytes && ceiling.hardware_bytes.is_none();
        if needed <= ceiling.bytes || asks_for_a_budget {
            return Ok(());
        }
        let remedy = match budget_for(needed + VARIATION_BYTES, ceiling) {
            Some(budget) => message!("The smallest budget that can read it is {}", budget),
            None => "Free that much memory".into(),
        };
        let problem = message!(
            "reading the tokenizer needs {}, but the run may use {} ({}). {}. The rest of the run may need more: \
             tightfit plan shows how much",
            bytes(needed),
            bytes(ceiling.bytes),
            ceiling.source.as_str(),
            remedy
        );
        Err(Error::WillNotFit { problem, plan: None })
    }

    /// Adds this process, which has tokenized its data, to a plan. `counted_bytes` are those of its bytes that the plan
    /// has already.
    pub fn add_to<'a>(&self, planner: Planner<'a>, model: &Outline, counted_bytes: usize) -> Planner<'a> {
        let overhead = resident_beyond(counted_bytes) + overhead_to_come(model, self.threads);
        // Tokenizing is over, so its peak is known.
        let tokenizer = match self.peak_so_far() {
            Some(peak) => peak.saturating_sub(counted_bytes + overhead),
            None => tokenizer_bytes(None, model, self.threads),
        };
        let planner = planner.with_component(Component::Tokenizer, tokenizer, Some(Phase::Prepare));
        planner.with_component(Component::Process, overhead, None)
    }

    /// What this process holds now, and what working on `model` will add beyond the heap's own count.
    pub fn bytes_from_now(&self, model: &Outline) -> usize {
        resident_beyond(0) + overhead_to_come(model, self.threads)
    }

    /// The process's peak if this job set it, or else what the process holds now.
    pub fn measured_peak(&self) -> Option<usize> {
        let peak = peak_resident_bytes()?;
        if peak > self.earlier_peak { Some(peak) } else { resident_bytes() }
    }

    /// The smallest ceiling under which the job could have got this far.
    pub fn peak_so_far(&self) -> Option<usize> {
        let measured = self.measured_peak()? + READING_ERROR_BYTES;
        Some(measured.max(self.room_for_tokenizer.load(Ordering::Relaxed)))
    }
}

/// Adds bounds for a process that has not started. `folders` are where the tokenizer of `model` is, if it is at hand,
/// and `host_bytes` are those of an interpreter that the process runs in.
pub fn with_new_process<'a>(
    planner: Planner<'a>,
    model: &'a Outline,
    folders: Option<Folders<'_>>,
    threads: usize,
    host_bytes: usize,
) -> Planner<'a> {
    let own_tokenizer = tokenizer_bytes(folders, model, threads);
    // A run keeps the tokenizer's files of a GGUF base for its output, and has a copy while it makes them.
    let kept_files: usize = folders.iter().flat_map(|folders| folders.embedded).map(|(_, text)| 2 * text.len()).sum();
    // A remedy may plan another model, which has another tokenizer.
    let tokenizer = move |planned: &Outline| {
        if std::ptr::eq(planned, model) { own_tokenizer } else { tokenizer_bytes(None, planned, threads) }
    };
    let program = host_bytes + program_bytes() + kept_files;
    let process = move |planned: &Outline| program + vocabulary_bytes(planned) + overhead_to_come(planned, threads);
    let planner = planner.with_component_of(Component::Tokenizer, tokenizer, Some(Phase::Prepare));
    planner.with_component_of(Component::Process, process, None)
}

fn resident_beyond(counted_bytes: usize) -> usize {
    system::release_free_memory();
    resident_bytes().map_or_else(program_bytes, |resident| resident.saturating_sub(counted_bytes))
}

/// Linux maps code in runs of up to megabytes around what is used, so most of it can become resident.
fn program_bytes() -> usize {
    system::code_bytes().map_or(0, |code| code + BEYOND_CODE_BYTES).max(LEAST_PROGRAM_BYTES)
}

fn overhead_to_come(model: &Outline, threads: usize) -> usize {
    // One more thread reads streamed weights.
    LATER_BYTES + (threads + 1) * THREAD_BYTES + model.tensors().len() * TENSOR_BYTES
}

fn vocabulary_bytes(model: &Outline) -> usize {
    model.dimensions().map_or(0, |sizes| sizes.vocabulary * VOCABULARY_BYTES_PER_TOKEN)
}

fn tokenizer_bytes(folders: Option<Folders<'_>>, model: &Outline, threads: usize) -> usize {
    model.dimensions().map_or(0, |_| tokenizer::loading_bytes(folders, model) + threads * TOKENIZER_BYTES_PER_THREAD)
}
