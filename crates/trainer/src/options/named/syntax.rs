//! How the values of options are written as text, alike on the command line, in a file and in Python.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::str::FromStr;

use serde_json::Value;
use tightfit_model::internal::GgufType;
use tightfit_planner::{
    Grouping, Method, Objective, Optimizer, Precision, Quant, Runtime, Sharding, Streaming, Symmetry,
};

use crate::options::{Dtype, ExportFormat};
use crate::{Reference, Schedule, SpecialTokens};

/// Reads a size in bytes, such as `600MB`, `4GiB` or `4000000000`.
///
/// # Errors
/// If the text is no size, or is a number so small that it must have been meant to have a unit.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    const EXAMPLES: &str = "give a size such as 600MB, 4GB or 4GiB";
    if text.trim().parse::<f64>().is_ok_and(|number| number < 1e6) {
        return Err("it has no unit. Give a size such as 600MB, 4GB or 4GiB");
    }
    let size: bytesize::ByteSize = text.parse().map_err(|_| EXAMPLES)?;
    size.as_u64().try_into().map_err(|_| EXAMPLES)
}

/// Reads a share such as `0.1` or `10%`, or a number of rows.
///
/// # Errors
/// If the text is no number, or is a percentage that is not between 0 and 100.
pub fn parse_share_or_rows(text: &str) -> Result<f64, &'static str> {
    let Some(percent) = text.trim().strip_suffix('%') else {
        return text.trim().parse().map_err(|_| "give a share such as 0.1 or 10%, or a number of rows");
    };
    match percent.trim().parse::<f64>().map(|percent| percent / 100.0) {
        Ok(share) if share > 0.0 && share < 1.0 => Ok(share),
        _ => Err("give a percentage above 0 and below 100"),
    }
}

/// Reads a block size, `channel` or `tensor`.
///
/// # Errors
/// If the text is none of those.
pub fn parse_grouping(text: &str) -> Result<Grouping, &'static str> {
    match text {
        "channel" => Ok(Grouping::Channel),
        "tensor" => Ok(Grouping::Tensor),
        number => number.parse().map(Grouping::Block).map_err(|_| "give a number, channel or tensor"),
    }
}

/// Reads a module's name and its own rank or alpha, such as `q_proj=8`.
///
/// # Errors
/// If the text does not end in `=` and a number.
pub fn parse_pattern<T: FromStr>(text: &str) -> Result<(String, T), &'static str> {
    const EXAMPLE: &str = "give a module and a number, such as q_proj=8";
    let (module, number) = text.rsplit_once('=').ok_or(EXAMPLE)?;
    let number = number.trim().parse().map_err(|_| EXAMPLE)?;
    Ok((module.trim().into(), number))
}

/// Reads a variable for the chat template, such as `enable_thinking=false`. Its value is JSON if it can be, and
/// otherwise text.
///
/// # Errors
/// If the text has no `=`.
pub fn parse_template_option(text: &str) -> Result<(String, Value), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give a name and a value, such as enable_thinking=false")?;
    Ok((key.trim().into(), template_value(value)))
}

fn template_value(text: &str) -> Value {
    // Python's spellings count too: as text, `False` would be true to a template.
    match text.trim() {
        word if word.eq_ignore_ascii_case("true") => Value::Bool(true),
        word if word.eq_ignore_ascii_case("false") => Value::Bool(false),
        "None" => Value::Null,
        _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
    }
}

/// The text that [`parse_template_option`] reads as this variable. Quotes are left out where they are not needed.
pub(super) fn template_option_text(key: &str, value: &Value) -> String {
    match value {
        Value::String(text) if template_value(text) == *value => format!("{key}={text}"),
        _ => format!("{key}={value}"),
    }
}

/// An enum whose values an option takes by name.
pub trait Choice: Copy + PartialEq + 'static {
    /// The values that may be chosen, each after its name.
    const CHOICES: &'static [(&'static str, Self)];

    /// The names of the values.
    fn names() -> Vec<&'static str> {
        Self::CHOICES.iter().map(|(name, _)| *name).collect()
    }

    /// The value called `text`, in any case.
    ///
    /// # Errors
    /// If there is none. The message lists the names.
    fn from_name(text: &str) -> Result<Self, String> {
        match Self::CHOICES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
            Some((_, value)) => Ok(*value),
            None => Err(format!("choose one of {}", Self::names().join(", "))),
        }
    }
}

