//! Asking work in progress to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A request to stop, which any thread or callback may make. Its clones are the same signal.
#[derive(Clone, Debug, Default)]
pub struct StopSignal(Arc<AtomicBool>);

impl StopSignal {
    /// A signal that has not been given.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks the work to stop as soon as it can.
    pub fn stop(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    /// Takes the request back, once it has ended the one piece of work that it was for.
    pub(crate) fn withdraw(&self) {
        self.0.store(false, Ordering::SeqCst);
    }

    /// Whether a stop has been asked for.
    pub fn is_stopped(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

/// Setting the flag gives the signal, as a handler for Ctrl-C can do.
impl From<Arc<AtomicBool>> for StopSignal {
    fn from(flag: Arc<AtomicBool>) -> Self {
        Self(flag)
    }
}
