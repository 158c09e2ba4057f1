//! `adapter_config.json`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::pattern::{Pattern, TooSlow};
use crate::{Adapter, Error};

/// Fields that do not change what a trained adapter computes. Those of an initialisation count only if
/// `init_lora_weights` chooses it. Weight tying acts only on embeddings and saved modules, whose tensors are refused.
const HARMLESS: [&str; 16] = [
    "astra_config",
    "auto_mapping",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];

#[derive(Debug)]
pub(super) struct Config {
    path: PathBuf,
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
struct Overridden<T>(T, Vec<(Pattern, T)>);

impl<T: Copy> Overridden<T> {
    fn get(&self, module: &str, field: &'static str) -> Result<T, TooSlow> {
        for (pattern, value) in &self.1 {
            if pattern.matches(module, field)? {
                return Ok(*value);
            }
        }
        Ok(self.0)
    }
}

#[derive(Debug)]
enum Modules {
    Names(Vec<String>),
    Pattern(Pattern),
    AllLinear,
}

impl Modules {
    fn parse(value: &Value) -> Option<Self> {
        match value {
            Value::String(pattern) if pattern.eq_ignore_ascii_case("all-linear") => Some(Self::AllLinear),
            Value::String(pattern) => Pattern::new(pattern).map(Self::Pattern),
            _ => serde_json::from_value(value.clone()).ok().map(Self::Names),
        }
    }

    fn matches(&self, module: &str, field: &'static str) -> Result<bool, TooSlow> {
        let is_suffix =
            |name: &String| module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        match self {
            Self::Names(names) => Ok(names.iter().any(is_suffix)),
            Self::Pattern(pattern) => pattern.matches(module, field),
            Self::AllLinear => Ok(module != "lm_head"),
        }
    }
}

fn overrides<T>(value: &Value, parse: impl Fn(&Value) -> Option<T>) -> Option<Vec<(Pattern, T)>> {
    let entry = |(key, value)| Some((Pattern::new(&format!(r"(.*\.)?({key})"))?, parse(value)?));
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
            path: path.into(),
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
            // The other initialisations, LoftQ's among them, rewrite the base whenever PEFT loads the adapter.
            ("init_lora_weights", None | Some("gaussian" | "eva" | "nora" | "orthogonal")) => {}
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

    pub fn rank(&self, module: &str) -> Result<usize, Error> {
        self.rank.get(module, "rank_pattern").map_err(|failure| self.too_slow(failure, module))
    }

    pub fn alpha(&self, module: &str) -> Result<f64, Error> {
        self.alpha.get(module, "alpha_pattern").map_err(|failure| self.too_slow(failure, module))
    }

    fn too_slow(&self, TooSlow { field }: TooSlow, module: &str) -> Error {
        let problem = format!("has a pattern that takes too long to match `{module}`");
        Error::Config { path: self.path.clone(), field: field.into(), problem }
    }

    pub fn targets(&self, module: &str) -> Result<bool, Error> {
        let in_layers = match (&self.layers, &self.targets) {
            // A module listed by its whole path is not filtered.
            (Some(layers), Modules::Names(names)) if !names.iter().any(|name| name == module) => {
                module.split('.').find_map(|part| part.parse().ok()).is_some_and(|layer| layers.contains(&layer))
            }
            _ => true,
        };
        let matches =
            |modules: &Modules, field| modules.matches(module, field).map_err(|failure| self.too_slow(failure, module));
        Ok(in_layers && matches(&self.targets, "target_modules")? && !matches(&self.excluded, "exclude_modules")?)
    }
}

/// The config of these adapters, if one config can describe them all.
pub(super) fn describe<'a>(
    base_model: &str,
    modules: impl Iterator<Item = (&'a str, &'a Adapter)> + Clone,
) -> Result<Value, Error> {
    let no_modules = Error::Setting { name: "the number of adapters", value: "0".into(), needed: "at least 1" };
    let (first_name, first) = modules.clone().next().ok_or(no_modules)?;
    let mut names = HashSet::new();
    for (name, adapter) in modules.clone() {
        let mixed = |setting| Error::Mixed { setting, first: first_name.into(), other: name.into() };
        if !names.insert(name) {
            return Err(Error::Duplicate { module: name.into() });
        }
        if adapter.magnitudes().is_some() != first.magnitudes().is_some() {
            return Err(mixed("the use of DoRA".into()));
        }
        if adapter.dropout() != first.dropout() {
            return Err(mixed(format!("their dropout ({} and {})", first.dropout(), adapter.dropout())));
        }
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
