//! One tensor's state.

use serde::{Deserialize, Serialize};
use tightfit_quant_core::Random;

use crate::error::require;
use crate::format::{Formats, SPAN, span_bytes};
use crate::statistics::sum_of_squares;
use crate::update::{Step, can_widen};
use crate::values::Values;
use crate::{Error, Settings, Statistics, adaptive};

/// Beyond this, a gradient's square could overflow the second moment.
pub const LARGEST_NORM: f64 = 1e19;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Parameter {
    pub name: String,
    pub len: usize,
    pub group: usize,
    pub steps: u64,
    /// What the state is in now. The room for each span is that of the group's precision.
    pub formats: Formats,
    pub statistics: Option<Statistics>,
    #[serde(skip)]
    pub state: Vec<u8>,
}

impl Parameter {
    pub fn new(name: &str, len: usize, group: usize, settings: &Settings) -> Result<Self, Error> {
        let formats = settings.precision.formats(len);
        let bytes = settings.precision.footprint(len)?;
        let state =
            bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::OutOfMemory { parameter: name.into(), bytes })?;
        Ok(Self { name: name.into(), len, group, steps: 0, formats, statistics: None, state })
    }

    pub fn reset(&mut self, settings: &Settings) {
        (self.steps, self.formats, self.statistics) = (0, settings.precision.formats(self.len), None);
        self.state.fill(0);
    }

    /// Whether `formats` fit in the room that this tensor has, in its whole spans and in its last.
    pub fn has_room_for(&self, formats: Formats, settings: &Settings) -> bool {
        let room = settings.precision.formats(self.len);
        [self.len.min(SPAN), self.len % SPAN].into_iter().all(|len| span_bytes(formats, len) <= span_bytes(room, len))
    }

    pub fn check_lengths(&self, weights: usize, gradient: usize) -> Result<(), Error> {
        if (weights, gradient) == (self.len, self.len) {
            return Ok(());
        }
        Err(Error::Length { parameter: self.name.clone(), expected: self.len, weights, gradient })
    }

    /// The gradient's norm, once the lengths are known to be right and its values finite.
    pub fn checked_norm(&self, weights: usize, gradient: Values<&[u8]>) -> Result<f64, Error> {
        self.check_lengths(weights, gradient.len())?;
        let sum = sum_of_squares(gradient);
        match (!sum.is_finite()).then(|| gradient.iter().enumerate().find(|(_, value)| !value.is_finite())).flatten() {
            Some((position, value)) => Err(Error::NotFinite { parameter: self.name.clone(), position, value }),
            None => Ok(sum.sqrt()),
        }
    }

    pub fn check_size(&self, norm: f64, gradient_scale: f32) -> Result<(), Error> {
        let needed = "finite. `clip_factor` gives NaN unless its limit is above 0";
        require(gradient_scale.is_finite(), "the gradient's scale", gradient_scale, needed)?;
        let norm = norm * f64::from(gradient_scale.abs());
        if norm <= LARGEST_NORM { Ok(()) } else { Err(Error::Overflow { parameter: self.name.clone(), norm }) }
    }

    /// `norm` is the unscaled gradient's.
    pub fn step(
        &mut self,
        settings: &Settings,
        weights: &mut Values<&mut [u8]>,
        (gradient, norm): (Values<&[u8]>, f64),
        gradient_scale: f32,
    ) {
        let old = self.formats;
        if let Some(rate) = settings.statistics_rate() {
            let newest = Statistics::with_norm(gradient, norm);
            // An all-zero gradient, such as LoRA's first for A, says nothing of the shape of those to come.
            let average = self
                .statistics
                .filter(|average| average.norm > 0.0)
                .map_or(newest, |average| average.blend(newest, rate));
            self.statistics = Some(average);
            let chosen = adaptive::choose(old, average.kurtosis);
            if settings.precision.adapts(self.len) && self.has_room_for(chosen, settings) && can_widen(chosen, self.len)
            {
                self.formats = chosen;
            }
        }
        self.steps = self.steps.saturating_add(1);
        let step = Step::new(settings, self.steps, gradient_scale, Random::new(settings.seed).named(&self.name));
        let pitch = self.pitch(settings);
        step.apply([old, self.formats], (&mut self.state, pitch), weights, gradient);
    }

    /// Bytes from one span's state to the next.
    pub fn pitch(&self, settings: &Settings) -> usize {
        span_bytes(settings.precision.formats(self.len), SPAN)
    }
}