impl Choice for Symmetry {
    const CHOICES: &[(&str, Self)] =
        &[("symmetric", Self::Symmetric), ("zero-point", Self::ZeroPoint), ("affine", Self::Affine)];
}

impl Choice for Dtype {
    const CHOICES: &[(&str, Self)] =
        &[("stored", Self::Stored), ("f32", Self::F32), ("f16", Self::F16), ("bf16", Self::Bf16)];
}

impl Choice for GgufType {
    const CHOICES: &[(&str, Self)] = &[
        ("f32", Self::F32),
        ("f16", Self::F16),
        ("bf16", Self::Bf16),
        ("q8_0", Self::Q8_0),
        ("q6_k", Self::Q6_K),
        ("q5_k_m", Self::Q5_K_M),
        ("q4_k_m", Self::Q4_K_M),
        ("q4_0", Self::Q4_0),
    ];
}

impl Choice for ExportFormat {
    const CHOICES: &[(&str, Self)] =
        &[("merged", Self::Merged), ("gguf", Self::Gguf), ("gguf-adapter", Self::GgufAdapter)];
}

impl Choice for Schedule {
    const CHOICES: &[(&str, Self)] =
        &[("constant", Self::Constant), ("linear", Self::Linear), ("cosine", Self::Cosine)];
}

impl Choice for Reference {
    const CHOICES: &[(&str, Self)] = &[("start", Self::Start), ("base", Self::Base)];
}

impl Choice for SpecialTokens {
    const CHOICES: &[(&str, Self)] = &[("text", Self::Text), ("control", Self::Control)];
}

/// A value that is written as one word of text.
pub trait TextValue: Sized {
    /// Whether it is a path. A path may hold a comma, and in a file it starts from that file's folder.
    const IS_PATH: bool = false;

    /// Reads the value, or says what is wrong with the word.
    fn from_word(word: &OsStr) -> Result<Self, String>;

    fn to_word(&self) -> OsString;
}

pub(super) fn utf8(word: &OsStr) -> Result<&str, String> {
    word.to_str().ok_or_else(|| "it is not valid UTF-8".into())
}

impl TextValue for PathBuf {
    const IS_PATH: bool = true;

    fn from_word(word: &OsStr) -> Result<Self, String> {
        if word.is_empty() {
            return Err("give a path".into());
        }
        Ok(word.into())
    }

    fn to_word(&self) -> OsString {
        self.into()
    }
}

impl TextValue for Grouping {
    fn from_word(word: &OsStr) -> Result<Self, String> {
        Ok(parse_grouping(utf8(word)?)?)
    }

    fn to_word(&self) -> OsString {
        match self {
            Self::Block(size) => size.to_string().into(),
            Self::Channel => "channel".into(),
            _ => "tensor".into(),
        }
    }
}

impl<T: Choice> TextValue for T {
    fn from_word(word: &OsStr) -> Result<Self, String> {
        Self::from_name(utf8(word)?)
    }

    fn to_word(&self) -> OsString {
        let (name, _) = Self::CHOICES.iter().find(|(_, value)| value == self).expect("every value has a name");
        name.into()
    }
}

/// Implements `TextValue` for types that have `FromStr` and `Display`.
macro_rules! impl_word {
    ($($type:ty),*) => {$(
        impl TextValue for $type {
            fn from_word(word: &OsStr) -> Result<Self, String> {
                utf8(word)?.parse::<Self>().map_err(|error| error.to_string())
            }

            fn to_word(&self) -> OsString {
                self.to_string().into()
            }
        }
    )*};
}

impl_word!(
    String,
    usize,
    u64,
    f32,
    f64,
    crate::options::Device,
    Method,
    Objective,
    Optimizer,
    Precision,
    Quant,
    Runtime,
    Sharding,
    Streaming
);
