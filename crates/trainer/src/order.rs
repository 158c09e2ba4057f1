//! Which rows each update sees.

use std::path::Path;

use tightfit_planner::{Extent, Workload};
use tightfit_quant_core::Random;

use crate::{AccuracyTest, Dataset, Error, Fields, Length, Peers, Prompting, Reading, Settings, StopSignal};

/// Beyond this many rows in a run, its largest pass is bounded rather than searched for.
const MOST_ROWS_SEARCHED: usize = 1 << 22;

/// A run's data and the order in which it is seen. The order of a step depends on the seed and the step alone.
#[derive(Clone, Copy, Debug)]
pub struct Curriculum<'a> {
    pub(crate) data: &'a Dataset,
    pub(crate) evaluation: Option<&'a Dataset>,
    pub(crate) accuracy_test: Option<&'a AccuracyTest<'a>>,
    pub(crate) fields: Option<&'a Fields>,
    pub(crate) prompting: Option<&'a Prompting>,
    pub(crate) keeps_rows_whole: bool,
    pub(crate) peers: Option<&'a dyn Peers>,
    pub(crate) starting_adapter: Option<&'a Path>,
    pub(crate) stop: Option<&'a StopSignal>,
    pub(crate) settings: Settings,
    batch_size: usize,
}

impl<'a> Curriculum<'a> {
    /// `batch_size` rows go into an update; the last of an epoch may have fewer.
    pub fn new(
        data: &'a Dataset,
        evaluation: Option<&'a Dataset>,
        settings: Settings,
        batch_size: usize,
    ) -> Result<Self, Error> {
        settings.validate()?;
        if data.rows() == 0 {
            return Err(Error::NoTargets);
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

    /// Shares out each update's rows among processes, which sum their gradients, and so make the update that one would.
    /// Each has all of the data, and makes its [`Trainer`](crate::Trainer) and takes each step when the others do.
    pub fn with_peers(self, peers: &'a dyn Peers) -> Result<Self, Error> {
        match self.batch_size.min(self.data.rows()) {
            rows if rows >= peers.count() && peers.rank() < peers.count() => Ok(Self { peers: Some(peers), ..self }),
            rows => Err(Error::Setting {
                option: "batch_size",
                value: rows.to_string(),
                needed: "at least the number of processes, as must the data's rows",
            }),
        }
    }

    /// This process's part of an update's rows.
    pub(crate) fn own<'r>(&self, rows: &'r [usize]) -> &'r [usize] {
        let (rank, count) = self.peers.map_or((0, 1), |peers| (peers.rank(), peers.count()));
        &rows[rank * rows.len() / count..(rank + 1) * rows.len() / count]
    }

    /// Updates in one pass over the data.
    pub fn steps_per_epoch(&self) -> usize {
        self.data.rows().div_ceil(self.batch_size)
    }

    /// Updates in the run.
    pub fn steps(&self) -> usize {
        match self.settings.length {
            Length::Steps(steps) => steps,
            Length::Epochs(epochs) => (epochs * self.steps_per_epoch() as f64).ceil() as usize,
        }
    }

    /// Heap bytes of the data and its order.
    pub fn bytes(&self) -> usize {
        self.data.bytes() + self.evaluation.map_or(0, Dataset::bytes) + size_of::<usize>() * self.data.rows()
    }

    pub(crate) fn order(&self) -> Order<'a> {
        Order { curriculum: *self, rows: vec![0; self.data.rows()], epoch: None }
    }

    /// The largest `measure` of this process's rows of any update, unless the run is too long to look at.
    fn largest(&self, measure: impl Fn(&[usize]) -> usize) -> Option<usize> {
        let mut order = self.order();
        let searchable = self.steps().saturating_mul(self.batch_size.min(self.data.rows())) <= MOST_ROWS_SEARCHED;
        searchable.then(|| (0..self.steps()).map(|step| measure(self.own(order.rows(step)))).max())?
    }
}

impl Workload for Curriculum<'_> {
    fn most_tokens(&self, rows: usize) -> usize {
        let tokens = |pass: &[usize]| pass.iter().map(|&row| self.data.inputs(row)).sum();
        let largest = self.largest(|update| update.chunks(rows.max(1)).map(tokens).max().unwrap_or(0));
        largest.unwrap_or_else(|| rows.saturating_mul(self.data.extent().longest_row))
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
}

/// The order of one epoch at a time.
#[derive(Debug)]
pub(crate) struct Order<'a> {
    curriculum: Curriculum<'a>,
    rows: Vec<usize>,
    epoch: Option<usize>,
}

impl Order<'_> {
    pub fn rows(&mut self, step: usize) -> &[usize] {
        let Curriculum { settings, batch_size, .. } = self.curriculum;
        let (epoch, within) = (step / self.curriculum.steps_per_epoch(), step % self.curriculum.steps_per_epoch());
        if self.epoch.replace(epoch) != Some(epoch) {
            let random = Random::new(settings.seed).named("order").fork(epoch as u64);
            for row in 0..self.rows.len() {
                self.rows[row] = row;
                if settings.shuffle {
                    self.rows.swap(row, (random.bits(row as u64) % (row as u64 + 1)) as usize);
                }
            }
        }
        self.rows.chunks(batch_size).nth(within).expect("the step lies in the epoch")
    }
}
