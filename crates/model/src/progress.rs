//! Telling a caller how far a pass through a model's tensors has got. On a large model, one takes minutes.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use crate::Error;

/// Why a model's tensors are being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadingStage {
    /// For its fingerprint.
    Hashing,
    /// To bring them into memory, or to prepare them for streaming.
    Loading,
}

/// Takes the stage, the number of tensors that are done, and the number that there are.
type Listener<'a> = &'a (dyn Fn(ReadingStage, usize, usize) -> ControlFlow<()> + Sync);

/// Who is told of the progress. By default nobody is.
#[derive(Clone, Copy, Default)]
pub struct ReadingProgress<'a>(Option<Listener<'a>>);

impl<'a> ReadingProgress<'a> {
    /// Calls `listener` when a stage begins and after each tensor, from one thread at a time. If it breaks, the work
    /// ends with [`Error::Stopped`].
    pub fn new(listener: Listener<'a>) -> Self {
        Self(Some(listener))
    }

    pub(crate) fn begin(self, stage: ReadingStage, total: usize) -> Result<TensorCounter<'a>, Error> {
        let counter = TensorCounter { listener: self.0, stage, total, done: Mutex::new(0) };
        counter.report(0)?;
        Ok(counter)
    }
}

impl fmt::Debug for ReadingProgress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadingProgress").finish_non_exhaustive()
    }
}

/// Counts the tensors of one stage, which several threads may work on.
pub(crate) struct TensorCounter<'a> {
    listener: Option<Listener<'a>>,
    stage: ReadingStage,
    total: usize,
    done: Mutex<usize>,
}

impl TensorCounter<'_> {
    /// Counts one more tensor as done.
    pub fn advance(&self) -> Result<(), Error> {
        // The lock is held during the report, so that the counts arrive in order.
        let mut done = self.done.lock().unwrap_or_else(PoisonError::into_inner);
        *done += 1;
        self.report(*done)
    }

    fn report(&self, done: usize) -> Result<(), Error> {
        match self.listener {
            Some(listener) if listener(self.stage, done, self.total).is_break() => Err(Error::Stopped),
            _ => Ok(()),
        }
    }
}
