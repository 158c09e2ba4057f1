//! The optimizer: its groups, its parameters and its steps.

use std::collections::BTreeMap;

use crate::error::require;
use crate::identity::Owner;
use crate::parameter::Parameter;
use crate::values::Values;
use crate::{Element, Error, Group, Handle, MomentFormat, Settings, Statistics, clip_factor};

/// A parameter's [`Handle`] or name.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a>(HandleOrName<'a>);

#[derive(Clone, Copy, Debug)]
enum HandleOrName<'a> {
    Handle(Handle),
    Name(&'a str),
}

impl From<Handle> for Key<'_> {
    fn from(handle: Handle) -> Self {
        Self(HandleOrName::Handle(handle))
    }
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for Key<'a> {
    fn from(name: &'a T) -> Self {
        Self(HandleOrName::Name(name.as_ref()))
    }
}

/// One tensor's part in a [step](Adam::step).
#[derive(Debug)]
pub struct Update<'a> {
    key: Key<'a>,
    weights: Values<&'a mut [u8]>,
    gradient: Values<&'a [u8]>,
    /// The gradient's norm, which a step keeps here between its checks and its updates.
    norm: f64,
}

impl<'a> Update<'a> {
    /// Borrows a parameter's weights and gradient.
    pub fn new(key: impl Into<Key<'a>>, weights: &'a mut [impl Element], gradient: &'a [impl Element]) -> Self {
        Self { key: key.into(), weights: Values::new_mut(weights), gradient: Values::new(gradient), norm: 0.0 }
    }
}

/// Adam or AdamW. It owns the moments, and borrows weights and gradients for the length of a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Adam {
    pub(crate) groups: Vec<Settings>,
    pub(crate) parameters: Vec<Parameter>,
    /// Each parameter's index in `parameters`.
    pub(crate) by_name: BTreeMap<String, usize>,
    owner: Owner,
    /// A step marks its parameters here, to find one that comes twice without allocating.
    seen: Vec<bool>,
}

