//! Ctrl-C, SIGTERM, and the SIGHUP of a terminal that is closed.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{SigId, flag};
use tightfit_trainer::{Event, StopSignal};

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
///
/// # Errors
/// If the system refuses the handlers or their thread.
#[cfg(unix)]
pub fn leave_no_partial_files() -> io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM].into_iter().chain(hang_up()))?;
    std::thread::Builder::new().spawn(move || {
        if let Some(signal) = signals.forever().next() {
            tightfit_store::internal::AtomicFile::abandon_all(|| {
                _ = signal_hook::low_level::emulate_default_handler(signal)
            });
        }
    })?;
    Ok(())
}

/// Here it is the next command that writes beside such a file that removes it.
#[cfg(not(unix))]
pub fn leave_no_partial_files() -> io::Result<()> {
    Ok(())
}

/// Takes a signal as a request to save and stop. A second Ctrl-C or SIGTERM ends the process at once, and so does any
/// signal before training starts or after the value is dropped.
#[derive(Default)]
pub struct StopOnSignal {
    should_stop: Arc<AtomicBool>,
    /// The number of the signal that came, or 0.
    received: Arc<AtomicUsize>,
    /// Whether the next Ctrl-C or SIGTERM ends the process.
    interrupt_kills: Arc<AtomicBool>,
    /// Whether the next SIGHUP does.
    hang_up_kills: Arc<AtomicBool>,
    handlers: OnceLock<Vec<SigId>>,
}

impl StopOnSignal {
    /// What a signal gives.
    pub fn stop_signal(&self) -> StopSignal {
        self.should_stop.clone().into()
    }

    /// Takes each of a job's events, and begins to catch signals when training starts. Until then there is nothing to
    /// save, so a signal simply ends the process.
    pub fn observe(&self, event: &Event) {
        if !matches!(event, Event::TrainingStarted) {
            return;
        }
        self.handlers.get_or_init(|| {
            self.register().unwrap_or_else(|cause| {
                note!("warning: a signal will end the run without saving it: {cause}");
                Vec::new()
            })
        });
    }

    fn register(&self) -> io::Result<Vec<SigId>> {
        let mut handlers = Vec::new();
        // The conditional handlers stay for good: without one, the library would have the signal ignored.
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, self.interrupt_kills.clone())?;
            handlers.push(flag::register(signal, self.interrupt_kills.clone())?);
        }
        // Closing a terminal often sends this one twice, so a second does not hurry the run.
        let hang_up = hang_up();
        if let Some(signal) = hang_up {
            flag::register_conditional_default(signal, self.hang_up_kills.clone())?;
        }
        for signal in [SIGINT, SIGTERM].into_iter().chain(hang_up) {
            handlers.push(flag::register_usize(signal, self.received.clone(), signal as usize)?);
            handlers.push(flag::register(signal, self.should_stop.clone())?);
        }
        Ok(handlers)
    }

    /// The exit code that shells give for the signal, if one has come.
    pub fn exit_code(&self) -> Option<u8> {
        match self.received.load(Ordering::SeqCst) {
            0 => None,
            signal => Some(128 + signal as u8),
        }
    }
}

impl Drop for StopOnSignal {
    fn drop(&mut self) {
        for handler in self.handlers.take().unwrap_or_default() {
            signal_hook::low_level::unregister(handler);
        }
        self.interrupt_kills.store(true, Ordering::SeqCst);
        self.hang_up_kills.store(true, Ordering::SeqCst);
    }
}
