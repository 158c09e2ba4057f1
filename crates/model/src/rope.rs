//! Rotary position settings, in the spellings of transformers 4 and 5.

use std::f64::consts::TAU;

use serde_json::json;

use crate::Error;
use crate::config::Fields;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rope {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, low: f64, high: f64, original_positions: f64 },
}

impl Rope {
    pub fn read(config: Fields<'_>) -> Result<Self, Error> {
        let (old, new) = (config.object("rope_scaling")?, config.object("rope_parameters")?);
        let mut theta = None;
        for fields in [Some(config), old, new].into_iter().flatten() {
            fields.only("partial_rotary_factor", json!(1.0))?;
            match (theta, fields.positive("rope_theta")?) {
                (Some(first), Some(second)) if first != second => {
                    return Err(fields.error("rope_theta", format!("is {second}, but elsewhere in the file {first}")));
                }
                (_, found) => theta = theta.or(found),
            }
        }
        let scaling = old.or(new).map_or(Ok(Scaling::None), Scaling::read)?;
        Ok(Self { theta: theta.unwrap_or(10_000.0), scaling })
    }

    /// Radians per position for pair `index` of a head.
    pub fn frequency(&self, index: usize, head_size: usize) -> f32 {
        let frequency = self.theta.powf(-2.0 * index as f64 / head_size as f64);
        (match self.scaling {
            Scaling::None => frequency,
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Llama3 { factor, low, high, original_positions } => {
                let kept = ((original_positions * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }) as f32
    }
}

impl Scaling {
    fn read(fields: Fields<'_>) -> Result<Self, Error> {
        let number = |field| fields.required(field, Fields::positive);
        match fields.text("rope_type")?.or(fields.text("type")?).unwrap_or("default") {
            "default" => Ok(Self::None),
            "linear" => Ok(Self::Linear { factor: number("factor")? }),
            "llama3" => {
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                if high <= low {
                    return Err(fields.error("high_freq_factor", "must be above `low_freq_factor`"));
                }
                let original_positions = number("original_max_position_embeddings")?;
                Ok(Self::Llama3 { factor: number("factor")?, low, high, original_positions })
            }
            other => {
                Err(fields.error("rope_type", format!("is \"{other}\"; supported are default, linear and llama3")))
            }
        }
    }
}
