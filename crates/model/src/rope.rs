//! Rotary position settings, in the spellings of transformers 4 and 5.

use std::f64::consts::TAU;

use serde_json::{Map, Value, json};

use crate::Error;
use crate::config::Fields;

/// Rotary position embeddings: how a head is rotated at each position. Pair `j` is made of dimensions `j` and
/// `j + head_size / 2`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// The base of the frequencies.
    pub(crate) theta: f64,
    pub(crate) scaling: Scaling,
    head_size: usize,
}

/// How frequencies are lowered, so that a model can run more than the `original_positions` of its first training.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scaling {
    None,
    /// Every frequency is divided by `factor`.
    Linear {
        factor: f64,
    },
    /// A pair that turns fewer than `low` times in the original length is slowed by `factor`. One that turns more than
    /// `high` times is kept, and those between are blended.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_positions: f64,
    },
    /// Like `Llama3`, with `beta_slow` and `beta_fast` as the numbers of turns. The rotated vectors are also multiplied
    /// by `gain`, which follows from `factor` unless the config gives it.
    Yarn {
        factor: f64,
        beta_fast: f64,
        beta_slow: f64,
        original_positions: f64,
        gain: Option<f64>,
    },
}

/// Where a config keeps one set of rotary settings.
struct RopeFields<'a> {
    /// transformers 4's top-level field for the base.
    theta_field: &'static str,
    default_theta: f64,
    /// transformers 4's `rope_scaling`.
    old: Option<Fields<'a>>,
    /// transformers 5's `rope_parameters`, or its entry for one type of layer.
    new: Option<Fields<'a>>,
}

impl Rope {
    /// Reads the settings of a model whose layers all share them.
    pub(crate) fn read(config: Fields<'_>, head_size: usize) -> Result<Self, Error> {
        let old = config.object("rope_scaling")?;
        let new = config.object("rope_parameters")?;
        Self::from_fields(config, RopeFields { theta_field: "rope_theta", default_theta: 1e4, old, new }, head_size)
    }

    /// Reads Gemma's two settings: for the layers with full attention, and for those with a sliding window.
    pub(crate) fn read_by_layer_type(config: Fields<'_>, head_size: usize) -> Result<[Self; 2], Error> {
        let by_layer_type = config.object("rope_parameters")?;
        if let Some(entries) = by_layer_type
            && let Some(other) = entries.map.keys().find(|key| !key.ends_with("_attention"))
        {
            return Err(config.error("rope_parameters", format!("has `{other}`, but must have one entry a layer type")));
        }
        let entry = |layer_type| match by_layer_type {
            Some(entries) => entries.object(layer_type),
            None => Ok(None),
        };
        let full = RopeFields {
            theta_field: "rope_theta",
            default_theta: 1e6,
            old: config.object("rope_scaling")?,
            new: entry("full_attention")?,
        };
        let sliding = RopeFields {
            theta_field: "rope_local_base_freq",
            default_theta: 1e4,
            old: None,
            new: entry("sliding_attention")?,
        };
        Ok([Self::from_fields(config, full, head_size)?, Self::from_fields(config, sliding, head_size)?])
    }

    fn from_fields(config: Fields<'_>, fields: RopeFields<'_>, head_size: usize) -> Result<Self, Error> {
        config.only("partial_rotary_factor", json!(1.0))?;
        // The base may be given in three places, which must agree.
        let mut theta = config.positive(fields.theta_field)?;
        for object in [fields.old, fields.new].into_iter().flatten() {
            object.only("partial_rotary_factor", json!(1.0))?;
            let Some(own) = object.positive("rope_theta")? else { continue };
            if let Some(earlier) = theta
                && earlier != own
            {
                return Err(object.error("rope_theta", format!("is {own}, but elsewhere in the file {earlier}")));
            }
            theta = Some(own);
        }
        let scaling = match fields.old.or(fields.new) {
            Some(object) => Scaling::read(object, config)?,
            None => Scaling::None,
        };
        Ok(Self { theta: theta.unwrap_or(fields.default_theta), scaling, head_size })
    }

