//! Reading `adapter_config.json`. A field that would change the result and is not implemented is refused.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::experts::{name_in_fused_model, parameter_in_fused_model};
use super::pattern::{Pattern, TooSlow};
use crate::Error;
use crate::adapter::check_dropout;

/// Fields that do not change what a trained adapter computes. An initialisation's own settings count only if
/// `init_lora_weights` chooses it. Tied adapters are saved as if they were not.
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
    pub is_rank_stabilized: bool,
    pub dropout: f64,
    rank: PerModule<usize>,
    alpha: PerModule<f64>,
    targets: Modules,
    excluded: Modules,
    /// The numbers of the layers that have adapters, unless all do.
    layers: Option<Vec<usize>>,
    /// The ends of the paths of bare parameters that have adapters.
    parameters: Vec<String>,
    /// The ends of the paths of modules that are trained whole.
    saved: Vec<String>,
    /// The tokens whose rows are trained, for the tables whose paths end in each name. An empty name stands for any.
    tokens: Vec<(String, Vec<u32>)>,
}

impl Config {
    /// Only if the caller reads the `whole` adapter may that have more than LoRA on linear layers.
    pub fn read(path: &Path, whole: bool) -> Result<Self, Error> {
        let fields: Map<String, Value> = tightfit_store::internal::read_json(path)?;
        let mut config = Self::with_peft_defaults(path);
        let is_set = |field| fields.get(field).is_some_and(|value| !is_unset(value));
        let has_parameters = whole && is_set("target_parameters");
        for (field, is_there) in
            [("peft_type", is_set("peft_type")), ("target_modules", is_set("target_modules") || has_parameters)]
        {
            if !is_there {
                return Err(config.error(field, "is missing".into()));
            }
        }
        for (field, value) in &fields {
            if is_unset(value) || HARMLESS.contains(&field.as_str()) {
                continue;
            }
            let is_taken =
                config.set(field, value).is_some() || whole && config.set_beyond_linear_layers(field, value).is_some();
            if !is_taken {
                let problem = format!("is {value}, which tightfit does not support. Use this adapter with PEFT");
                return Err(config.error(field, problem));
            }
        }
        Ok(config)
    }

    fn with_peft_defaults(path: &Path) -> Self {
        Self {
            path: path.into(),
            base_model: None,
            is_dora: false,
            is_rank_stabilized: false,
            dropout: 0.0,
            rank: PerModule { default: 8, overrides: Vec::new() },
            alpha: PerModule { default: 8.0, overrides: Vec::new() },
            targets: Modules::Names(Vec::new()),
            excluded: Modules::Names(Vec::new()),
            layers: None,
            parameters: Vec::new(),
            saved: Vec::new(),
            tokens: Vec::new(),
        }
    }

    /// Takes in one field. Returns `None` if the field or its value is not supported.
    fn set(&mut self, field: &str, value: &Value) -> Option<()> {
        match field {
            "peft_type" if value == "LORA" => {}
            "bias" if value == "none" => {}
            "init_lora_weights" if leaves_base_unchanged(value) => {}
            "base_model_name_or_path" => self.base_model = Some(value.as_str()?.into()),
            "r" => self.rank.default = parse_count(value)?,
            "rank_pattern" => self.rank.overrides = parse_overrides(value, parse_count)?,
            "lora_alpha" => self.alpha.default = value.as_f64()?,
            "alpha_pattern" => self.alpha.overrides = parse_overrides(value, Value::as_f64)?,
            "lora_dropout" => self.dropout = parse_dropout(value)?,
            "use_dora" => self.is_dora = value.as_bool()?,
            "use_rslora" => self.is_rank_stabilized = value.as_bool()?,
            "target_modules" => self.targets = Modules::parse(value)?,
            "exclude_modules" => self.excluded = Modules::parse(value)?,
            "layers_to_transform" => self.layers = Some(parse_layers(value)?),
            _ => return None,
        }
        Some(())
    }

    /// Like [`set`](Self::set), for the fields about tables and experts.
    fn set_beyond_linear_layers(&mut self, field: &str, value: &Value) -> Option<()> {
        match (field, value) {
            ("target_parameters", _) => self.parameters = parse(value)?,
            ("modules_to_save", _) => self.saved = parse(value)?,
            ("trainable_token_indices", Value::Array(_)) => self.tokens = vec![(String::new(), parse(value)?)],
            ("trainable_token_indices", _) => self.tokens = parse::<BTreeMap<_, _>>(value)?.into_iter().collect(),
            _ => return None,
        }
        Some(())
    }

    /// Whether the config has the module trained whole.
    pub fn saves(&self, module: &str) -> bool {
        self.saved.iter().any(|name| module.ends_with(name))
    }

    /// The tokens whose rows are trained in the table at `module`, in the order of those rows.
    pub fn tokens(&self, module: &str) -> Option<&[u32]> {
        self.tokens.iter().find(|(name, _)| module.ends_with(name)).map(|(_, tokens)| tokens.as_slice())
    }

