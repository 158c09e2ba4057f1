use std::collections::BTreeMap;

use crate::error::require;
use crate::identity::Owner;
use crate::parameter::Parameter;
use crate::values::Values;
use crate::{Element, Error, Group, Handle, MomentFormat, Settings, Statistics, clip_factor};

/// A parameter's [`Handle`] or name.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a>(Result<Handle, &'a str>);

impl From<Handle> for Key<'_> {
    fn from(handle: Handle) -> Self {
        Self(Ok(handle))
    }
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for Key<'a> {
    fn from(name: &'a T) -> Self {
        Self(Err(name.as_ref()))
    }
}

/// One tensor's part in a [step](Adam::step).
#[derive(Debug)]
pub struct Update<'a> {
    key: Key<'a>,
    weights: Values<&'a mut [u8]>,
    gradient: Values<&'a [u8]>,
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
    pub(crate) by_name: BTreeMap<String, usize>,
    owner: Owner,
    /// For finding a parameter that a step names twice.
    seen: Vec<bool>,
}

impl Adam {
    /// An optimizer with no parameters yet.
    ///
    /// # Errors
    /// If a setting is out of its range.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        let mut adam = Self::without_groups(Owner::unique());
        adam.add_group(settings).map(|_| adam)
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
        self.insert(Parameter::new(name, len, group.index, &self.settings(group)?)?)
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

    /// Changes them for later steps.
    ///
    /// # Errors
    /// If the group is not this optimizer's, a setting is out of its range, or the precision differs, as the moments
    /// are stored in it.
    pub fn set_settings(&mut self, group: Group, settings: Settings) -> Result<(), Error> {
        let is_same = self.settings(group)?.precision == settings.precision;
        require(is_same, "the precision", "another", "the one that the group was made with")?;
        settings.validate().map(|()| self.groups[group.index] = settings)
    }

    fn index(&self, key: Key<'_>) -> Result<usize, Error> {
        match key.0 {
            Ok(handle @ Handle { index, owner, .. }) => {
                let is_own =
                    owner.may_be(self.owner) && index < self.parameters.len() && handle == self.handle_at(index);
                if is_own { Ok(index) } else { Err(Error::Foreign { what: "handle" }) }
            }
            Err(name) => {
                self.by_name.get(name).copied().ok_or_else(|| Error::Unknown { what: format!("parameter `{name}`") })
            }
        }
    }

    /// The parameter called `name`.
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
    pub fn set_learning_rate(&mut self, group: Group, learning_rate: f64) -> Result<(), Error> {
        self.set_settings(group, self.settings(group)?.with_learning_rate(learning_rate))
    }

    /// Updates all of `updates` or, on an error, none. With `max_norm`, their gradients are scaled down together to at
    /// most that norm. Returns the norm before scaling.
    ///
    /// # Errors
    /// As [`step_tensor`](Self::step_tensor), and if a parameter comes twice or `max_norm` is not above 0.
    pub fn step(&mut self, updates: &mut [Update<'_>], max_norm: Option<f64>) -> Result<f64, Error> {
        max_norm.map_or(Ok(()), |max_norm| require(max_norm > 0.0, "the largest norm", max_norm, "above 0"))?;
        let checked = updates.iter_mut().try_for_each(|update| {
            let index = self.index(update.key)?;
            if std::mem::replace(&mut self.seen[index], true) {
                return Err(Error::Duplicate { parameter: self.parameters[index].name.clone() });
            }
            self.parameters[index].checked_norm(update.weights.len(), update.gradient).map(|norm| update.norm = norm)
        });
        self.seen.fill(false);
        checked?;
        let norm = updates.iter().map(|update| update.norm.powi(2)).sum::<f64>().sqrt();
        let scale = max_norm.map_or(1.0, |max_norm| clip_factor(norm, max_norm));
        updates
            .iter()
            .try_for_each(|update| self.parameters[self.index(update.key)?].check_size(update.norm, scale))?;

        for update in updates {
            let index = self.index(update.key)?;
            let parameter = &mut self.parameters[index];
            parameter.step(&self.groups[parameter.group], &mut update.weights, (update.gradient, update.norm), scale);
        }
        Ok(norm)
    }

    /// Updates one tensor, as soon as its gradient is ready. That is multiplied by `gradient_scale`, such as a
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
        let key = key.into();
        let norm = self.parameters[self.index(key)?].checked_norm(weights.len(), Values::new(gradient))?;
        self.step_measured(Update::new(key, weights, gradient), norm, gradient_scale)
    }

    /// `step_tensor` for a caller that has the unscaled gradient's `norm`, to save reading it again.
    #[doc(hidden)]
    pub fn step_measured(&mut self, mut update: Update<'_>, norm: f64, gradient_scale: f32) -> Result<(), Error> {
        let index = self.index(update.key)?;
        let parameter = &mut self.parameters[index];
        parameter.check_lengths(update.weights.len(), update.gradient.len())?;
        parameter.check_size(norm, gradient_scale)?;
        parameter.step(&self.groups[parameter.group], &mut update.weights, (update.gradient, norm), gradient_scale);
        Ok(())
    }

    /// Forgets all moments, statistics and step counts. Groups and parameters stay.
    pub fn reset(&mut self) {
        self.parameters.iter_mut().for_each(|parameter| parameter.reset(&self.groups[parameter.group]));
    }

    /// How many steps a parameter has taken.
    pub fn steps<'a>(&self, key: impl Into<Key<'a>>) -> Result<u64, Error> {
        Ok(self.parameters[self.index(key.into())?].steps)
    }

    /// The formats that a parameter's first and second moment are in now.
    pub fn formats<'a>(&self, key: impl Into<Key<'a>>) -> Result<[MomentFormat; 2], Error> {
        Ok(self.parameters[self.index(key.into())?].formats)
    }

    /// The moving average of a parameter's gradient statistics, before clipping, if its settings keep one.
    pub fn statistics<'a>(&self, key: impl Into<Key<'a>>) -> Result<Option<Statistics>, Error> {
        Ok(self.parameters[self.index(key.into())?].statistics)
    }

    /// The size of all moments, from their buffers.
    pub fn state_bytes(&self) -> usize {
        self.parameters.iter().map(|parameter| parameter.state.len()).sum()
    }

    /// The share of the bytes of 32-bit moments that is saved.
    pub fn saving(&self) -> f64 {
        match self.parameters.iter().map(|parameter| parameter.len).sum::<usize>() {
            0 => 0.0,
            values => 1.0 - self.state_bytes() as f64 / (2 * size_of::<f32>() * values) as f64,
        }
    }
}
