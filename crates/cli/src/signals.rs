//! Ctrl-C, SIGTERM, and the SIGHUP of a terminal that is closed.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{SigId, flag};

/// SIGHUP, unless it is ignored, as under `nohup`.
#[cfg(unix)]
#[allow(unsafe_code)]
fn hang_up() -> Option<c_int> {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills in the present one.
    let present = unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut present);
        present
    };
    (present.sa_sigaction != libc::SIG_IGN).then_some(libc::SIGHUP)
}

#[cfg(not(unix))]
fn hang_up() -> Option<c_int> {
    None
}

/// From now on, a signal removes the files that are half written before it ends the process.
#[cfg(unix)]
pub fn leave_no_partial_files() -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM].into_iter().chain(hang_up()))?;
    std::thread::Builder::new().spawn(move || {
        if let Some(signal) = signals.forever().next() {
            tightfit_store::AtomicFile::abandon_all(|| _ = signal_hook::low_level::emulate_default_handler(signal));
        }
    })?;
    Ok(())
}

/// Here it is the next command that writes beside such a file that removes it.
#[cfg(not(unix))]
pub fn leave_no_partial_files() -> Result<()> {
    Ok(())
}

/// Takes a signal as a request to save and stop. A second Ctrl-C or SIGTERM ends the process at once.
pub struct Signals {
    received: Arc<AtomicUsize>,
    is_stopping: Arc<AtomicBool>,
    is_over: Arc<AtomicBool>,
    handlers: Vec<SigId>,
}

impl Signals {
    pub fn watch(stop: &Arc<AtomicBool>) -> Result<Self> {
        let mut signals = Self {
            received: Arc::default(),
            is_stopping: Arc::default(),
            is_over: Arc::default(),
            handlers: Vec::new(),
        };
        // The conditional handlers stay for good: without one, the library would have the signal ignored.
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, signals.is_stopping.clone())?;
            signals.handlers.push(flag::register(signal, signals.is_stopping.clone())?);
            signals.handlers.push(flag::register_usize(signal, signals.received.clone(), signal as usize)?);
            signals.handlers.push(flag::register(signal, stop.clone())?);
        }
        // Closing a terminal often sends this one twice, so a second does not hurry the run.
        if let Some(signal) = hang_up() {
            flag::register_conditional_default(signal, signals.is_over.clone())?;
            signals.handlers.push(flag::register_usize(signal, signals.received.clone(), signal as usize)?);
            signals.handlers.push(flag::register(signal, stop.clone())?);
        }
        Ok(signals)
    }

    /// The exit code that shells give for the signal, if one has come.
    pub fn exit_code(&self) -> Option<u8> {
        let signal = self.received.load(Ordering::SeqCst) as u8;
        (signal > 0).then(|| 128 + signal)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        for handler in self.handlers.drain(..) {
            signal_hook::low_level::unregister(handler);
        }
        self.is_stopping.store(true, Ordering::SeqCst);
        self.is_over.store(true, Ordering::SeqCst);
    }
}
