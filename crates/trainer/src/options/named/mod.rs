//! Options by their names, as a TOML file and Python's keywords give them.
//!
//! Each struct of options lists its [`Field`]s. That one list says what each option is called, whether `train.toml`
//! holds it, and which other options it needs or rules out.

mod hints;
mod slots;
mod syntax;

use std::ffi::OsString;
use std::path::Path;

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

pub use hints::our_name_for;
pub(super) use hints::{Hint, hint};
pub use slots::SettingValue;
pub(super) use slots::{OnOrOff, Parsed, Slot};
pub use syntax::{Choice, parse_grouping, parse_pattern, parse_share_or_rows, parse_size, parse_template_option};

use crate::Error;
use crate::data::DataSetId;

/// One option of a struct, with its name and its rules.
pub struct Field<'a> {
    pub(super) name: &'static str,
    pub(super) slot: Box<dyn Slot + 'a>,
    /// Whether `train.toml` holds it.
    pub(super) is_saved: bool,
    alias: Option<&'static str>,
    conflicts: &'static [&'static str],
    needs: Option<&'static str>,
}

impl<'a> Field<'a> {
    pub(super) fn new(name: &'static str, slot: impl Slot + 'a) -> Self {
        Self { name, slot: Box::new(slot), is_saved: true, alias: None, conflicts: &[], needs: None }
    }

    /// Keeps the option out of `train.toml`, as it is about one invocation and not about the run.
    pub(super) fn not_saved(self) -> Self {
        Self { is_saved: false, ..self }
    }

    /// Whether its value is either a path or a Hugging Face id.
    pub(crate) fn may_name_a_path(&self) -> bool {
        matches!(self.name, "model" | "chat_template")
    }

    /// Whether `word` is the id of a data set on the hub, and no path from `folder`.
    pub(super) fn names_data_set(&self, word: &Path, folder: &Path) -> bool {
        matches!(self.name, "data" | "eval_data") && DataSetId::of(word, folder).is_some()
    }

    pub(super) fn also_named(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    /// Names the options that cannot be set together with this one. Only one side of a conflict has to name it.
    pub(super) fn conflicts_with(self, conflicts: &'static [&'static str]) -> Self {
        Self { conflicts, ..self }
    }

    /// Names an option that must be set if this one is.
    pub(super) fn needs(self, other: &'static str) -> Self {
        Self { needs: Some(other), ..self }
    }

    pub(super) fn is_in_conflict_with(&self, other: &Field<'_>) -> bool {
        self.conflicts.contains(&other.name) || other.conflicts.contains(&self.name)
    }

    /// The option's values as text. There are none if it is unset, or is a flag that is off.
    pub(super) fn words(&self) -> Vec<OsString> {
        self.slot.words()
    }
}

/// A struct whose options can be read and set by name.
pub trait NamedOptions: Clone + Default {
    /// Its own options, and those of the structs within it.
    fn named_fields(&mut self) -> Vec<Field<'_>>;

    /// The names of the options.
    fn names() -> Vec<&'static str> {
        Self::default().named_fields().iter().map(|field| field.name).collect()
    }

    /// Sets the option that `keyword` stands for, and returns that option's own name.
    ///
    /// # Errors
    /// [`Error::Usage`] if there is no such option, or if it cannot take the value.
    fn set(&mut self, keyword: &str, value: &SettingValue) -> Result<&'static str, Error> {
        let mut fields = self.named_fields();
        let Some(found) = find(&fields, keyword, value) else {
            let advice = match hint(&fields, keyword) {
                Some(Hint::OurName(name)) => message!(". Here that is {}", Setting::named(name)),
                Some(Hint::Similar(name)) => message!(". Did you mean {}?", Setting::named(name)),
                None => Message::default(),
            };
            return Err(Error::Usage(message!("`{keyword}` is not an option{}", advice)));
        };
        let field = &mut fields[found.index];
        field.slot.set(&found.value).map_err(|problem| Error::Usage(problem.of(Setting::named(field.name).into())))?;
        Ok(field.name)
    }
}

/// The field that a key stands for, and the value for that field.
pub(super) struct Found {
    pub index: usize,
    pub value: SettingValue,
}

/// A key in lower case, with underscores for dashes.
pub(super) fn normalized(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

/// Finds the field for `key`. A flag such as `no_shuffle` may also be given as its opposite, `shuffle`.
pub(super) fn find(fields: &[Field<'_>], key: &str, value: &SettingValue) -> Option<Found> {
    let name = normalized(key);
    let own = fields.iter().position(|field| field.name == name || field.alias == Some(&name));
    let opposite = fields.iter().position(|field| field.name.strip_prefix("no_") == Some(&name));
    match (own, opposite, value) {
        // Where there are both, as for `accuracy`, turning one off turns the other on.
        (None, Some(index), SettingValue::Bool(is_on)) | (_, Some(index), SettingValue::Bool(is_on @ false)) => {
            Some(Found { index, value: SettingValue::Bool(!is_on) })
        }
        (own, ..) => Some(Found { index: own?, value: value.clone() }),
    }
}

/// Refuses options that are set together although they conflict, and options that are set without one that they need.
/// An option counts as set if it differs from its default.
pub(super) fn check_combination<T: NamedOptions>(options: &T) -> Result<(), Error> {
    let mut options = options.clone();
    let mut defaults = T::default();
    let mut set_fields = Vec::new();
    for (field, default) in options.named_fields().into_iter().zip(defaults.named_fields()) {
        if field.words() != default.words() {
            set_fields.push(field);
        }
    }
    let is_set = |name: &str| set_fields.iter().any(|field| field.name == name);
    for field in &set_fields {
        let setting = Setting::named(field.name);
        if let Some(other) = field.conflicts.iter().find(|other| is_set(other)) {
            return Err(Error::Usage(message!("{} cannot be used with {}", setting, Setting::named(other))));
        }
        if let Some(other) = field.needs
            && !is_set(other)
        {
            return Err(Error::Usage(message!("{} needs {}", setting, Setting::named(other))));
        }
    }
    Ok(())
}
