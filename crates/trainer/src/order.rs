//! Which rows each update sees.

use std::ops::Range;
use std::path::Path;

use tightfit_model::internal::ReadingProgress;
use tightfit_planner::{Extent, Pairs, Sequences, Workload};
use tightfit_quant_core::Random;

use crate::preference::Score;
use crate::{
    AccuracyTest, Dataset, Error, Fields, Length, Peers, PreferenceSettings, Prompting, Reading, Settings, StopSignal,
};

/// Beyond this many rows in a run, its largest pass is bounded rather than searched for.
const MOST_ROWS_SEARCHED: usize = 1 << 22;

/// A run's data and the order in which it is seen. The order of a step depends on the seed and the step alone.
///
/// It also carries the rest of what a [`Trainer`](crate::Trainer) needs beside its model and its plan: the settings, and
/// any evaluation data, starting adapter, peers and stop signal.
#[derive(Clone, Copy, Debug)]
pub struct Curriculum<'a> {
    pub(crate) data: &'a Dataset,
    pub(crate) evaluation: Option<&'a Dataset>,
    pub(crate) accuracy_test: Option<&'a AccuracyTest<'a>>,
    pub(crate) fields: Option<&'a Fields>,
    pub(crate) prompting: Option<&'a Prompting>,
    pub(crate) keeps_rows_whole: bool,
    pub(crate) peers: Option<&'a dyn Peers>,
    pub(crate) loading: ReadingProgress<'a>,
    pub(crate) starting_adapter: Option<&'a Path>,
    pub(crate) stop: Option<&'a StopSignal>,
    pub(crate) settings: Settings,
    pub(crate) batch_size: usize,
}

impl<'a> Curriculum<'a> {
    /// Each update takes `batch_size` rows, except that the last of an epoch may take fewer.
    ///
    /// # Errors
    /// If a setting is out of range, `batch_size` is 0, or the data has no rows or does not suit the objective.
    pub fn new(
        data: &'a Dataset,
        evaluation: Option<&'a Dataset>,
        mut settings: Settings,
        batch_size: usize,
    ) -> Result<Self, Error> {
        settings.validate()?;
        if data.rows() == 0 {
            return Err(Error::NoTargets);
        }
        if data.is_ranked() || evaluation.is_some_and(Dataset::is_ranked) {
            settings.preference.get_or_insert(PreferenceSettings::new(data.usual_objective()));
        }
        if let Some(preference) = settings.preference {
            std::iter::once(data).chain(evaluation).try_for_each(|rows| preference.require_suited(rows))?;
        }
        if batch_size == 0 {
            return Err(Error::Setting { option: "batch_size", value: "0".into(), needed: "at least 1" });
        }
        Ok(Self {
            data,
            evaluation,
            accuracy_test: None,
            fields: None,
            prompting: None,
            keeps_rows_whole: false,
            peers: None,
            loading: ReadingProgress::default(),
            starting_adapter: None,
            stop: None,
            settings,
            batch_size,
        })
    }

    /// Adds questions to measure accuracy on.
    pub fn with_accuracy_test(self, accuracy_test: Option<&'a AccuracyTest<'a>>) -> Self {
        Self { accuracy_test, ..self }
    }

    /// Says how the data was read, for the output's record.
    pub fn with_reading(self, reading: &'a Reading) -> Self {
        Self { fields: Some(&reading.fields), keeps_rows_whole: reading.keeps_rows_whole, ..self }
    }

    /// Tells `loading` how far the trainer has got with loading its weights.
    pub(crate) fn with_loading_progress(self, loading: ReadingProgress<'a>) -> Self {
        Self { loading, ..self }
    }

    /// Starts from the adapters in a PEFT folder. The job must have [adopted](crate::adopt_adapters) them.
    pub fn with_starting_adapter(self, folder: &'a Path) -> Self {
        Self { starting_adapter: Some(folder), ..self }
    }

    /// Once `stop` is given, a step changes nothing and returns `None`, and so do its peers' steps.
    pub fn with_stop(self, stop: &'a StopSignal) -> Self {
        Self { stop: Some(stop), ..self }
    }

    /// Says how its conversations became prompts, for the output's record and the checkpoint.
    pub fn with_prompting(self, prompting: &'a Prompting) -> Self {
        Self { prompting: Some(prompting), ..self }
    }

    /// Divides each update's rows among several processes. They sum their gradients, and so make the same update as one
    /// process would. Each has all of the data, and makes its [`Trainer`](crate::Trainer) and takes each step when the
    /// others do.
    ///
    /// # Errors
    /// If an update has fewer rows than there are processes.
    pub fn with_peers(self, peers: &'a dyn Peers) -> Result<Self, Error> {
        let rows = self.batch_size.min(self.data.rows());
        if rows < peers.count() || peers.rank() >= peers.count() {
            return Err(Error::Setting {
                option: "batch_size",
                value: rows.to_string(),
                needed: "at least the number of processes, as must the data's rows",
            });
        }
        Ok(Self { peers: Some(peers), ..self })
    }

