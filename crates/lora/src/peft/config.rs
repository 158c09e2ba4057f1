//! `adapter_config.json`.

use std::path::Path;

use regex_lite::Regex;
use serde_json::{Map, Value, json};

use crate::{Adapter, Error};

/// Fields that do not change what a trained adapter computes.
const HARMLESS: [&str; 11] = [
    "auto_mapping",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];

#[derive(Debug)]
pub(super) struct Config {
    pub base_model: Option<String>,
    pub is_dora: bool,
    pub rank_stabilized: bool,
    pub dropout: f64,
    rank: Overridden<usize>,
    alpha: Overridden<f64>,
    targets: Modules,
    excluded: Modules,
    layers: Option<Vec<usize>>,
}

/// A value, and the modules that have another. The first match wins.
#[derive(Debug)]
struct Overridden<T>(T, Vec<(Regex, T)>);

impl<T: Copy> Overridden<T> {
    fn get(&self, module: &str) -> T {
        self.1.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.0, |(_, value)| *value)
    }
}

#[derive(Debug)]
enum Modules {
    Names(Vec<String>),
    Pattern(Regex),
    AllLinear,
}

impl Modules {
    fn parse(value: &Value) -> Option<Self> {
        match value {
            Value::String(pattern) if pattern.eq_ignore_ascii_case("all-linear") => Some(Self::AllLinear),
            Value::String(pattern) => Regex::new(&format!("^(?:{pattern})$")).ok().map(Self::Pattern),
            _ => serde_json::from_value(value.clone()).ok().map(Self::Names),
        }
    }

    fn matches(&self, module: &str) -> bool {
        let is_suffix =
            |name: &String| module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        match self {
            Self::Names(names) => names.iter().any(is_suffix),
            Self::Pattern(pattern) => pattern.is_match(module),
            Self::AllLinear => module != "lm_head",
        }
    }
}

fn overrides<T>(value: &Value, parse: impl Fn(&Value) -> Option<T>) -> Option<Vec<(Regex, T)>> {
    let entry = |(key, value)| Some((Regex::new(&format!(r"^(.*\.)?({key})$")).ok()?, parse(value)?));
    value.as_object()?.iter().map(entry).collect()
}

fn count(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

fn is_unset(value: &Value) -> bool {
    matches!(value, Value::Null | Value::Bool(false))
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let fields: Map<String, Value> = tightfit_store::read_json(path)?;
        let refuse = |field: &str, problem| Error::Config { path: path.into(), field: field.into(), problem };
        if let Some(field) =
            ["peft_type", "target_modules"].iter().find(|field| fields.get(**field).is_none_or(is_unset))
        {
            return Err(refuse(field, "is missing".into()));
        }
        let mut config = Self {
            base_model: None,
            is_dora: false,
            rank: Overridden(8, Vec::new()),
            alpha: Overridden(8.0, Vec::new()),
            rank_stabilized: false,
            dropout: 0.0,
            targets: Modules::Names(Vec::new()),
            excluded: Modules::Names(Vec::new()),
            layers: None,
        };
        for (field, value) in &fields {
            if !is_unset(value) && !HARMLESS.contains(&field.as_str()) && config.set(field, value).is_none() {
                let problem = format!("is {value}, which tightfit does not support. Use this adapter with PEFT");
                return Err(refuse(field, problem));
            }
        }
        Ok(config)
    }

    /// `None` unless the field is understood.
    fn set(&mut self, field: &str, value: &Value) -> Option<()> {
        match (field, value.as_str()) {
            ("peft_type", Some("LORA")) | ("bias", Some("none")) => {}
            // The other initialisations change the base as well.
            ("init_lora_weights", None | Some("gaussian" | "eva" | "orthogonal")) => {}
            ("base_model_name_or_path", name) => self.base_model = Some(name?.into()),
            ("r", _) => self.rank.0 = count(value)?,
            ("lora_alpha", _) => self.alpha.0 = value.as_f64()?,
            ("rank_pattern", _) => self.rank.1 = overrides(value, count)?,
            ("alpha_pattern", _) => self.alpha.1 = overrides(value, Value::as_f64)?,
            ("lora_dropout", _) => self.dropout = value.as_f64().filter(|&rate| (0.0..1.0).contains(&(rate as f32)))?,
            ("use_dora", _) => self.is_dora = value.as_bool()?,
            ("use_rslora", _) => self.rank_stabilized = value.as_bool()?,
            ("target_modules", _) => self.targets = Modules::parse(value)?,
            ("exclude_modules", _) => self.excluded = Modules::parse(value)?,
            ("layers_to_transform", _) => {
                let layers = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                self.layers = Some(layers.iter().map(count).collect::<Option<_>>()?);
            }
            _ => return None,
        }
        Some(())
    }

    pub fn rank(&self, module: &str) -> usize {
        self.rank.get(module)
    }

    pub fn alpha(&self, module: &str) -> f64 {
        self.alpha.get(module)
    }

    pub fn targets(&self, module: &str) -> bool {
        let in_layers = match (&self.layers, &self.targets) {
            // A module listed by its whole path is not filtered.
            (Some(layers), Modules::Names(names)) if !names.iter().any(|name| name == module) => {
                module.split('.').find_map(|part| part.parse().ok()).is_some_and(|layer| layers.contains(&layer))
            }
            _ => true,
        };
        in_layers && self.targets.matches(module) && !self.excluded.matches(module)
    }
}

pub(super) fn describe<'a>(
    base_model: &str,
    modules: impl Iterator<Item = (&'a str, &'a Adapter)> + Clone,
) -> Result<Value, Error> {
    let no_modules = Error::Setting { name: "the number of adapters", value: "0".into(), needed: "at least 1" };
    let (_, first) = modules.clone().next().ok_or(no_modules)?;
    if let Some((name, _)) =
        modules.clone().find(|(_, other)| other.magnitudes().is_some() != first.magnitudes().is_some())
    {
        return Err(Error::Setting { name: "the adapter that differs", value: name.into(), needed: "DoRA if any is" });
    }
    let rank_stabilized = modules.clone().all(|(_, adapter)| adapter.is_rank_stabilized());
    // Some readers insist on an integer.
    let alpha = |adapter: &Adapter| match if rank_stabilized { adapter.alpha() } else { adapter.plain_alpha() } {
        whole if whole == f64::from(whole as i32) => json!(whole as i32),
        other => json!(other),
    };
    let exceptions = |value: &dyn Fn(&Adapter) -> Value| -> Map<String, Value> {
        let others = modules.clone().filter(|(_, adapter)| value(adapter) != value(first));
        others.map(|(name, adapter)| (format!("^{}", regex_lite::escape(name)), value(adapter))).collect()
    };
    Ok(json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": first.rank(),
        "lora_alpha": alpha(first),
        "rank_pattern": exceptions(&|adapter| json!(adapter.rank())),
        "alpha_pattern": exceptions(&alpha),
        "use_dora": first.magnitudes().is_some(),
        "use_rslora": rank_stabilized,
        "lora_dropout": first.dropout(),
        "bias": "none",
        "inference_mode": true,
        "target_modules": modules.clone().map(|(name, _)| name).collect::<Vec<_>>(),
    }))
}
