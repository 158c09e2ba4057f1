//! The kinds of place that hold an option: a flag, one value, or a list.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::str::FromStr;

use serde_json::{Map, Value};
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Streaming};

use super::syntax::{TextValue, parse_pattern, parse_template_option, template_option_text, utf8};

/// The value that a file or a keyword gives an option.
#[derive(Clone, Debug, PartialEq)]
pub enum SettingValue {
    /// Turns a flag on or off.
    Bool(bool),
    /// Text, a path, or a number in decimal.
    Text(OsString),
    /// Several values.
    List(Vec<SettingValue>),
    /// Names and their values, for the patterns of ranks and alphas and for a template's variables.
    Map(Map<String, Value>),
}

impl SettingValue {
    /// The value as one word, in which commas separate the items of a list.
    fn word(&self) -> Result<OsString, BadValue> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::List(_) => Ok(self.items()?.join(OsStr::new(","))),
            Self::Bool(_) => Err(BadValue::Type("is a boolean, but must be text or a number")),
            Self::Map(_) => Err(BadValue::Type("is a table, but must be text or a number")),
        }
    }

    /// A word for each item of a list, or the one word of any other value.
    fn items(&self) -> Result<Vec<OsString>, BadValue> {
        match self {
            Self::List(items) => items.iter().map(Self::word).collect(),
            _ => Ok(vec![self.word()?]),
        }
    }

    /// The same, with each word cut at its commas.
    fn comma_separated_items(&self) -> Result<Vec<OsString>, BadValue> {
        parse_text(&self.word()?, |text| Ok(text.split(',').map(OsString::from).collect()))
    }
}

/// Why an option cannot take a value.
pub enum BadValue {
    /// The value is of the wrong type. The text goes on from the option's name.
    Type(&'static str),
    /// One word of the value cannot be read.
    Word { word: OsString, reason: String },
}

impl BadValue {
    /// The message for the option that is called `name`.
    pub fn of(self, name: Message) -> Message {
        match self {
            Self::Type(problem) => message!("{} {problem}", name),
            Self::Word { word, reason } => {
                let word = word.display();
                message!("{}: invalid value '{word}': {reason}", name)
            }
        }
    }
}

fn parse<T: TextValue>(word: &OsStr) -> Result<T, BadValue> {
    T::from_word(word).map_err(|reason| BadValue::Word { word: word.into(), reason })
}

fn parse_text<T>(word: &OsStr, parser: impl Fn(&str) -> Result<T, &'static str>) -> Result<T, BadValue> {
    let result = utf8(word).and_then(|text| Ok(parser(text)?));
    result.map_err(|reason| BadValue::Word { word: word.into(), reason })
}

/// The place in a struct where one option is kept.
pub trait Slot {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue>;

    /// What it holds, as words that `set` would read back.
    fn words(&self) -> Vec<OsString>;

    fn is_flag(&self) -> bool {
        false
    }

    fn holds_paths(&self) -> bool {
        false
    }
}

impl Slot for &mut bool {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue> {
        let SettingValue::Bool(is_on) = value else { return Err(BadValue::Type("must be true or false")) };
        **self = *is_on;
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        if **self { vec!["true".into()] } else { Vec::new() }
    }

    fn is_flag(&self) -> bool {
        true
    }
}

impl<T: TextValue> Slot for &mut T {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue> {
        **self = parse(&value.word()?)?;
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        vec![self.to_word()]
    }

    fn holds_paths(&self) -> bool {
        T::IS_PATH
    }
}

impl<T: TextValue> Slot for &mut Option<T> {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue> {
        **self = Some(parse(&value.word()?)?);
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        self.iter().map(T::to_word).collect()
    }

    fn holds_paths(&self) -> bool {
        T::IS_PATH
    }
}

impl<T: TextValue> Slot for &mut Vec<T> {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue> {
        let words = if T::IS_PATH { value.items()? } else { value.comma_separated_items()? };
        **self = words.iter().map(|word| parse(word)).collect::<Result<_, _>>()?;
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        self.iter().map(T::to_word).collect()
    }

    fn holds_paths(&self) -> bool {
        T::IS_PATH
    }
}

/// Modules with their own ranks or alphas.
impl<T: TextValue + FromStr + Display> Slot for &mut Vec<(String, T)> {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue> {
        let words = match value {
            SettingValue::Map(numbers) => numbers.iter().map(|(module, number)| pattern_word(module, number)).collect(),
            _ => value.comma_separated_items()?,
        };
        **self = words.iter().map(|word| parse_text(word, parse_pattern)).collect::<Result<_, _>>()?;
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        self.iter().map(|(module, number)| format!("{module}={number}").into()).collect()
    }
}

fn pattern_word(module: &str, number: &Value) -> OsString {
    match number {
        Value::String(text) => format!("{module}={text}").into(),
        _ => format!("{module}={number}").into(),
    }
}

/// A chat template's variables, whose values may hold commas.
impl Slot for &mut Vec<(String, Value)> {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue> {
        **self = match value {
            SettingValue::Map(variables) => variables.clone().into_iter().collect(),
            _ => value.items()?.iter().map(|word| parse_text(word, parse_template_option)).collect::<Result<_, _>>()?,
        };
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        self.iter().map(|(key, value)| template_option_text(key, value).into()).collect()
    }
}

/// The choice of streaming, for which a boolean stands for `on` or `off`.
pub struct OnOrOff<'a>(pub &'a mut Streaming);

impl Slot for OnOrOff<'_> {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue> {
        *self.0 = match value {
            SettingValue::Bool(true) => Streaming::On,
            SettingValue::Bool(false) => Streaming::Off,
            _ => parse(&value.word()?)?,
        };
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        vec![self.0.to_word()]
    }
}

/// An optional number that has more spellings than its type, such as a size with a unit.
pub struct Parsed<'a, T> {
    place: &'a mut Option<T>,
    parser: fn(&str) -> Result<T, &'static str>,
}

impl<'a, T> Parsed<'a, T> {
    pub fn new(place: &'a mut Option<T>, parser: fn(&str) -> Result<T, &'static str>) -> Self {
        Self { place, parser }
    }
}

impl<T: TextValue> Slot for Parsed<'_, T> {
    fn set(&mut self, value: &SettingValue) -> Result<(), BadValue> {
        *self.place = Some(parse_text(&value.word()?, self.parser)?);
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        self.place.iter().map(T::to_word).collect()
    }
}
