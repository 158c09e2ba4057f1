//! Rotary position settings, in the spellings of transformers 4 and 5.

use std::f64::consts::TAU;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::Error;
use crate::config::Fields;
use crate::family::Rotary;

/// Rotary position embeddings: how the first `size` values of a head are rotated at each position. Pair `j` is made of
/// dimensions `j` and `j + size / 2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The base of the frequencies.
    pub(crate) theta: f64,
    pub(crate) scaling: Scaling,
    size: usize,
    pub(crate) growth: Option<Growth>,
}

/// The rotated vectors are multiplied by `1 + beta · ln(1 + n)`, where `n` whole periods come before their position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Growth {
    pub beta: f64,
    pub period: usize,
}

/// How frequencies are lowered, so that a model can run more than the `original_positions` of its first training.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scaling {
    None,
    /// Every frequency is divided by `factor`.
    Linear {
        factor: f64,
    },
    /// Like `Linear`, but only the first `turned` pairs are turned at all.
    Proportional {
        turned: usize,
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
    /// Each pair's frequency is divided by its `short` factor, and the rotated vectors are multiplied by `gain`.
    ///
    /// In a longer row than the original, transformers takes the `long` factors at every position. A token's result would
    /// then depend on those after it, and on the other rows of its batch, so such rows are not run.
    Long {
        short: Arc<[f64]>,
        long: Arc<[f64]>,
        original_positions: usize,
        gain: f64,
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
    /// Reads a model's settings, and those of its layers with a sliding window if the family has them apart.
    pub(crate) fn read(
        rotary: Rotary,
        config: Fields<'_>,
        head_sizes: [usize; 2],
    ) -> Result<(Self, Option<Self>), Error> {
        let [head_size, window_head_size] = head_sizes;
        let read = |fields| Self::from_fields(rotary, config, fields, head_size);
        let old = config.object("rope_scaling")?;
        let by_layer_type = config.object("rope_parameters")?;
        let shared = RopeFields { theta_field: "rope_theta", default_theta: rotary.base, old, new: by_layer_type };
        let Some(window_base) = rotary.window_base else { return Ok((read(shared)?, None)) };
        if let Some(entries) = by_layer_type
            && let Some(other) = entries.map.keys().find(|key| !key.ends_with("_attention"))
        {
            return Err(config.error("rope_parameters", format!("has `{other}`, but must have one entry a layer type")));
        }
        let entry = |layer_type| match by_layer_type {
            Some(entries) => entries.object(layer_type),
            None => Ok(None),
        };
        let full = RopeFields { new: entry("full_attention")?, ..shared };
        let new = entry("sliding_attention")?;
        let sliding = RopeFields { theta_field: "rope_local_base_freq", default_theta: window_base, old: None, new };
        Ok((read(full)?, Some(Self::from_fields(rotary, config, sliding, window_head_size)?)))
    }

    fn from_fields(
        rotary: Rotary,
        config: Fields<'_>,
        fields: RopeFields<'_>,
        head_size: usize,
    ) -> Result<Self, Error> {
        let is_proportional = fields.new.is_some_and(|object| object.get("rope_type") == Some(&json!("proportional")));
        let places = [fields.old, fields.new, Some(config)];
        let size = if is_proportional { head_size } else { rotated_size(rotary, places, head_size)? };
        if size == 0 || !size.is_multiple_of(2) {
            let problem =
                format!("is {head_size}, but rotary positions need an even size, and would turn {size} of it");
            return Err(config.error("head_dim", problem));
        }
        // The base may be given in three places, which must agree.
        let mut theta = config.positive(fields.theta_field)?;
        for object in [fields.old, fields.new].into_iter().flatten() {
            let Some(own) = object.positive("rope_theta")? else { continue };
            if let Some(earlier) = theta
                && earlier != own
            {
                return Err(object.error("rope_theta", format!("is {own}, but elsewhere in the file {earlier}")));
            }
            theta = Some(own);
        }
        let scaling = match fields.old.or(fields.new) {
            Some(object) => Scaling::read(rotary, object, config, size / 2)?,
            None => Scaling::None,
        };
        Ok(Self { theta: theta.unwrap_or(fields.default_theta), scaling, size, growth: None })
    }

    pub(crate) fn with_growth(self, beta: f64, period: usize) -> Self {
        Self { growth: Some(Growth { beta, period }), ..self }
    }

    /// The number of values at the start of a head that it turns.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The most positions that it holds for.
    pub(crate) fn position_limit(&self) -> Option<usize> {
        match &self.scaling {
            Scaling::Long { short, long, original_positions, .. } if short != long => Some(*original_positions),
            _ => None,
        }
    }

    /// The radians that each pair of a head is rotated by for each position.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.size / 2).map(|pair| (self.unscaled_frequency(pair) / self.divisor(pair)) as f32)
    }

    /// What the rotated vectors at a position are multiplied by.
    pub fn gain(&self, position: usize) -> f32 {
        let of_scaling = match self.scaling {
            Scaling::Yarn { factor, gain, .. } => gain.unwrap_or(yarn_gain(factor, 1.0)),
            Scaling::Long { gain, .. } => gain,
            _ => 1.0,
        };
        let of_growth =
            self.growth.map_or(1.0, |Growth { beta, period }| 1.0 + beta * ((position / period) as f64).ln_1p());
        (of_scaling * of_growth) as f32
    }

    fn unscaled_frequency(&self, pair: usize) -> f64 {
        self.theta.powf(-2.0 * pair as f64 / self.size as f64)
    }

    /// What scaling divides a pair's frequency by.
    pub(crate) fn divisor(&self, pair: usize) -> f64 {
        // The divisor for a mix of the original frequency, in the share `kept`, and the one slowed by `factor`.
        let blend = |kept: f64, factor: f64| (kept + (1.0 - kept) / factor).recip();
        match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear { factor } => factor,
            Scaling::Proportional { turned, factor } => {
                if pair < turned {
                    factor
                } else {
                    f64::INFINITY
                }
            }
            Scaling::Long { ref short, .. } => short[pair],
            Scaling::Llama3 { factor, low, high, original_positions } => {
                let turns = original_positions * self.unscaled_frequency(pair) / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                blend(kept, factor)
            }
            Scaling::Yarn { factor, beta_fast, beta_slow, original_positions, .. } => {
                let size = self.size as f64;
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

/// How much of a head is turned, by the first of these `places` that says.
fn rotated_size(rotary: Rotary, places: [Option<Fields<'_>>; 3], head_size: usize) -> Result<usize, Error> {
    const FIELD: &str = "partial_rotary_factor";
    for place in places.into_iter().flatten() {
        match place.positive(FIELD)? {
            Some(_) if rotary.share.is_none() => place.only(FIELD, json!(1.0))?,
            Some(share) if share > 1.0 => return Err(place.error(FIELD, format!("is {share}, but must be at most 1"))),
            Some(share) => return Ok((head_size as f64 * share) as usize),
            None => {}
        }
    }
    Ok((head_size as f64 * rotary.share.unwrap_or(1.0)) as usize)
}

pub(crate) fn yarn_gain(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

impl Scaling {
    /// Reads the object `fields`, which is inside `config`, for a head with this many `pairs`.
    fn read(rotary: Rotary, fields: Fields<'_>, config: Fields<'_>, pairs: usize) -> Result<Self, Error> {
        let required = |field| fields.required(field, Fields::positive);
        let rope_type = fields.text("rope_type")?.or(fields.text("type")?);
        match rope_type.unwrap_or("default") {
            "default" => Ok(Self::None),
            "linear" => Ok(Self::Linear { factor: required("factor")? }),
            "proportional" => {
                let share = fields.positive("partial_rotary_factor")?.unwrap_or(1.0);
                Ok(Self::Proportional {
                    turned: (share * pairs as f64) as usize,
                    factor: fields.positive("factor")?.unwrap_or(1.0),
                })
            }
            "llama3" => {
                let low = required("low_freq_factor")?;
                let high = required("high_freq_factor")?;
                if high <= low {
                    return Err(fields.error("high_freq_factor", "must be above `low_freq_factor`"));
                }
                let factor = required("factor")?;
                Ok(Self::Llama3 { factor, low, high, original_positions: original_positions(fields, config)? })
            }
            "longrope" => Self::read_long(fields, config, pairs),
            "yarn" | "su" if rotary.has_only_longrope => Self::read_long(fields, config, pairs),
            "yarn" => {
                fields.only("truncate", json!(true))?;
                let factor = required("factor")?;
                let weights = fields.positive("mscale")?.zip(fields.positive("mscale_all_dim")?);
                let weighted_gain = weights.map(|(own, of_all)| yarn_gain(factor, own) / yarn_gain(factor, of_all));
                Ok(Self::Yarn {
                    factor,
                    beta_fast: fields.positive("beta_fast")?.unwrap_or(32.0),
                    beta_slow: fields.positive("beta_slow")?.unwrap_or(1.0),
                    original_positions: original_positions(fields, config)?,
                    gain: fields.positive("attention_factor")?.or(weighted_gain),
                })
            }
            other => {
                let problem =
                    format!("is \"{other}\"; supported are default, linear, llama3, longrope, proportional and yarn");
                Err(fields.error("rope_type", problem))
            }
        }
    }

    fn read_long(fields: Fields<'_>, config: Fields<'_>, pairs: usize) -> Result<Self, Error> {
        let factors = |field| {
            let list = fields.get(field).and_then(Value::as_array).filter(|list| list.len() == pairs);
            let positive = |value: &Value| value.as_f64().filter(|&factor| (factor as f32).is_normal() && factor > 0.0);
            let factors: Option<Arc<[f64]>> = list.and_then(|list| list.iter().map(positive).collect());
            factors.ok_or_else(|| fields.error(field, format!("must be a list of {pairs} positive numbers")))
        };
        let original = original_positions(fields, config)?.max(2.0);
        let factor = match fields.positive("factor")? {
            Some(factor) => factor,
            None => config.required("max_position_embeddings", Fields::positive)? / original,
        };
        Ok(Self::Long {
            short: factors("short_factor")?,
            long: factors("long_factor")?,
            original_positions: original as usize,
            gain: fields.positive("attention_factor")?.unwrap_or((1.0 + factor.max(1.0).ln() / original.ln()).sqrt()),
        })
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
        // Only families that version 4 lacks have proportional scaling.
        Some(new) if new.is_object() && new["full_attention"]["rope_type"] != "proportional" => new.clone(),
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
    add("partial_rotary_factor", &full["partial_rotary_factor"]);
    add("rope_local_base_freq", &new["sliding_attention"]["rope_theta"]);
    let rope_type = full["rope_type"].as_str().or(full["type"].as_str());
    if rope_type.is_some_and(|rope_type| rope_type != "default") {
        add("rope_scaling", full);
    }
}
