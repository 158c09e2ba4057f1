//! Training on the CPU. Its gradients and parameters are in the host's memory already, so nothing is copied unless the
//! adapters are streamed.

use std::io::{self, Read, Write};
use std::path::Path;

use tightfit_lora::Adapter;
use tightfit_model::Architecture;
use tightfit_model::internal::{Base, Slot};
use tightfit_optim4bit::internal::add_squared_norms;
use tightfit_quant_core::internal::parallel;

use super::adapters::Direction::{FromCopies, ToCopies};
use super::optimizer::Optimizer;
use crate::{AdapterPart, Cpu, Error, Gradients, HostParameters, Ops, OptimizerSettings, StoreMoments, Train, Update};

const NO_GRADIENTS: Error = Error::NotAllocated { what: "gradients" };
const NO_OPTIMIZER: Error = Error::NotAllocated { what: "an optimizer" };

impl Cpu<Base> {
    /// Adds an optimizer for everything that [has a gradient](Self::with_gradients). If the adapters are streamed, its
    /// moments go into a nameless file in `folder`.
    ///
    /// # Errors
    /// If the device has no gradients, a setting is out of range, or the disk has no room.
    pub fn with_optimizer(
        self,
        architecture: &Architecture,
        settings: OptimizerSettings,
        folder: &Path,
    ) -> Result<Self, Error> {
        let gradients = self.gradients.as_ref().ok_or(NO_GRADIENTS)?;
        let optimizer = Optimizer::new(architecture, &self.adapters, gradients, settings, folder)?;
        Ok(Self { optimizer: Some(optimizer), ..self })
    }
}

impl Train for Cpu<Base> {
    fn clear_gradients(&mut self) {
        if let Some(streamed) = &mut self.adapters.streamed {
            streamed.clear_gradients();
        }
        if let Some(gradients) = &mut self.gradients {
            parallel::for_each(gradients.tensors_mut(), |gradient| gradient.fill(0.0));
        }
    }

    fn gradient_norm(&mut self) -> Result<f64, Error> {
        let gradients = self.gradients.as_mut().ok_or(NO_GRADIENTS)?;
        let mut sum_of_squares = 0.0;
        if let Some(streamed) = &mut self.adapters.streamed {
            for layer in streamed.groups() {
                let tensors = streamed.tensors(layer, AdapterPart::Gradients)?;
                sum_of_squares = add_squared_norms(sum_of_squares, tensors.map(|gradient| &*gradient));
            }
        }
        Ok(add_squared_norms(sum_of_squares, gradients.tensors_mut().map(|gradient| &*gradient)).sqrt())
    }

    fn update(&mut self, update: Update) -> Result<(), Error> {
        let gradients = self.gradients.as_mut().ok_or(NO_GRADIENTS)?;
        let optimizer = self.optimizer.as_mut().ok_or(NO_OPTIMIZER)?;
        optimizer.step(update, &mut self.adapters, self.weights.resident_mut(), gradients)
    }

    fn download_gradients(&mut self) -> Result<&mut Gradients, Error> {
        let gradients = self.gradients.as_mut().ok_or(NO_GRADIENTS)?;
        if let Some(streamed) = &mut self.adapters.streamed {
            for (slot, shape) in streamed.shapes() {
                gradients.adapters.insert(slot, shape.zeros().zero_gradients());
            }
            streamed.copy(AdapterPart::Gradients, ToCopies, gradients.tensors_mut())?;
        }
        Ok(gradients)
    }

    fn upload_gradients(&mut self) -> Result<(), Error> {
        if let (Some(streamed), Some(gradients)) = (&mut self.adapters.streamed, &mut self.gradients) {
            streamed.copy(AdapterPart::Gradients, FromCopies, gradients.tensors_mut())?;
            gradients.adapters.clear();
        }
        Ok(())
    }

    fn download_parameters(&mut self) -> Result<HostParameters<'_>, Error> {
        // Either every weight is trained or none is, and the final norm takes no adapter.
        let trains_weights = self.is_trained(Slot::FinalNorm);
        let trained_weights = if trains_weights { Some(self.weights.resident_mut()) } else { None };
        let adapters = &mut self.adapters.in_memory;
        if let Some(streamed) = &mut self.adapters.streamed {
            for (slot, shape) in streamed.shapes() {
                adapters.insert(slot, shape.zeros());
            }
            streamed.copy(AdapterPart::Values, ToCopies, adapters.values_mut().flat_map(Adapter::tensors_mut))?;
        }
        Ok(HostParameters { adapters, trained_weights })
    }

    fn upload_parameters(&mut self) -> Result<(), Error> {
        if let Some(streamed) = &mut self.adapters.streamed {
            let adapters = &mut self.adapters.in_memory;
            streamed.copy(AdapterPart::Values, FromCopies, adapters.values_mut().flat_map(Adapter::tensors_mut))?;
            adapters.clear();
        }
        Ok(())
    }

    fn download_adapters(&mut self, layer: Option<usize>, part: AdapterPart) -> Result<Vec<&mut [f32]>, Error> {
        if let Some(streamed) = &mut self.adapters.streamed {
            return Ok(streamed.tensors(layer, part)?.collect());
        }
        Ok(match part {
            AdapterPart::Values => self.adapters.in_memory.in_group_mut(layer).flat_map(Adapter::tensors_mut).collect(),
            AdapterPart::Gradients => {
                let gradients = self.gradients.as_mut().ok_or(NO_GRADIENTS)?;
                gradients.adapters.in_group_mut(layer).flat_map(tightfit_lora::Gradients::tensors_mut).collect()
            }
        })
    }

    fn upload_adapters(&mut self, _layer: Option<usize>, part: AdapterPart) {
        if let Some(streamed) = &mut self.adapters.streamed {
            streamed.mark_changed(part);
        }
    }
}

impl StoreMoments for Cpu<Base> {
    fn write_moments(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.optimizer.as_mut().ok_or_else(|| io::Error::other(NO_OPTIMIZER))?.write_moments(out)
    }

    fn read_moments(&mut self, reader: &mut dyn Read) -> Result<(), Error> {
        self.optimizer.as_mut().ok_or(NO_OPTIMIZER)?.read_moments(reader)
    }
}
