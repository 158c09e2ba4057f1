//! Training on the CPU. Its gradients and parameters are in the host's memory already, so nothing is copied.

use std::io::{self, Read, Write};

use tightfit_model::Architecture;
use tightfit_model::internal::{Base, Slot};
use tightfit_optim4bit::internal::total_squared_norm;
use tightfit_optim4bit::{Adam, Settings};
use tightfit_quant_core::internal::parallel;

use super::optimizer::Optimizer;
use crate::{Cpu, Error, Gradients, HostParameters, Ops, OptimizerSettings, StoreMoments, Train, Update};

const NO_GRADIENTS: Error = Error::NotAllocated { what: "gradients" };
const NO_OPTIMIZER: Error = Error::NotAllocated { what: "an optimizer" };

impl Cpu<Base> {
    /// Adds an optimizer for everything that [has a gradient](Self::with_gradients).
    ///
    /// # Errors
    /// If the device has no gradients, or a setting is out of range.
    pub fn with_optimizer(self, architecture: &Architecture, settings: OptimizerSettings) -> Result<Self, Error> {
        let gradients = self.gradients.as_ref().ok_or(NO_GRADIENTS)?;
        let optimizer = Optimizer::new(architecture, gradients, settings)?;
        Ok(Self { optimizer: Some(optimizer), ..self })
    }
}

impl Train for Cpu<Base> {
    fn clear_gradients(&mut self) {
        if let Some(gradients) = &mut self.gradients {
            parallel::for_each(gradients.tensors_mut(), |gradient| gradient.fill(0.0));
        }
    }

    fn gradient_norm(&mut self) -> Result<f64, Error> {
        let gradients = self.gradients.as_mut().ok_or(NO_GRADIENTS)?;
        Ok(total_squared_norm(gradients.tensors_mut().map(|gradient| &*gradient)).sqrt())
    }

    fn update(&mut self, update: Update) -> Result<(), Error> {
        let gradients = self.gradients.as_mut().ok_or(NO_GRADIENTS)?;
        let optimizer = self.optimizer.as_mut().ok_or(NO_OPTIMIZER)?;
        optimizer.step(update, &mut self.adapters, self.weights.resident_mut(), gradients)
    }

    fn download_gradients(&mut self) -> Result<&mut Gradients, Error> {
        self.gradients.as_mut().ok_or(NO_GRADIENTS)
    }

    fn upload_gradients(&mut self) {}

    fn download_parameters(&mut self) -> Result<HostParameters<'_>, Error> {
        // Either every weight is trained or none is, and the final norm takes no adapter.
        let trains_weights = self.is_trained(Slot::FinalNorm);
        let trained_weights = if trains_weights { Some(self.weights.resident_mut()) } else { None };
        Ok(HostParameters { adapters: &mut self.adapters, trained_weights })
    }

    fn upload_parameters(&mut self) {}
}

impl StoreMoments for Cpu<Base> {
    fn write_moments(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let optimizer = self.optimizer.as_ref().ok_or_else(|| io::Error::other(NO_OPTIMIZER))?;
        optimizer.adam.write_to(out)
    }

    fn read_moments(&mut self, reader: &mut dyn Read) -> Result<(), Error> {
        let optimizer = self.optimizer.as_mut().ok_or(NO_OPTIMIZER)?;
        // The present moments are freed first, so that two sets are never held.
        optimizer.adam = Adam::new(Settings::default())?;
        optimizer.adam = Adam::read_from(reader)?;
        Ok(())
    }
}
