//! Rotary position settings, in the spellings of transformers 4 and 5.

use std::f64::consts::TAU;

use serde_json::{Map, Value, json};

use crate::Error;
use crate::config::Fields;

/// How a head is turned at each position. Pair `j` is dimensions `j` and `j + head_size / 2`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub(crate) theta: f64,
    pub(crate) scaling: Scaling,
    head_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, low: f64, high: f64, original_positions: f64 },
    Yarn { factor: f64, turns: [f64; 2], original_positions: f64, gain: Option<f64> },
}

impl Rope {
    pub(crate) fn read(config: Fields<'_>, head_size: usize) -> Result<Self, Error> {
        let objects = [config.object("rope_scaling")?, config.object("rope_parameters")?];
        Self::from_fields(config, ("rope_theta", 10_000.0), objects, head_size)
    }

    /// Gemma's settings: for layers that see everything, and for those with a window.
    pub(crate) fn read_by_layer_type(config: Fields<'_>, head_size: usize) -> Result<[Self; 2], Error> {
        let new = config.object("rope_parameters")?;
        if let Some(other) = new.and_then(|new| new.map.keys().find(|key| !key.ends_with("_attention"))) {
            return Err(config.error("rope_parameters", format!("has `{other}`, but must have one entry a layer type")));
        }
        let of_type = |name| new.map_or(Ok(None), |new| new.object(name));
        let full = [config.object("rope_scaling")?, of_type("full_attention")?];
        Ok([
            Self::from_fields(config, ("rope_theta", 1e6), full, head_size)?,
            Self::from_fields(config, ("rope_local_base_freq", 1e4), [None, of_type("sliding_attention")?], head_size)?,
        ])
    }

    /// `objects` are the old spelling and the new.
    fn from_fields(
        config: Fields<'_>,
        (field, default): (&str, f64),
        objects: [Option<Fields<'_>>; 2],
        head_size: usize,
    ) -> Result<Self, Error> {
        config.only("partial_rotary_factor", json!(1.0))?;
        let mut theta = config.positive(field)?;
        for fields in objects.into_iter().flatten() {
            fields.only("partial_rotary_factor", json!(1.0))?;
            match (theta, fields.positive("rope_theta")?) {
                (Some(first), Some(second)) if first != second => {
                    return Err(fields.error("rope_theta", format!("is {second}, but elsewhere in the file {first}")));
                }
                (_, found) => theta = theta.or(found),
            }
        }
        let scaling = objects[0].or(objects[1]).map_or(Ok(Scaling::None), |fields| Scaling::read(fields, config))?;
        Ok(Self { theta: theta.unwrap_or(default), scaling, head_size })
    }

    /// Radians per position for each pair of a head.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.head_size / 2).map(|pair| (self.unscaled(pair) / self.slowing(pair)) as f32)
    }

    /// What the turned vectors are multiplied by.
    pub fn gain(&self) -> f32 {
        match self.scaling {
            Scaling::Yarn { factor, gain, .. } => gain.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()) as f32,
            _ => 1.0,
        }
    }

    fn unscaled(&self, pair: usize) -> f64 {
        self.theta.powf(-2.0 * pair as f64 / self.head_size as f64)
    }

    /// What scaling divides a pair's frequency by.
    pub(crate) fn slowing(&self, pair: usize) -> f64 {
        let blend = |kept: f64, factor: f64| (kept + (1.0 - kept) / factor).recip();
        match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear { factor } => factor,
            Scaling::Llama3 { factor, low, high, original_positions } => {
                blend(((original_positions * self.unscaled(pair) / TAU - low) / (high - low)).clamp(0.0, 1.0), factor)
            }
            Scaling::Yarn { factor, turns, original_positions, .. } => {
                let size = self.head_size as f64;
                let [fast, slow] = turns.map(|turns| size * (original_positions / (TAU * turns)).log(self.theta) / 2.0);
                let (first, last) = (fast.floor().max(0.0), slow.ceil().min(size - 1.0));
                let span = if last == first { 1e-3 } else { last - first };
                blend(1.0 - ((pair as f64 - first) / span).clamp(0.0, 1.0), factor)
            }
        }
    }
}

/// Adds transformers 4's spelling to a config that has only 5's, which 4 would take for the defaults.
pub(crate) fn add_old_spelling(config: &mut Map<String, Value>) {
    let Some(new) = config.get("rope_parameters").filter(|new| new.is_object()).cloned() else { return };
    let full = new.get("full_attention").unwrap_or(&new);
    let is_scaled = full["rope_type"].as_str().or(full["type"].as_str()).is_some_and(|kind| kind != "default");
    let old = [
        ("rope_theta", &full["rope_theta"]),
        ("rope_local_base_freq", &new["sliding_attention"]["rope_theta"]),
        ("rope_scaling", if is_scaled { full } else { &Value::Null }),
    ];
    for (field, value) in old {
        if !value.is_null() && config.get(field).is_none_or(Value::is_null) {
            config.insert(field.into(), value.clone());
        }
    }
}

impl Scaling {
    fn read(fields: Fields<'_>, config: Fields<'_>) -> Result<Self, Error> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let number = |field| fields.required(field, Fields::positive);
        let original_positions = || {
            let found = config.positive(ORIGINAL)?.or(fields.positive(ORIGINAL)?);
            found.or(config.positive("max_position_embeddings")?).ok_or_else(|| fields.error(ORIGINAL, "is missing"))
        };
        match fields.text("rope_type")?.or(fields.text("type")?).unwrap_or("default") {
            "default" => Ok(Self::None),
            "linear" => Ok(Self::Linear { factor: number("factor")? }),
            "llama3" => {
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                if high <= low {
                    return Err(fields.error("high_freq_factor", "must be above `low_freq_factor`"));
                }
                Ok(Self::Llama3 { factor: number("factor")?, low, high, original_positions: original_positions()? })
            }
            "yarn" => {
                ["mscale", "mscale_all_dim"].iter().try_for_each(|field| fields.only(field, Value::Null))?;
                fields.only("truncate", json!(true))?;
                Ok(Self::Yarn {
                    factor: number("factor")?,
                    turns: [
                        fields.positive("beta_fast")?.unwrap_or(32.0),
                        fields.positive("beta_slow")?.unwrap_or(1.0),
                    ],
                    original_positions: original_positions()?,
                    gain: fields.positive("attention_factor")?,
                })
            }
            other => {
                Err(fields
                    .error("rope_type", format!("is \"{other}\"; supported are default, linear, llama3 and yarn")))
            }
        }
    }
}
