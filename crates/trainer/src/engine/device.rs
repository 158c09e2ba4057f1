//! The [`Engine`] of any device that the layer loop runs on.

use std::fmt::Debug;
use std::io::{self, Read, Write};
use std::ops::ControlFlow;

use tightfit_model::Architecture;
use tightfit_model::internal::{Base, Slot};
use tightfit_transformer::Gradients;
use tightfit_transformer::internal::{
    AdapterPart, Batch, Capacity, Cpu, Decoder, Generator, HostParameters, Objective, OnProgress, Requests,
    StoreMoments, Train, Update,
};

use super::{Access, Engine, VisitLayer};
use crate::Error;
use crate::gpu::GpuUse;

/// A device that an engine can be made of.
pub(crate) trait Device: Train + StoreMoments + Debug + Send {
    fn gpu_use(&self) -> Option<GpuUse> {
        None
    }
}

impl Device for Cpu<Base> {}

#[derive(Debug)]
pub(crate) struct DeviceEngine<'a, D: Train> {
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
    fn upload_changes(&mut self) -> Result<(), Error> {
        if self.must_upload_gradients {
            self.decoder.device_mut().upload_gradients()?;
            self.must_upload_gradients = false;
        }
        if self.must_upload_parameters {
            self.decoder.device_mut().upload_parameters()?;
            self.must_upload_parameters = false;
        }
        Ok(())
    }

    /// The device, once it is up to date.
    fn device(&mut self) -> Result<&mut D, Error> {
        self.upload_changes()?;
        Ok(self.decoder.device_mut())
    }
}

/// Whether a sweep ran to its end, and was not told to stop.
fn was_completed(sweep: Result<(), tightfit_transformer::Error>) -> Result<bool, Error> {
    match sweep {
        Ok(()) => Ok(true),
        Err(tightfit_transformer::Error::Stopped) => Ok(false),
        Err(other) => Err(other.into()),
    }
}

impl<D: Device> Engine for DeviceEngine<'_, D> {
    fn allocate(&mut self, capacity: Capacity) -> Result<(), Error> {
        self.generator = None;
        Ok(self.decoder.allocate(capacity)?)
    }

    fn release(&mut self) {
        self.generator = None;
        self.decoder.release();
    }

    fn cross_entropy(&mut self, batches: &[Batch], progress: &mut dyn FnMut(usize, usize)) -> Result<f64, Error> {
        self.upload_changes()?;
        let mut never_stopping = |done, total| {
            progress(done, total);
            ControlFlow::Continue(())
        };
        Ok(self.decoder.cross_entropy(batches, &mut never_stopping)?)
    }

    fn trains_weights(&mut self) -> bool {
        // Either every weight is trained or none is, and the final norm takes no adapter.
        self.decoder.device_mut().is_trained(Slot::FinalNorm)
    }

    fn clear_gradients(&mut self) -> Result<(), Error> {
        self.device()?.clear_gradients();
        Ok(())
    }

    fn accumulate(
        &mut self,
        batches: &[Batch],
        objective: &mut dyn Objective,
        progress: &mut OnProgress<'_>,
    ) -> Result<bool, Error> {
        self.upload_changes()?;
        was_completed(self.decoder.accumulate(batches, objective, progress))
    }

    fn observe(
        &mut self,
        batches: &[Batch],
        objective: &mut dyn Objective,
        progress: &mut OnProgress<'_>,
    ) -> Result<bool, Error> {
        self.upload_changes()?;
        was_completed(self.decoder.observe(batches, objective, progress))
    }

    fn finish(&mut self, objective: &mut dyn Objective) -> Result<(), Error> {
        Ok(self.decoder.finish(objective)?)
    }

    fn gradient_norm(&mut self) -> Result<f64, Error> {
        Ok(self.device()?.gradient_norm()?)
    }

    fn update(&mut self, update: Update) -> Result<(), Error> {
        Ok(self.device()?.update(update)?)
    }

    fn cache_dora_lengths(&mut self) -> Result<(), Error> {
        let architecture = self.decoder.architecture();
        Ok(self.device()?.cache_dora_lengths(architecture)?)
    }

    fn generate(&mut self, capacity: Capacity, requests: &mut dyn Requests<Error>) -> Result<(), Error> {
        self.upload_changes()?;
        let generator = match &mut self.generator {
            Some(generator) => generator,
            none => none.insert(Generator::new(&mut self.decoder, capacity)?),
        };
        generator.generate(&mut self.decoder, requests)
    }

    fn visit_adapters(&mut self, part: AdapterPart, access: Access, visit: &mut VisitLayer<'_>) -> Result<(), Error> {
        let layers = self.decoder.architecture().layers().len();
        let device = self.device()?;
        for layer in [None].into_iter().chain((0..layers).map(Some)) {
            let mut tensors = device.download_adapters(layer, part)?;
            if tensors.is_empty() {
                continue;
            }
            visit(&mut tensors)?;
            if access == Access::Write {
                device.upload_adapters(layer, part);
            }
        }
        Ok(())
    }

    fn gradients_mut(&mut self) -> Result<&mut Gradients, Error> {
        self.upload_changes()?;
        let gradients = self.decoder.device_mut().download_gradients()?;
        self.must_upload_gradients = true;
        Ok(gradients)
    }

    fn parameters(&mut self) -> Result<HostParameters<'_>, Error> {
        Ok(self.device()?.download_parameters()?)
    }

    fn parameters_mut(&mut self) -> Result<HostParameters<'_>, Error> {
        self.upload_changes()?;
        let parameters = self.decoder.device_mut().download_parameters()?;
        self.must_upload_parameters = true;
        Ok(parameters)
    }

    fn gpu_use(&mut self) -> Option<GpuUse> {
        self.decoder.device_mut().gpu_use()
    }

    fn write_moments(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.device().map_err(io::Error::other)?.write_moments(out)
    }

    fn read_moments(&mut self, reader: &mut dyn Read) -> Result<(), Error> {
        Ok(self.device()?.read_moments(reader)?)
    }
}
