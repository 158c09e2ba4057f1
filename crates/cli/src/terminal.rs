//! Printing text that stays text.

use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressStyle};
pub use tightfit_trainer::internal::{drives_terminal, shell_word};

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Turns progress off, for a process whose leader shows it.
pub fn set_quiet(is_quiet: bool) {
    IS_QUIET.store(is_quiet, Ordering::Relaxed);
}

pub fn is_quiet() -> bool {
    IS_QUIET.load(Ordering::Relaxed)
}

/// Text that cannot drive a terminal. Control characters are spelled as in JSON, so JSON keeps its meaning.
pub fn inert(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.replace("\r\n", "\n").chars() {
        if drives_terminal(letter) {
            shown += &format!("\\u{:04x}", letter as u32);
        } else {
            shown.push(letter);
        }
    }
    shown
}

/// A line of progress, on stderr. Unlike `eprintln!`, it does not end a run when its reader has gone.
macro_rules! note {
    ($($format:tt)*) => {{
        use std::io::Write;
        if !$crate::terminal::is_quiet() {
            // In one write, so that the lines of several processes stay whole.
            let _ = std::io::stderr().write_all(($crate::terminal::inert(&format!($($format)*)) + "\n").as_bytes());
        }
    }};
}

/// A result, on stdout.
pub fn print(text: impl std::fmt::Display) -> anyhow::Result<()> {
    use std::io::{ErrorKind, Write};
    match writeln!(std::io::stdout(), "{}", inert(&text.to_string())) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => anyhow::bail!("cannot write the result: {error}"),
        _ => Ok(()),
    }
}

/// A bar on stderr, drawn only on a terminal. `counts` is an indicatif template.
pub fn progress_bar(message: &str, total: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} [{{bar:30}}] {counts}, {{eta}} left"))
        .expect("a fixed template");
    let bar = if is_quiet() { ProgressBar::hidden() } else { ProgressBar::new(total) };
    bar.with_style(style.progress_chars("=> ")).with_message(inert(message))
}

/// A time, in its two largest units.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds @ ..172_800 => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} days {}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(unix)]
#[test]
fn a_printed_word_reaches_the_shell_as_it_was() {
    for text in ["plain", "", "it's $HOME `x`!", "two\nlines", "a\u{1b}[2J\r\n\u{9b}é"] {
        let script = inert(&format!("printf %s {}", shell_word(text)));
        assert!(!script.contains(['\u{1b}', '\r', '\u{9b}']));
        let printed = std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        assert_eq!(printed, text.as_bytes());
    }
}
