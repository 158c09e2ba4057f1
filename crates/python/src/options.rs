//! Python's keywords, as the library's options.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList};
use tightfit_trainer::Error;
use tightfit_trainer::internal::{ConfigFile, NamedOptions, SettingValue};
use tightfit_trainer::options::{
    EvalOptions, ExportOptions, GenerateOptions, PlanOptions, QuantizeOptions, TrainOptions,
};

use crate::invalid;

/// The keywords of one call, in the order in which they were given.
pub struct Keywords(Vec<(String, SettingValue)>);

impl Keywords {
    /// Reads a dict whose values are bools, strings, lists of those, or dicts that JSON can hold.
    pub fn from_dict(dict: &Bound<'_, PyDict>) -> PyResult<Self> {
        let mut keywords = Vec::new();
        for (keyword, value) in dict {
            keywords.push((keyword.extract()?, setting_value(&value)?));
        }
        Ok(Self(keywords))
    }

    /// The default options, with these keywords applied.
    pub fn options<T: NamedOptions>(&self) -> Result<T, Error> {
        let mut options = T::default();
        self.apply(&mut options)?;
        Ok(options)
    }

    /// The same for training, where a `config` file gives the options that no keyword does.
    pub fn train_options(&self) -> Result<TrainOptions, Error> {
        let mut options = TrainOptions::default();
        let given = self.apply(&mut options)?;
        if let Some(path) = &options.config {
            ConfigFile::read(path)?.fill(&mut options, &given)?;
        }
        Ok(options)
    }

    /// Returns the names of the options that it set.
    fn apply(&self, options: &mut impl NamedOptions) -> Result<Vec<&'static str>, Error> {
        let mut given = Vec::new();
        for (keyword, value) in &self.0 {
            let name = options.set(keyword, value)?;
            if given.contains(&name) {
                return Err(Error::Usage(format!("`{keyword}` sets `{name}`, which is set already").into()));
            }
            given.push(name);
        }
        Ok(given)
    }
}

fn setting_value(value: &Bound<'_, PyAny>) -> PyResult<SettingValue> {
    if value.is_instance_of::<PyBool>() {
        return Ok(SettingValue::Bool(value.extract()?));
    }
    if let Ok(list) = value.cast::<PyList>() {
        let items: PyResult<_> = list.iter().map(|item| setting_value(&item)).collect();
        return Ok(SettingValue::List(items?));
    }
    if value.is_instance_of::<PyDict>() {
        let json: String = value.py().import("json")?.call_method1("dumps", (value,))?.extract()?;
        return Ok(SettingValue::Map(serde_json::from_str(&json).map_err(invalid)?));
    }
    Ok(SettingValue::Text(value.extract()?))
}

/// The names of each job's options, which the package's type annotations are tested against.
#[pyfunction]
pub fn option_names() -> Vec<(&'static str, Vec<&'static str>)> {
    vec![
        ("plan", PlanOptions::names()),
        ("train", TrainOptions::names()),
        ("evaluate", EvalOptions::names()),
        ("generate", GenerateOptions::names()),
        ("export", ExportOptions::names()),
        ("quantize", QuantizeOptions::names()),
    ]
}
