//! Where the CPU keeps a model's adapters.

mod pager;
mod streamed;

use std::path::Path;

use tightfit_lora::internal::AdapterShape;
use tightfit_lora::{Adapter, AdapterView, GradientsMut, LoraLinear};
use tightfit_model::Architecture;
use tightfit_model::internal::Slot;
use tightfit_quant_core::{Matrix, Scratch};

pub(super) use streamed::{Direction, StreamedAdapters};

use crate::{AdapterRoom, Adapters, Error, Gradients};

/// A model's adapters, in memory or streamed. [`Adapters`] convert into the first kind.
#[derive(Debug)]
pub struct AdapterStore {
    /// If the adapters are streamed, this is empty except while the host has a copy of them all.
    pub(super) in_memory: Adapters,
    pub(super) streamed: Option<StreamedAdapters>,
}

impl From<Adapters> for AdapterStore {
    fn from(in_memory: Adapters) -> Self {
        Self { in_memory, streamed: None }
    }
}

impl AdapterStore {
    /// An empty store whose adapters and gradients will be in nameless files in `folder`.
    pub fn streamed(architecture: &Architecture, folder: &Path) -> Self {
        Self { in_memory: Adapters::new(architecture), streamed: Some(StreamedAdapters::new(architecture, folder)) }
    }

    /// Adds an adapter. They must come in the order of their slots.
    ///
    /// # Errors
    /// If it is streamed, and the disk has no room for it.
    pub fn push(&mut self, slot: Slot, adapter: Adapter) -> Result<(), Error> {
        match &mut self.streamed {
            Some(streamed) => streamed.push(slot, &adapter)?,
            None => self.in_memory.insert(slot, adapter),
        }
        Ok(())
    }

    /// The adapters, unless they are streamed.
    pub fn into_memory(self) -> Option<Adapters> {
        self.streamed.is_none().then_some(self.in_memory)
    }

    /// The shape of the adapter on the weight in `slot`, if that has one.
    pub fn shape(&self, slot: Slot) -> Option<AdapterShape> {
        match &self.streamed {
            Some(streamed) => streamed.shape(slot),
            None => self.in_memory.get(slot).map(AdapterShape::from),
        }
    }

    pub(super) fn room(&self) -> AdapterRoom {
        self.streamed.as_ref().map_or_else(|| AdapterRoom::of(&self.in_memory), StreamedAdapters::room)
    }

    /// Makes a layer's adapters ready, until another layer's are fetched.
    pub(super) fn fetch(&mut self, layer: usize, next: Option<usize>) -> Result<(), Error> {
        self.streamed.as_mut().map_or(Ok(()), |streamed| streamed.fetch(Some(layer), next))
    }

    /// Does so for the adapters outside the layers, if `slot` is there. They are used only between layers.
    pub(super) fn fetch_if_outer(&mut self, slot: Slot) -> Result<(), Error> {
        match &mut self.streamed {
            Some(streamed) if slot.layer().is_none() && streamed.shape(slot).is_some() => streamed.fetch(None, None),
            _ => Ok(()),
        }
    }

    /// The adapter in `slot`. If that is in a layer, the layer has been fetched.
    pub(super) fn fetched_view(&mut self, slot: Slot) -> Result<Option<AdapterView<'_>>, Error> {
        self.fetch_if_outer(slot)?;
        Ok(match &self.streamed {
            Some(streamed) => streamed.view(slot),
            None => self.in_memory.get(slot).map(AdapterView::from),
        })
    }

    /// The adapter in `slot` with its gradients, which are among `gradients` unless they are streamed.
    pub(super) fn view_and_gradients<'a>(
        &'a mut self,
        slot: Slot,
        gradients: Option<&'a mut Gradients>,
    ) -> Result<Option<(AdapterView<'a>, GradientsMut<'a>)>, Error> {
        self.fetch_if_outer(slot)?;
        if let Some(streamed) = &mut self.streamed {
            return streamed.view_and_gradients(slot);
        }
        let Some(adapter) = self.in_memory.get(slot) else { return Ok(None) };
        let d_adapter = gradients.and_then(|gradients| gradients.adapters.get_mut(slot));
        let d_adapter = d_adapter.ok_or(Error::Missing { what: "adapter's gradient", slot })?;
        Ok(Some((adapter.into(), d_adapter.into())))
    }

    /// Has the DoRA adapter in `slot` keep the lengths of its rows over `weight`, until the adapters next change.
    pub(super) fn cache_lengths(&mut self, slot: Slot, weight: Matrix<'_>, scratch: &mut Scratch) -> Result<(), Error> {
        if let Some(streamed) = &mut self.streamed {
            let Some(adapter) = streamed.view(slot) else { return Ok(()) };
            let inverse_lengths = LoraLinear::new(weight, adapter)?.inverse_lengths(scratch);
            streamed.set_inverse_lengths(slot, inverse_lengths);
        } else if let Some(adapter) = self.in_memory.get_mut(slot) {
            adapter.cache_lengths(weight, scratch)?;
        }
        Ok(())
    }
}
