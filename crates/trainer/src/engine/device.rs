//! The [`Engine`] of any device that the layer loop runs on.

use std::fmt::Debug;
use std::io::{self, Read, Write};

use tightfit_model::Architecture;
use tightfit_transformer::Gradients;
use tightfit_transformer::internal::{
    Batch, Capacity, Decoder, Generator, HostParameters, Objective, Requests, StoreMoments, Train, Update,
};

use super::Engine;
use crate::Error;

#[derive(Debug)]
pub(super) struct DeviceEngine<'a, D: Train> {
    decoder: Decoder<'a, D>,
    /// It is there while the decoder's memory is that of generation.
    generator: Option<Generator>,
    /// Whether the host's copy of the gradients may have changed since it was downloaded.
    must_upload_gradients: bool,
    /// Whether the host's copy of the parameters may have changed since it was downloaded.
    must_upload_parameters: bool,
}

impl<'a, D: Train> DeviceEngine<'a, D> {
    pub fn new(architecture: &'a Architecture, device: D) -> Self {
        Self {
            decoder: Decoder::new(architecture, device),
            generator: None,
            must_upload_gradients: false,
            must_upload_parameters: false,
        }
    }

    /// Brings the device up to date with whatever the host has changed.
    fn upload_changes(&mut self) {
        if self.must_upload_gradients {
            self.decoder.device_mut().upload_gradients();
            self.must_upload_gradients = false;
        }
        if self.must_upload_parameters {
            self.decoder.device_mut().upload_parameters();
            self.must_upload_parameters = false;
        }
    }

    /// The device, once it is up to date.
    fn device(&mut self) -> &mut D {
        self.upload_changes();
        self.decoder.device_mut()
    }
}

impl<D: Train + StoreMoments + Debug + Send> Engine for DeviceEngine<'_, D> {
    fn allocate(&mut self, capacity: Capacity) -> Result<(), Error> {
        self.generator = None;
        Ok(self.decoder.allocate(capacity)?)
    }

    fn release(&mut self) {
        self.generator = None;
        self.decoder.release();
    }

    fn cross_entropy(&mut self, batch: &Batch) -> Result<f64, Error> {
        self.upload_changes();
        Ok(self.decoder.cross_entropy(batch)?)
    }

    fn clear_gradients(&mut self) {
        self.device().clear_gradients();
    }

    fn accumulate(&mut self, batch: &Batch, objective: &mut dyn Objective) -> Result<(), Error> {
        self.upload_changes();
        Ok(self.decoder.accumulate(batch, objective)?)
    }

    fn gradient_norm(&mut self) -> Result<f64, Error> {
        Ok(self.device().gradient_norm()?)
    }

    fn update(&mut self, update: Update) -> Result<(), Error> {
        Ok(self.device().update(update)?)
    }

    fn cache_dora_lengths(&mut self) -> Result<(), Error> {
        let architecture = self.decoder.architecture();
        Ok(self.device().cache_dora_lengths(architecture)?)
    }

    fn generate(&mut self, capacity: Capacity, requests: &mut dyn Requests<Error>) -> Result<(), Error> {
        self.upload_changes();
        let generator = match &mut self.generator {
            Some(generator) => generator,
            none => none.insert(Generator::new(&mut self.decoder, capacity)?),
        };
        generator.generate(&mut self.decoder, requests)
    }

    fn gradients_mut(&mut self) -> Result<&mut Gradients, Error> {
        self.upload_changes();
        let gradients = self.decoder.device_mut().download_gradients()?;
        self.must_upload_gradients = true;
        Ok(gradients)
    }

    fn parameters(&mut self) -> Result<HostParameters<'_>, Error> {
        Ok(self.device().download_parameters()?)
    }

    fn parameters_mut(&mut self) -> Result<HostParameters<'_>, Error> {
        self.upload_changes();
        let parameters = self.decoder.device_mut().download_parameters()?;
        self.must_upload_parameters = true;
        Ok(parameters)
    }

    fn write_moments(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.device().write_moments(out)
    }

    fn read_moments(&mut self, reader: &mut dyn Read) -> Result<(), Error> {
        Ok(self.device().read_moments(reader)?)
    }
}
