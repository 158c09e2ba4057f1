//! Printing, and the units that it uses.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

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
        if letter.is_control() && !matches!(letter, '\n' | '\t') {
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

/// In powers of 1,000, as `--budget 4GB` reads them.
pub fn bytes(bytes: usize) -> String {
    match bytes as f64 {
        size @ ..1e6 => format!("{:.1} kB", size / 1e3),
        size @ ..1e9 => format!("{:.1} MB", size / 1e6),
        size => format!("{:.2} GB", size / 1e9),
    }
}

pub fn count(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", count(number / 1000), number % 1000) }
}

/// A number of things whose plural ends in s, such as "1 row" or "1,200 rows".
pub fn counted(number: usize, thing: &str) -> String {
    format!("{} {thing}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn duration(time: Duration) -> String {
    match time.as_secs_f64().round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// A path as one word of a command that can be pasted into a shell.
pub fn shell_word(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "/._-+:".contains(letter));
    if is_plain && !text.is_empty() {
        return text.into();
    }
    let mut word = String::from("'");
    for letter in text.chars() {
        match letter {
            '\'' => word += r"'\''",
            '\n' | '\t' => word.push(letter),
            // The character itself would not be printed.
            _ if letter.is_control() => {
                let octal: String = letter.to_string().bytes().map(|byte| format!("\\{byte:03o}")).collect();
                word += &format!("'\"$(printf '{octal}')\"'");
            }
            _ => word.push(letter),
        }
    }
    word + "'"
}

#[cfg(unix)]
#[test]
fn a_printed_word_reaches_the_shell_as_it_was() {
    for text in ["plain", "", "it's $HOME `x`", "a\u{1b}[2J\r\n\u{9b}é"] {
        let script = inert(&format!("printf %s {}", shell_word(text.as_ref())));
        assert!(!script.contains(['\u{1b}', '\r', '\u{9b}']));
        let printed = std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        assert_eq!(printed, text.as_bytes());
    }
}
