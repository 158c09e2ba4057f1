//! Messages that name settings, so that each front end can spell those in its own way.

use std::cell::RefCell;
use std::fmt;

/// A setting that a message names, perhaps with a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Setting {
    /// Its name in the options, such as `seq_len`.
    pub name: &'static str,
    /// The value that the message speaks of.
    pub value: Option<String>,
}

impl Setting {
    /// The setting called `name`, with no value.
    pub fn named(name: &'static str) -> Self {
        Self { name, value: None }
    }

    /// The setting called `name`, set to `value`.
    pub fn with_value(name: &'static str, value: impl fmt::Display) -> Self {
        Self { name, value: Some(value.to_string()) }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "`{}={value}`", self.name),
            None => write!(f, "`{}`", self.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Part {
    Text(String),
    Setting(Setting),
}

/// Text in which the settings are known apart from the rest.
///
/// It displays a setting by its name, as in "Raise `seq_len`". A program that has other names for them, such as flags,
/// uses [`spelled`](Self::spelled). The rest may hold a user's text, and is never searched or changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Message {
    parts: Vec<Part>,
}

impl Message {
    /// The text, with each setting as `spell` writes it.
    pub fn spelled(&self, spell: impl Fn(&Setting) -> String) -> String {
        let mut whole = String::new();
        for part in &self.parts {
            match part {
                Part::Text(text) => whole += text,
                Part::Setting(setting) => whole += &spell(setting),
            }
        }
        whole
    }

    /// The settings that it names, in order.
    pub fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.parts.iter().filter_map(|part| match part {
            Part::Setting(setting) => Some(setting),
            Part::Text(_) => None,
        })
    }

    fn push(&mut self, part: Part) {
        match (self.parts.last_mut(), part) {
            (Some(Part::Text(last)), Part::Text(text)) => *last += &text,
            (_, part) => self.parts.push(part),
        }
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelled(Setting::to_string))
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self { parts: vec![Part::Text(text)] }
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Setting> for Message {
    fn from(setting: Setting) -> Self {
        Self { parts: vec![Part::Setting(setting)] }
    }
}

/// Collects the parts of a message while `message!` formats it.
#[derive(Default)]
pub struct MessageWriter {
    message: RefCell<Message>,
}

impl MessageWriter {
    /// An argument that adds its parts to the message when it is formatted, in place of writing text.
    pub fn argument(&self, argument: impl Into<Message>) -> impl fmt::Display {
        let argument = argument.into();
        fmt::from_fn(move |_| {
            let mut message = self.message.borrow_mut();
            for part in &argument.parts {
                message.push(part.clone());
            }
            Ok(())
        })
    }

    /// Formats `arguments`, and returns all that was collected.
    pub fn write(&self, arguments: fmt::Arguments<'_>) -> Message {
        fmt::write(&mut &*self, arguments).expect("collecting text cannot fail");
        self.message.take()
    }
}

impl fmt::Write for &MessageWriter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.message.borrow_mut().push(Part::Text(text.into()));
        Ok(())
    }
}

/// Like `format!`, for a [`Message`].
///
/// The arguments of `{}` are settings, other messages or strings, and the settings among them stay settings. What is
/// captured by name, as in `{rows}`, becomes plain text, so a `Message` must not be passed in that way.
#[doc(hidden)]
#[macro_export]
macro_rules! message {
    ($format:literal $(, $argument:expr)* $(,)?) => {{
        let writer = $crate::internal::MessageWriter::default();
        writer.write(format_args!($format $(, writer.argument($argument))*))
    }};
}

#[test]
fn only_settings_are_spelled_anew() {
    let column = "`seq_len`";
    let remedy = message!("raise {} or use {}", Setting::named("seq_len"), Setting::with_value("method", "qlora"));
    let whole = message!("the column {column} is too long: {}", remedy);
    assert_eq!(whole.to_string(), "the column `seq_len` is too long: raise `seq_len` or use `method=qlora`");
    assert_eq!(
        whole.spelled(|setting| setting.name.to_uppercase()),
        "the column `seq_len` is too long: raise SEQ_LEN or use METHOD"
    );
}