impl Adam {
    /// An optimizer with no parameters yet.
    ///
    /// # Errors
    /// If a setting is out of its range.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        let mut adam = Self::without_groups(Owner::unique());
        adam.add_group(settings)?;
        Ok(adam)
    }

    pub(crate) fn without_groups(owner: Owner) -> Self {
        Self { groups: Vec::new(), parameters: Vec::new(), by_name: BTreeMap::new(), owner, seen: Vec::new() }
    }

    /// Starts a group with settings of its own.
    ///
    /// # Errors
    /// If a setting is out of its range.
    pub fn add_group(&mut self, settings: Settings) -> Result<Group, Error> {
        settings.validate()?;
        self.groups.push(settings);
        Ok(Group::new(self.owner, self.groups.len() - 1))
    }

    /// Adds a tensor of `len` values to the first group.
    ///
    /// # Errors
    /// If the name is taken, or there is not enough memory.
    pub fn add(&mut self, name: &str, len: usize) -> Result<Handle, Error> {
        self.add_to(Group::FIRST, name, len)
    }

    /// Adds a tensor of `len` values, and allocates its [`Precision::footprint`](crate::Precision::footprint).
    ///
    /// # Errors
    /// If the group is not this optimizer's, the name is taken, or there is not enough memory.
    pub fn add_to(&mut self, group: Group, name: &str, len: usize) -> Result<Handle, Error> {
        let settings = self.settings(group)?;
        self.insert(Parameter::new(name, len, group.index, &settings)?)
    }

    pub(crate) fn insert(&mut self, parameter: Parameter) -> Result<Handle, Error> {
        if self.by_name.contains_key(&parameter.name) {
            return Err(Error::Duplicate { parameter: parameter.name });
        }
        self.by_name.insert(parameter.name.clone(), self.parameters.len());
        self.parameters.push(parameter);
        self.seen.push(false);
        Ok(self.handle_at(self.parameters.len() - 1))
    }

    fn handle_at(&self, index: usize) -> Handle {
        let parameter = &self.parameters[index];
        Handle::new(self.owner, index, &parameter.name, parameter.len)
    }

    /// A group's settings.
    ///
    /// # Errors
    /// If the group is not this optimizer's.
    pub fn settings(&self, group: Group) -> Result<Settings, Error> {
        let Some(&settings) = self.groups.get(group.index) else {
            return Err(Error::Unknown { what: format!("group number {}", group.index) });
        };
        if group.owner.may_be(self.owner) { Ok(settings) } else { Err(Error::Foreign { what: "group" }) }
    }

    /// Changes a group's settings for later steps.
    ///
    /// # Errors
    /// If the group is not this optimizer's, a setting is out of its range, or the precision differs, as the moments
    /// are stored in it.
    pub fn set_settings(&mut self, group: Group, settings: Settings) -> Result<(), Error> {
        let is_same = self.settings(group)?.precision == settings.precision;
        require(is_same, "the precision", "another", "the one that the group was made with")?;
        settings.validate()?;
        self.groups[group.index] = settings;
        Ok(())
    }

    /// A parameter's index in `parameters`.
    pub(crate) fn index(&self, key: Key<'_>) -> Result<usize, Error> {
        match key.0 {
            HandleOrName::Handle(handle) if self.owns(handle) => Ok(handle.index),
            HandleOrName::Handle(_) => Err(Error::Foreign { what: "handle" }),
            HandleOrName::Name(name) => {
                self.by_name.get(name).copied().ok_or_else(|| Error::Unknown { what: format!("parameter `{name}`") })
            }
        }
    }

    fn owns(&self, handle: Handle) -> bool {
        handle.owner.may_be(self.owner)
            && handle.index < self.parameters.len()
            && handle == self.handle_at(handle.index)
    }

    fn parameter(&self, key: Key<'_>) -> Result<&Parameter, Error> {
        Ok(&self.parameters[self.index(key)?])
    }

    /// The handle of the parameter called `name`.
    pub fn handle(&self, name: &str) -> Option<Handle> {
        self.by_name.get(name).map(|&index| self.handle_at(index))
    }

    /// Every parameter's name and length, in the order added.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, usize)> {
        self.parameters.iter().map(|parameter| (parameter.name.as_str(), parameter.len))
    }

    /// Every group, in the order added.
    pub fn groups(&self) -> impl Iterator<Item = Group> + use<> {
        let owner = self.owner;
        (0..self.groups.len()).map(move |index| Group::new(owner, index))
    }

    /// Changes a group's learning rate for later steps.
    ///
    /// # Errors
    /// If the group is not this optimizer's, or the rate is negative or not finite.
    pub fn set_learning_rate(&mut self, group: Group, learning_rate: f64) -> Result<(), Error> {
        self.set_settings(group, self.settings(group)?.with_learning_rate(learning_rate))
    }

    /// Updates all of `updates` or, on an error, none. With `max_norm`, their gradients are scaled down together to at
    /// most that norm. Returns the norm before scaling.
    ///
    /// # Errors
    /// As [`step_tensor`](Self::step_tensor), and if a parameter comes twice or `max_norm` is not above 0.
    pub fn step(&mut self, updates: &mut [Update<'_>], max_norm: Option<f64>) -> Result<f64, Error> {
        if let Some(max_norm) = max_norm {
            require(max_norm > 0.0, "the largest norm", max_norm, "above 0")?;
        }
        let measured = self.check_and_measure(updates);
        self.seen.fill(false);
        measured?;

        let norm = updates.iter().map(|update| update.norm.powi(2)).sum::<f64>().sqrt();
        let scale = match max_norm {
            Some(max_norm) => clip_factor(norm, max_norm),
            None => 1.0,
        };
        for update in updates.iter() {
            self.parameter(update.key)?.check_scaled_norm(update.norm, scale)?;
        }

        // Every check has passed, so all of the tensors are updated.
        for update in updates {
            let index = self.index(update.key)?;
            let parameter = &mut self.parameters[index];
            parameter.step(&self.groups[parameter.group], &mut update.weights, update.gradient, update.norm, scale);
        }
        Ok(norm)
    }

    /// Checks each update and sets its norm. The caller must clear `seen` afterwards, even on an error.
    fn check_and_measure(&mut self, updates: &mut [Update<'_>]) -> Result<(), Error> {
        for update in updates {
            let index = self.index(update.key)?;
            let parameter = &self.parameters[index];
            if self.seen[index] {
                return Err(Error::Duplicate { parameter: parameter.name.clone() });
            }
            self.seen[index] = true;
            update.norm = parameter.checked_norm(update.weights.len(), update.gradient)?;
        }
        Ok(())
    }

    /// Updates one tensor, as soon as its gradient is ready. The gradient is multiplied by `gradient_scale`, such as a
    /// [`clip_factor`].
    ///
    /// # Errors
    /// Nothing changes if the parameter is not this optimizer's, a length is wrong, or the gradient or its scale is
    /// not finite or too large.
    pub fn step_tensor<'a>(
        &mut self,
        key: impl Into<Key<'a>>,
        weights: &'a mut [impl Element],
        gradient: &'a [impl Element],
        gradient_scale: f32,
    ) -> Result<(), Error> {
        let update = Update::new(key, weights, gradient);
        let norm = self.parameter(update.key)?.checked_norm(update.weights.len(), update.gradient)?;
        step_with_norm(self, update, norm, gradient_scale)
    }

    /// Forgets all moments, statistics and step counts. Groups and parameters stay.
    pub fn reset(&mut self) {
        for parameter in &mut self.parameters {
            parameter.reset(&self.groups[parameter.group]);
        }
    }

    /// How many steps a parameter has taken.
    ///
    /// # Errors
    /// If the parameter is not this optimizer's.
    pub fn steps<'a>(&self, key: impl Into<Key<'a>>) -> Result<u64, Error> {
        Ok(self.parameter(key.into())?.steps)
    }

    /// The formats that a parameter's first and second moment are in now.
    ///
    /// # Errors
    /// If the parameter is not this optimizer's.
    pub fn formats<'a>(&self, key: impl Into<Key<'a>>) -> Result<[MomentFormat; 2], Error> {
        Ok(self.parameter(key.into())?.formats.into())
    }

    /// The moving average of a parameter's gradient statistics, before clipping, if its settings keep one.
    ///
    /// # Errors
    /// If the parameter is not this optimizer's.
    pub fn statistics<'a>(&self, key: impl Into<Key<'a>>) -> Result<Option<Statistics>, Error> {
        Ok(self.parameter(key.into())?.statistics)
    }

    /// The bytes that all moments take, as counted from their buffers.
    pub fn state_bytes(&self) -> usize {
        self.parameters.iter().map(|parameter| parameter.state.len()).sum()
    }

    /// The share of memory that is saved, compared with 32-bit moments.
    pub fn saving(&self) -> f64 {
        let values: usize = self.parameters.iter().map(|parameter| parameter.len).sum();
        if values == 0 {
            return 0.0;
        }
        let unpacked_bytes = 2 * size_of::<f32>() * values;
        1.0 - self.state_bytes() as f64 / unpacked_bytes as f64
    }
}

/// Does what [`Adam::step_tensor`] does, for a caller that already has the unscaled gradient's `norm`. That saves
/// reading the gradient once more.
///
/// # Errors
/// Nothing changes if the parameter is not this optimizer's, a length is wrong, or the norm or the scale is not finite
/// or too large.
pub fn step_with_norm(adam: &mut Adam, mut update: Update<'_>, norm: f64, gradient_scale: f32) -> Result<(), Error> {
    let index = adam.index(update.key)?;
    let parameter = &mut adam.parameters[index];
    parameter.check_lengths(update.weights.len(), update.gradient.len())?;
    parameter.check_scaled_norm(norm, gradient_scale)?;
    parameter.step(&adam.groups[parameter.group], &mut update.weights, update.gradient, norm, gradient_scale);
    Ok(())
}
