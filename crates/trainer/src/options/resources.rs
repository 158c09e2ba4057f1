//! The options that say how much of the machine a command may use.

use tightfit_planner::{Job, Precision, Streaming};

use super::named::{Field, NamedOptions, OnOrOff, Parsed, parse_size};

/// The memory, the cores and the arithmetic that a run may use.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resources {
    /// The most memory for the whole process, in bytes. The default is what the machine has free.
    pub budget: Option<usize>,
    /// The most memory on a GPU, in bytes. The default is what the GPU has free.
    pub gpu_budget: Option<usize>,
    /// Whether frozen weights stay on disk until they are needed. By default they do if the memory requires it.
    pub streaming: Streaming,
    /// The number of worker threads. The default is one for each core.
    pub threads: Option<usize>,
    /// The arithmetic of the large products. The default is `Auto`, except that evaluating takes f32.
    pub precision: Option<Precision>,
}

impl Default for Resources {
    fn default() -> Self {
        Self { budget: None, gpu_budget: None, streaming: Streaming::Auto, threads: None, precision: None }
    }
}

impl Resources {
    pub(crate) fn thread_count(&self) -> usize {
        thread_count(self.threads)
    }
}

/// The number of threads that is asked for, or else one for each core.
pub(super) fn thread_count(threads: Option<usize>) -> usize {
    threads.unwrap_or_else(|| Job::default().threads)
}

impl NamedOptions for Resources {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("budget", Parsed::new(&mut self.budget, parse_size)).not_saved(),
            Field::new("gpu_budget", Parsed::new(&mut self.gpu_budget, parse_size)).not_saved(),
            Field::new("streaming", OnOrOff(&mut self.streaming)).not_saved(),
            Field::new("threads", &mut self.threads).not_saved(),
            Field::new("precision", &mut self.precision),
        ]
    }
}