    /// The radians that each pair of a head is rotated by for each position.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.head_size / 2).map(|pair| (self.unscaled_frequency(pair) / self.divisor(pair)) as f32)
    }

    /// What the rotated vectors are multiplied by.
    pub fn gain(&self) -> f32 {
        match self.scaling {
            Scaling::Yarn { factor, gain, .. } => gain.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()) as f32,
            _ => 1.0,
        }
    }

    fn unscaled_frequency(&self, pair: usize) -> f64 {
        self.theta.powf(-2.0 * pair as f64 / self.head_size as f64)
    }

    /// What scaling divides a pair's frequency by.
    pub(crate) fn divisor(&self, pair: usize) -> f64 {
        // The divisor for a mix of the original frequency, in the share `kept`, and the one slowed by `factor`.
        let blend = |kept: f64, factor: f64| (kept + (1.0 - kept) / factor).recip();
        match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear { factor } => factor,
            Scaling::Llama3 { factor, low, high, original_positions } => {
                let turns = original_positions * self.unscaled_frequency(pair) / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                blend(kept, factor)
            }
            Scaling::Yarn { factor, beta_fast, beta_slow, original_positions, .. } => {
                let size = self.head_size as f64;
                let pair_that_turns = |turns: f64| size * (original_positions / (TAU * turns)).log(self.theta) / 2.0;
                let first = pair_that_turns(beta_fast).floor().max(0.0);
                let last = pair_that_turns(beta_slow).ceil().min(size - 1.0);
                let span = if last == first { 1e-3 } else { last - first };
                let slowed = ((pair as f64 - first) / span).clamp(0.0, 1.0);
                blend(1.0 - slowed, factor)
            }
        }
    }
}

impl Scaling {
    /// Reads the object `fields`, which is inside `config`.
    fn read(fields: Fields<'_>, config: Fields<'_>) -> Result<Self, Error> {
        let required = |field| fields.required(field, Fields::positive);
        let rope_type = fields.text("rope_type")?.or(fields.text("type")?);
        match rope_type.unwrap_or("default") {
            "default" => Ok(Self::None),
            "linear" => Ok(Self::Linear { factor: required("factor")? }),
            "llama3" => {
                let low = required("low_freq_factor")?;
                let high = required("high_freq_factor")?;
                if high <= low {
                    return Err(fields.error("high_freq_factor", "must be above `low_freq_factor`"));
                }
                let factor = required("factor")?;
                Ok(Self::Llama3 { factor, low, high, original_positions: original_positions(fields, config)? })
            }
            "yarn" => {
                fields.only("mscale", Value::Null)?;
                fields.only("mscale_all_dim", Value::Null)?;
                fields.only("truncate", json!(true))?;
                Ok(Self::Yarn {
                    factor: required("factor")?,
                    beta_fast: fields.positive("beta_fast")?.unwrap_or(32.0),
                    beta_slow: fields.positive("beta_slow")?.unwrap_or(1.0),
                    original_positions: original_positions(fields, config)?,
                    gain: fields.positive("attention_factor")?,
                })
            }
            other => {
                let problem = format!("is \"{other}\"; supported are default, linear, llama3 and yarn");
                Err(fields.error("rope_type", problem))
            }
        }
    }
}

/// The length that the model had before scaling, from the first place that transformers looks in.
fn original_positions(scaling: Fields<'_>, config: Fields<'_>) -> Result<f64, Error> {
    const FIELD: &str = "original_max_position_embeddings";
    let places = [config.positive(FIELD)?, scaling.positive(FIELD)?, config.positive("max_position_embeddings")?];
    places.into_iter().flatten().next().ok_or_else(|| scaling.error(FIELD, "is missing"))
}

/// Adds transformers 4's fields to a config that has only those of transformers 5. Without them, version 4 would
/// silently use its defaults.
pub(crate) fn add_old_spelling(config: &mut Map<String, Value>) {
    let new = match config.get("rope_parameters") {
        Some(new) if new.is_object() => new.clone(),
        _ => return,
    };
    let mut add = |field: &str, value: &Value| {
        let is_absent = config.get(field).is_none_or(Value::is_null);
        if is_absent && !value.is_null() {
            config.insert(field.into(), value.clone());
        }
    };
    let full = new.get("full_attention").unwrap_or(&new);
    add("rope_theta", &full["rope_theta"]);
    add("rope_local_base_freq", &new["sliding_attention"]["rope_theta"]);
    let rope_type = full["rope_type"].as_str().or(full["type"].as_str());
    if rope_type.is_some_and(|rope_type| rope_type != "default") {
        add("rope_scaling", full);
    }
}
