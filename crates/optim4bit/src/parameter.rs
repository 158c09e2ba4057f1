//! One tensor's state.

use serde::{Deserialize, Serialize};
use tightfit_quant_core::Random;

use crate::error::require;
use crate::format::{Formats, SPAN};
use crate::statistics::sum_of_squares;
use crate::update::{State, Step};
use crate::values::Values;
use crate::{Error, Settings, Statistics, adaptive, span};

/// The largest norm that a gradient may have. Beyond it, the gradient's square could overflow the second moment.
pub const LARGEST_NORM: f64 = 1e19;

/// What the optimizer knows about one tensor. A state file holds all but `state` as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Parameter {
    pub name: String,
    pub len: usize,
    /// The index of its group.
    pub group: usize,
    pub steps: u64,
    /// The formats that the moments are in now. The adaptive mode changes them, but each span keeps the room that the
    /// group's precision gave it.
    pub formats: Formats,
    pub statistics: Option<Statistics>,
    /// The encoded moments, one [span] after another.
    #[serde(skip)]
    pub state: Vec<u8>,
}

impl Parameter {
    pub fn new(name: &str, len: usize, group: usize, settings: &Settings) -> Result<Self, Error> {
        let formats = settings.precision.formats_for(len);
        let bytes = settings.precision.footprint(len)?;
        let state =
            bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::OutOfMemory { parameter: name.into(), bytes })?;
        Ok(Self { name: name.into(), len, group, steps: 0, formats, statistics: None, state })
    }

    pub fn reset(&mut self, settings: &Settings) {
        self.steps = 0;
        self.formats = settings.precision.formats_for(self.len);
        self.statistics = None;
        self.state.fill(0);
    }

    /// The number of bytes from one span of the state to the next.
    pub fn stride(&self, settings: &Settings) -> usize {
        settings.precision.formats_for(self.len).span_bytes(SPAN)
    }

    /// Whether `formats` fit in the room that this tensor has, in its whole spans and in its last.
    pub fn has_room_for(&self, formats: Formats, settings: &Settings) -> bool {
        let allocated = settings.precision.formats_for(self.len);
        let fits = |len| formats.span_bytes(len) <= allocated.span_bytes(len);
        fits(self.len.min(SPAN)) && fits(self.len % SPAN)
    }

    pub fn check_lengths(&self, weights: usize, gradient: usize) -> Result<(), Error> {
        if weights != self.len || gradient != self.len {
            return Err(Error::Length { parameter: self.name.clone(), expected: self.len, weights, gradient });
        }
        Ok(())
    }

    /// Checks that the lengths are right and the gradient is finite, and returns the gradient's norm.
    pub fn checked_norm(&self, weights_len: usize, gradient: Values<&[u8]>) -> Result<f64, Error> {
        self.check_lengths(weights_len, gradient.len())?;
        let sum = sum_of_squares(gradient);
        if !sum.is_finite()
            && let Some((position, value)) = gradient.iter().enumerate().find(|(_, value)| !value.is_finite())
        {
            return Err(Error::NotFinite { parameter: self.name.clone(), position, value });
        }
        Ok(sum.sqrt())
    }

    /// Checks that a gradient of this `norm` is not too large once it is scaled.
    pub fn check_scaled_norm(&self, norm: f64, gradient_scale: f32) -> Result<(), Error> {
        let needed = "finite. `clip_factor` gives NaN unless its limit is above 0";
        require(gradient_scale.is_finite(), "the gradient's scale", gradient_scale, needed)?;
        let norm = norm * f64::from(gradient_scale.abs());
        if norm <= LARGEST_NORM { Ok(()) } else { Err(Error::Overflow { parameter: self.name.clone(), norm }) }
    }

    /// Takes a step with a gradient that has passed the checks above. `norm` is that of the unscaled gradient.
    pub fn step(
        &mut self,
        settings: &Settings,
        weights: &mut Values<&mut [u8]>,
        gradient: Values<&[u8]>,
        norm: f64,
        gradient_scale: f32,
    ) {
        let old_formats = self.formats;
        if let Some(rate) = settings.statistics_rate() {
            let average = self.update_statistics(Statistics::with_norm(gradient, norm), rate);
            if settings.precision.adapts(self.len) {
                self.adapt_formats(average.kurtosis, settings);
            }
        }
        let step = self.count_step(settings, gradient_scale);
        let stride = self.stride(settings);
        let state = State { bytes: &mut self.state, stride, old_formats, new_formats: self.formats };
        step.apply(state, weights, gradient);
    }

    /// Counts one more step, and returns its constants.
    pub fn count_step(&mut self, settings: &Settings, gradient_scale: f32) -> Step {
        self.steps = self.steps.saturating_add(1);
        Step::new(settings, self.steps, gradient_scale, Random::new(settings.seed).named(&self.name))
    }

    /// Blends `newest` into the moving average, and returns the new average.
    fn update_statistics(&mut self, newest: Statistics, rate: f64) -> Statistics {
        let average = match self.statistics {
            Some(average) if average.norm > 0.0 => average.blend(newest, rate),
            // An all-zero gradient, such as LoRA's first for A, says nothing about those to come.
            _ => newest,
        };
        self.statistics = Some(average);
        average
    }

    /// Changes to the formats that suit gradients of this `kurtosis`, if they fit.
    fn adapt_formats(&mut self, kurtosis: f64, settings: &Settings) {
        let chosen = adaptive::choose(self.formats, kurtosis);
        if self.has_room_for(chosen, settings) && span::can_widen(chosen, self.len) {
            self.formats = chosen;
        }
    }
}