    /// This process's part of an update's rows.
    pub(crate) fn own<'r>(&self, rows: &'r [usize]) -> &'r [usize] {
        &rows[self.own_range(rows.len())]
    }

    /// Where that part lies in an update of this many `rows`.
    pub(crate) fn own_range(&self, rows: usize) -> Range<usize> {
        let Some(peers) = self.peers else { return 0..rows };
        peers.rank() * rows / peers.count()..(peers.rank() + 1) * rows / peers.count()
    }

    /// The number of updates in one pass over the data.
    pub fn steps_per_epoch(&self) -> usize {
        self.data.rows().div_ceil(self.batch_size)
    }

    /// The number of updates in the run.
    pub fn steps(&self) -> usize {
        match self.settings.length {
            Length::Steps(steps) => steps,
            Length::Epochs(epochs) => (epochs * self.steps_per_epoch() as f64).ceil() as usize,
        }
    }

    /// The bytes of heap that the data and its order take, with any scores of ranked rows and any answers to the test.
    pub fn bytes(&self) -> usize {
        let rows =
            self.data.bytes() + self.evaluation.map_or(0, Dataset::bytes) + size_of::<usize>() * self.data.rows();
        let scores = if self.data.is_ranked() { size_of::<Score>() * self.data.rows() } else { 0 };
        let evaluation = self.evaluation.map_or(0, crate::evaluation::working_bytes);
        rows + scores + evaluation + self.accuracy_test.map_or(0, AccuracyTest::bytes)
    }

    pub(crate) fn order(&self) -> Order<'a> {
        Order { curriculum: *self, rows: vec![0; self.data.rows()], epoch: None }
    }

    /// The most tokens in any pass of up to `rows_per_pass` rows that this process makes in the whole run.
    fn search_largest_pass(&self, rows_per_pass: usize) -> usize {
        let mut order = self.order();
        let mut largest = 0;
        for step in 0..self.steps() {
            for pass in self.own(order.rows(step)).chunks(rows_per_pass) {
                let tokens = pass.iter().map(|&row| self.data.inputs(row)).sum();
                largest = largest.max(tokens);
            }
        }
        largest
    }
}

impl Workload for Curriculum<'_> {
    fn most_tokens(&self, rows: usize) -> usize {
        let rows_in_run = self.steps().saturating_mul(self.batch_size.min(self.data.rows()));
        if rows_in_run > MOST_ROWS_SEARCHED {
            return self.data.most_tokens(rows);
        }
        // One row's prompt with another's answer may be as long as any row, even one that the run does not reach.
        let longest_mismatch = if self.data.is_ranked() { self.data.extent().longest_row } else { 0 };
        self.search_largest_pass(rows.max(1)).max(longest_mismatch)
    }

    fn pairs(&self) -> Option<Pairs> {
        self.data.pairs()
    }

    fn most_rows(&self) -> usize {
        self.batch_size.min(self.data.rows()).div_ceil(self.peers.map_or(1, Peers::count))
    }

    fn prefix(&self) -> usize {
        self.data.extent().prefix
    }

    fn evaluation(&self) -> Option<Extent> {
        self.evaluation.map(Dataset::extent)
    }

    fn generation(&self) -> Option<usize> {
        self.accuracy_test?.generation()
    }

    fn prompts(&self) -> Option<Sequences> {
        self.accuracy_test?.prompts()
    }
}

/// The order of one epoch at a time.
#[derive(Debug)]
pub(crate) struct Order<'a> {
    curriculum: Curriculum<'a>,
    rows: Vec<usize>,
    epoch: Option<usize>,
}

impl Order<'_> {
    /// The rows of update `step`, counted from 0.
    pub fn rows(&mut self, step: usize) -> &[usize] {
        let steps_per_epoch = self.curriculum.steps_per_epoch();
        let epoch = step / steps_per_epoch;
        if self.epoch != Some(epoch) {
            self.arrange(epoch);
        }
        let mut batches = self.rows.chunks(self.curriculum.batch_size);
        batches.nth(step % steps_per_epoch).expect("the step lies in the epoch")
    }

    /// Puts the rows in the order of `epoch`, by the inside-out form of the Fisher-Yates shuffle.
    fn arrange(&mut self, epoch: usize) {
        let settings = self.curriculum.settings;
        let random = Random::new(settings.seed).named("order").fork(epoch as u64);
        for row in 0..self.rows.len() {
            self.rows[row] = row;
            if settings.shuffle {
                let other = random.bits(row as u64) % (row as u64 + 1);
                self.rows.swap(row, other as usize);
            }
        }
        self.epoch = Some(epoch);
    }
}
