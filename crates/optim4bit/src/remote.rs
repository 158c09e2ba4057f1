//! An optimizer whose moments are on another device, which also takes its steps.

use std::io::{self, Read, Write};
use std::path::Path;

use tightfit_store::Error as FileError;

use crate::file::{MomentStore, UNNAMED, malformed};
use crate::parameter::Parameter;
use crate::update::StepConstants;
use crate::{Adam, Error, Group};

/// A device that holds the moments of each parameter, by its index, in the bytes that an [`Adam`] has them in.
pub trait RemoteMoments {
    /// Copies a parameter's moments to the host.
    ///
    /// # Errors
    /// If the device has failed.
    fn download(&mut self, index: usize, out: &mut [u8]) -> io::Result<()>;

    /// Replaces a parameter's moments.
    fn upload(&mut self, index: usize, bytes: &[u8]);
}

/// All of an [`Adam`] but its moments. Its state file is the same, so a run moves freely between devices.
#[derive(Debug)]
pub struct RemoteAdam {
    adam: Adam,
}

impl RemoteAdam {
    /// Takes over `adam`, whose settings must have neither L2 decay nor statistics.
    ///
    /// # Panics
    /// If it has a parameter already.
    pub fn new(adam: Adam) -> Self {
        assert!(adam.parameters.is_empty(), "parameters are added afterwards");
        Self { adam }
    }

    /// As [`Adam::add_to`]. The device's moments must start as zeros.
    ///
    /// # Errors
    /// As there.
    pub fn add_to(&mut self, group: Group, name: &str, len: usize) -> Result<(), Error> {
        let handle = self.adam.add_to(group, name, len)?;
        self.adam.parameters[handle.index].state = Vec::new();
        Ok(())
    }

    /// Counts a step of every parameter at its group's learning rate, and returns the constants of each. `norm` is that of
    /// all gradients together.
    ///
    /// # Errors
    /// No step is counted if a rate is out of its range, or the norm or the scale is not finite or too large.
    pub fn begin_step(
        &mut self,
        rate: impl Fn(Group) -> f64,
        norm: f64,
        gradient_scale: f32,
    ) -> Result<Vec<StepConstants>, Error> {
        for group in self.adam.groups() {
            self.adam.set_learning_rate(group, rate(group))?;
        }
        let Adam { groups, parameters, .. } = &mut self.adam;
        parameters.first().map_or(Ok(()), |first| first.check_scaled_norm(norm, gradient_scale))?;
        let count = |parameter: &mut Parameter| parameter.count_step(&groups[parameter.group], gradient_scale).into();
        Ok(parameters.iter_mut().map(count).collect())
    }

    /// As [`Adam::write_to`].
    ///
    /// # Errors
    /// Also if the device has failed.
    pub fn write_to(&self, out: impl Write, device: &mut dyn RemoteMoments) -> io::Result<()> {
        self.adam.write(out, &mut Relay { adam: &self.adam, device, buffer: Vec::new() })
    }

    /// Replaces its state with one that was written for the same tensors, in the same formats.
    ///
    /// # Errors
    /// As [`Adam::read_from`], and if the tensors differ. The present state is lost either way.
    pub fn read_from(&mut self, reader: impl Read, device: &mut dyn RemoteMoments) -> Result<(), Error> {
        let read = Adam::read(reader, Path::new(UNNAMED), &mut Relay { adam: &self.adam, device, buffer: Vec::new() })?;
        if read.parameters.len() != self.adam.parameters.len() {
            return Err(malformed(Path::new(UNNAMED), "its tensors are not this run's"));
        }
        self.adam = read;
        Ok(())
    }
}

/// Passes the moments of `adam`'s parameters between a file and a device, a tensor at a time.
struct Relay<'a> {
    adam: &'a Adam,
    device: &'a mut dyn RemoteMoments,
    buffer: Vec<u8>,
}

impl Relay<'_> {
    fn bytes(&self, index: usize) -> Result<usize, Error> {
        let parameter = &self.adam.parameters[index];
        self.adam.groups[parameter.group].precision.footprint(parameter.len)
    }
}

impl MomentStore for Relay<'_> {
    fn get<'a>(&'a mut self, index: usize, _: &'a Parameter) -> Result<&'a [u8], Error> {
        // The old buffer goes first, so that only one tensor's moments are ever held.
        self.buffer = Vec::new();
        self.buffer = vec![0; self.bytes(index)?];
        self.device.download(index, &mut self.buffer).map_err(FileError::reading(Path::new(UNNAMED)))?;
        Ok(&self.buffer)
    }

    fn put(&mut self, index: usize, parameter: &mut Parameter) -> Result<(), Error> {
        let moments = std::mem::take(&mut parameter.state);
        let is_same = |own: &Parameter| (own.len, own.formats) == (parameter.len, parameter.formats);
        if !self.adam.parameters.get(index).is_some_and(is_same) || moments.len() != self.bytes(index)? {
            return Err(malformed(
                Path::new(UNNAMED),
                format!("`{}` is not one of this run's tensors", parameter.name),
            ));
        }
        self.device.upload(index, &moments);
        Ok(())
    }
}