    /// Whether the config calls for an adapter on the bare parameter at `path`.
    pub fn targets_parameter(&self, path: &str) -> bool {
        self.parameters.iter().any(|name| ends_in_name(path, name))
    }

    pub fn rank(&self, module: &str) -> Result<usize, Error> {
        self.rank.get(module).map_err(|TooSlow| self.too_slow("rank_pattern", module))
    }

    pub fn alpha(&self, module: &str) -> Result<f64, Error> {
        self.alpha.get(module).map_err(|TooSlow| self.too_slow("alpha_pattern", module))
    }

    /// Whether the config calls for an adapter on `module`.
    pub fn targets(&self, module: &str) -> Result<bool, Error> {
        if self.targets_parameter(&format!("{module}.weight")) || self.targets_module(module)? {
            return Ok(true);
        }
        name_in_fused_model(module).map_or(Ok(false), |name| self.targets_module(&name))
    }

    fn targets_module(&self, module: &str) -> Result<bool, Error> {
        if !self.is_in_chosen_layers(module) {
            return Ok(false);
        }
        let is_target = self.targets.matches(module).map_err(|TooSlow| self.too_slow("target_modules", module))?;
        if !is_target {
            return Ok(false);
        }
        let is_excluded = self.excluded.matches(module).map_err(|TooSlow| self.too_slow("exclude_modules", module))?;
        Ok(!is_excluded)
    }

    /// Applies `layers_to_transform` as PEFT does: only to a list of names, and not to a module listed by its whole path.
    fn is_in_chosen_layers(&self, module: &str) -> bool {
        let Some(layers) = &self.layers else { return true };
        let Modules::Names(names) = &self.targets else { return true };
        if names.iter().any(|name| name == module) {
            return true;
        }
        let layer = module.split('.').find_map(|part| part.parse().ok());
        layer.is_some_and(|layer| layers.contains(&layer))
    }

    fn too_slow(&self, field: &str, module: &str) -> Error {
        self.error(field, format!("has a pattern that takes too long to match `{module}`"))
    }

    fn error(&self, field: &str, problem: String) -> Error {
        Error::Config { path: self.path.clone(), field: field.into(), problem }
    }
}

/// A setting that some modules have another value of.
#[derive(Debug)]
struct PerModule<T> {
    default: T,
    /// The first pattern that matches a module gives it its value.
    overrides: Vec<(Pattern, T)>,
}

impl<T: Copy> PerModule<T> {
    fn get(&self, module: &str) -> Result<T, TooSlow> {
        if self.overrides.is_empty() {
            return Ok(self.default);
        }
        let other_name = parameter_in_fused_model(module);
        for (pattern, value) in &self.overrides {
            for name in [module].into_iter().chain(other_name.as_deref()) {
                if pattern.matches(name)? {
                    return Ok(*value);
                }
            }
        }
        Ok(self.default)
    }
}

/// A set of modules, in one of the forms that `target_modules` and `exclude_modules` take.
#[derive(Debug)]
enum Modules {
    /// The modules whose paths end in one of these names.
    Names(Vec<String>),
    Pattern(Pattern),
    AllLinear,
}

impl Modules {
    fn parse(value: &Value) -> Option<Self> {
        match value {
            Value::String(pattern) if pattern.eq_ignore_ascii_case("all-linear") => Some(Self::AllLinear),
            Value::String(pattern) => Pattern::new(pattern).map(Self::Pattern),
            _ => parse(value).map(Self::Names),
        }
    }

    fn matches(&self, module: &str) -> Result<bool, TooSlow> {
        match self {
            Self::Names(names) => Ok(names.iter().any(|name| ends_in_name(module, name))),
            Self::Pattern(pattern) => pattern.matches(module),
            Self::AllLinear => Ok(module != "lm_head"),
        }
    }
}

/// Whether `name` is the whole path or all that follows one of its dots.
fn ends_in_name(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether `value` is one that PEFT writes for a feature that is not in use.
fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// The other initialisations, LoftQ's among them, rewrite the base whenever PEFT loads the adapter.
fn leaves_base_unchanged(initialisation: &Value) -> bool {
    matches!(initialisation.as_str(), None | Some("gaussian" | "eva" | "nora" | "orthogonal"))
}

fn parse<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(value).ok()
}

fn parse_count(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

fn parse_dropout(value: &Value) -> Option<f64> {
    let rate = value.as_f64()?;
    check_dropout(rate).ok()?;
    Some(rate)
}

/// Parses one layer's number, or a list of them.
fn parse_layers(value: &Value) -> Option<Vec<usize>> {
    match value {
        Value::Array(layers) => layers.iter().map(parse_count).collect(),
        layer => Some(vec![parse_count(layer)?]),
    }
}

/// Parses a map from patterns for the ends of modules' paths to values.
fn parse_overrides<T>(map: &Value, parse_value: impl Fn(&Value) -> Option<T>) -> Option<Vec<(Pattern, T)>> {
    let mut overrides = Vec::new();
    for (ending, value) in map.as_object()? {
        let pattern = Pattern::new(&format!(r"(.*\.)?({ending})"))?;
        overrides.push((pattern, parse_value(value)?));
    }
    Some(overrides)
}
