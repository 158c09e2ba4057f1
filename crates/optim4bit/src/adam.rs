use tightfit_quant_core::Random;

use crate::error::require;
use crate::format::Moment;
use crate::moment::Codec;
use crate::update::Step;
use crate::{Error, Settings, squared_norm};

/// Beyond this, a gradient's square could overflow the second moment.
const LARGEST_NORM: f64 = 1e19;

/// A parameter tensor of an [`Adam`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(usize);

/// AdamW. It owns the moments, and borrows weights and gradients for the length of a step.
#[derive(Clone, Debug)]
pub struct Adam {
    settings: Settings,
    parameters: Vec<Parameter>,
}

#[derive(Clone, Debug)]
struct Parameter {
    name: String,
    len: usize,
    steps: u64,
    codecs: [Codec; 2],
    state: [Vec<u8>; 2],
}

impl Adam {
    /// An optimizer with no parameters yet.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        settings.validate()?;
        Ok(Self { settings, parameters: Vec::new() })
    }

    /// Adds a tensor of `len` values, and allocates its [`Precision::footprint`](crate::Precision::footprint).
    pub fn add(&mut self, name: &str, len: usize) -> Result<Handle, Error> {
        if self.handle(name).is_some() {
            return Err(Error::Duplicate { parameter: name.into() });
        }
        self.settings.precision.footprint(len)?;
        let [first, second] = self.settings.precision.formats(len);
        let codecs = [Codec { format: first, moment: Moment::First }, Codec { format: second, moment: Moment::Second }];
        let state = codecs.map(|codec| vec![0; codec.format.bytes(codec.moment, len)]);
        self.parameters.push(Parameter { name: name.into(), len, steps: 0, codecs, state });
        Ok(Handle(self.parameters.len() - 1))
    }

    /// The parameter called `name`.
    pub fn handle(&self, name: &str) -> Option<Handle> {
        self.parameters.iter().position(|parameter| parameter.name == name).map(Handle)
    }

    /// Changes the learning rate for later steps.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<(), Error> {
        self.settings.with_learning_rate(learning_rate).validate()?;
        self.settings.learning_rate = learning_rate;
        Ok(())
    }

    /// The size of all moments, from their buffers.
    pub fn state_bytes(&self) -> usize {
        self.parameters.iter().flat_map(|parameter| &parameter.state).map(Vec::len).sum()
    }

    /// Updates one tensor, with its gradient multiplied by `gradient_scale`, such as a
    /// [`clip_factor`](crate::clip_factor). On an error nothing changes.
    pub fn step_tensor(
        &mut self,
        handle: Handle,
        weights: &mut [f32],
        gradient: &[f32],
        gradient_scale: f32,
    ) -> Result<(), Error> {
        require(gradient_scale.is_finite(), "the gradient's scale", gradient_scale, "finite")?;
        let unknown = || Error::Unknown { what: format!("parameter number {}", handle.0) };
        let parameter = self.parameters.get_mut(handle.0).ok_or_else(unknown)?;
        let norm = parameter.checked_squared_norm(weights.len(), gradient)?.sqrt() * f64::from(gradient_scale.abs());
        if norm > LARGEST_NORM {
            return Err(Error::Overflow { parameter: parameter.name.clone(), norm });
        }
        parameter.steps += 1;
        let random = Random::new(self.settings.seed).named(&parameter.name);
        let step = Step::new(&self.settings, parameter.steps, gradient_scale, random);
        step.apply(parameter.codecs, &mut parameter.state, weights, gradient);
        Ok(())
    }
}

impl Parameter {
    fn checked_squared_norm(&self, weights: usize, gradient: &[f32]) -> Result<f64, Error> {
        if (weights, gradient.len()) != (self.len, self.len) {
            return Err(Error::Length {
                parameter: self.name.clone(),
                expected: self.len,
                weights,
                gradient: gradient.len(),
            });
        }
        let sum = squared_norm(gradient);
        match (!sum.is_finite()).then(|| gradient.iter().position(|value| !value.is_finite())).flatten() {
            Some(position) => {
                Err(Error::NotFinite { parameter: self.name.clone(), position, value: gradient[position] })
            }
            None => Ok(sum),
        }
    }
}
