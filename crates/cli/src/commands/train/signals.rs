//! Ctrl-C and SIGTERM, as a request to save and stop. A second one ends the process at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{SigId, flag};

pub struct Signals {
    received: Arc<AtomicUsize>,
    is_stopping: Arc<AtomicBool>,
    handlers: Vec<SigId>,
}

impl Signals {
    pub fn watch() -> Result<Self> {
        let mut signals = Self { received: Arc::default(), is_stopping: Arc::default(), handlers: Vec::new() };
        for signal in [SIGINT, SIGTERM] {
            // This one stays for good: without a handler, the library would have the signal ignored.
            flag::register_conditional_default(signal, signals.is_stopping.clone())?;
            signals.handlers.push(flag::register(signal, signals.is_stopping.clone())?);
            signals.handlers.push(flag::register_usize(signal, signals.received.clone(), signal as usize)?);
        }
        Ok(signals)
    }

    /// The exit code that shells give for the signal, if one has come.
    pub fn exit_code(&self) -> Option<u8> {
        Some(self.received.load(Ordering::SeqCst) as u8).filter(|&signal| signal > 0).map(|signal| 128 + signal)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.handlers.drain(..).for_each(|handler| _ = signal_hook::low_level::unregister(handler));
        self.is_stopping.store(true, Ordering::SeqCst);
    }
}
