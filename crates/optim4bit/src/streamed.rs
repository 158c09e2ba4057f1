//! An optimizer whose moments are in a temporary file, and come into memory a tensor at a time.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::Path;

use tightfit_store::internal::TemporaryFile;

use crate::file::{MomentStore, UNNAMED, malformed};
use crate::parameter::Parameter;
use crate::{Adam, Error, Group, Handle};

/// An [`Adam`] that holds only one tensor's moments in memory. Its steps and its state file are the same to the bit.
#[derive(Debug)]
pub struct StreamedAdam {
    /// Its parameters have no moments, except for the one that takes a step.
    adam: Adam,
    moments: MomentFile,
}

#[derive(Debug)]
struct MomentFile {
    file: TemporaryFile,
    /// Each parameter's bytes in the file.
    places: Vec<Range<u64>>,
    /// Room for the moments of the largest tensor.
    buffer: Vec<u8>,
}

impl MomentFile {
    /// Fills the buffer with the moments of parameter `index`.
    fn load(&mut self, index: usize) -> Result<(), Error> {
        let place = &self.places[index];
        let len = (place.end - place.start) as usize;
        self.buffer.reserve_exact(len.saturating_sub(self.buffer.len()));
        self.buffer.resize(len, 0);
        if let Some(next) = self.places.get(index + 1) {
            self.file.read_ahead(next.clone());
        }
        Ok(self.file.read(place.start, &mut self.buffer)?)
    }
}

impl MomentStore for MomentFile {
    fn get<'a>(&'a mut self, index: usize, _: &'a Parameter) -> Result<&'a [u8], Error> {
        self.load(index)?;
        Ok(&self.buffer)
    }

    fn put(&mut self, index: usize, parameter: &mut Parameter) -> Result<(), Error> {
        let moments = std::mem::take(&mut parameter.state);
        match self.places.get(index) {
            Some(place) if place.end - place.start == moments.len() as u64 => {
                Ok(self.file.write(place.start, &moments)?)
            }
            _ => Err(malformed(Path::new(UNNAMED), format!("`{}` is not one of this run's tensors", parameter.name))),
        }
    }
}

impl StreamedAdam {
    /// Takes over `adam`, and will keep its moments in a nameless file in `folder`.
    ///
    /// # Panics
    /// If it has a parameter already.
    pub fn new(adam: Adam, folder: &Path) -> Self {
        assert!(adam.parameters.is_empty(), "parameters are added afterwards");
        let moments = MomentFile { file: TemporaryFile::new(folder), places: Vec::new(), buffer: Vec::new() };
        Self { adam, moments }
    }

    /// As [`Adam::add_to`].
    ///
    /// # Errors
    /// Also if the disk has no room for the moments.
    pub fn add_to(&mut self, group: Group, name: &str, len: usize) -> Result<Handle, Error> {
        let handle = self.adam.add_to(group, name, len)?;
        let zeros = std::mem::take(&mut self.adam.parameters[handle.index].state);
        let MomentFile { file, places, .. } = &mut self.moments;
        let start = file.reserved();
        file.reserve(start + zeros.len() as u64)?;
        places.push(start..file.reserved());
        Ok(handle)
    }

    /// As [`Adam::groups`].
    pub fn groups(&self) -> impl Iterator<Item = Group> + use<> {
        self.adam.groups()
    }

    /// As [`Adam::set_learning_rate`].
    ///
    /// # Errors
    /// As there.
    pub fn set_learning_rate(&mut self, group: Group, learning_rate: f64) -> Result<(), Error> {
        self.adam.set_learning_rate(group, learning_rate)
    }

    /// As [`Adam::step_tensor`].
    ///
    /// # Errors
    /// Also if the file cannot be read or written. The moments may then be lost.
    pub fn step_tensor(
        &mut self,
        handle: Handle,
        weights: &mut [f32],
        gradient: &[f32],
        gradient_scale: f32,
    ) -> Result<(), Error> {
        let index = self.adam.index(handle.into())?;
        self.moments.load(index)?;
        std::mem::swap(&mut self.adam.parameters[index].state, &mut self.moments.buffer);
        let stepped = self.adam.step_tensor(handle, weights, gradient, gradient_scale);
        std::mem::swap(&mut self.adam.parameters[index].state, &mut self.moments.buffer);
        stepped?;
        Ok(self.moments.file.write(self.moments.places[index].start, &self.moments.buffer)?)
    }

    /// As [`Adam::write_to`].
    ///
    /// # Errors
    /// Also if the moments cannot be read.
    pub fn write_to(&mut self, out: impl Write) -> io::Result<()> {
        self.adam.write(out, &mut self.moments)
    }

    /// Replaces its state with one that was written for tensors of the same sizes.
    ///
    /// # Errors
    /// As [`Adam::read_from`], and if the sizes differ. The present state is lost either way.
    pub fn read_from(&mut self, reader: impl Read) -> Result<(), Error> {
        // Reading holds one tensor's moments, in place of this.
        self.moments.buffer = Vec::new();
        self.adam = Adam::read(reader, Path::new(UNNAMED), &mut self.moments)?;
        Ok(())
    }
}
