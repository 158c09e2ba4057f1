//! Adapters and their gradients in temporary files. One layer's are in memory at a time.

use std::ops::Range;
use std::path::Path;

use tightfit_lora::internal::AdapterShape;
use tightfit_lora::{Adapter, AdapterView, GradientsMut};
use tightfit_model::Architecture;
use tightfit_model::internal::{Slot, Slots};

use super::pager::Pager;
use crate::{AdapterPart, AdapterRoom, Error};

#[derive(Debug)]
pub(in crate::cpu) struct StreamedAdapters {
    entries: Slots<Entry>,
    values: Pager,
    gradients: Pager,
    /// Whether an update has begun and not ended, so that some layers have taken it and others have not.
    is_mid_update: bool,
}

/// Which way [`StreamedAdapters::copy`] goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::cpu) enum Direction {
    ToCopies,
    FromCopies,
}

/// What stays in memory of one adapter.
#[derive(Debug)]
struct Entry {
    slot: Slot,
    shape: AdapterShape,
    /// The number of values before its own in the layer's page.
    start: usize,
    /// DoRA's cached lengths, until the adapters next change.
    inverse_lengths: Option<Vec<f32>>,
}

impl Entry {
    fn in_page(&self) -> Range<usize> {
        self.start..self.start + self.shape.values()
    }
}

fn layer_of(slot: Slot) -> usize {
    let Slot::Layer(layer, _) = slot else { panic!("only layers have adapters") };
    layer
}

/// Cuts a layer's page into the tensors of these adapters.
fn tensors<'a>(entries: impl Iterator<Item = &'a Entry>, mut page: &mut [f32]) -> impl Iterator<Item = &mut [f32]> {
    let lens = entries.flat_map(|entry| entry.shape.tensor_lens());
    lens.map(move |len| page.split_off_mut(..len).expect("the page holds the layer's adapters"))
}

impl StreamedAdapters {
    pub fn new(architecture: &Architecture, folder: &Path) -> Self {
        let pager = || Pager::new(architecture.layers().len(), folder);
        Self { entries: Slots::new(architecture), values: pager(), gradients: pager(), is_mid_update: false }
    }

    /// Adds an adapter with gradients of zero. They must come in the order of their slots.
    pub fn push(&mut self, slot: Slot, adapter: &Adapter) -> Result<(), Error> {
        let layer = layer_of(slot);
        let shape = AdapterShape::from(adapter);
        let start = self.entries.layers()[layer].values().map(|entry| entry.shape.values()).sum();
        for tensor in adapter.tensors() {
            self.values.append(layer, tensor)?;
        }
        self.gradients.grow(layer, shape.values())?;
        self.entries.insert(slot, Entry { slot, shape, start, inverse_lengths: None });
        Ok(())
    }

    pub fn layers(&self) -> usize {
        self.entries.layers().len()
    }

    pub fn shape(&self, slot: Slot) -> Option<AdapterShape> {
        Some(self.entries.get(slot)?.shape)
    }

    /// Every adapter's slot and shape, in order.
    pub fn shapes(&self) -> impl Iterator<Item = (Slot, AdapterShape)> {
        self.entries.values().map(|entry| (entry.slot, entry.shape))
    }

    pub fn room(&self) -> AdapterRoom {
        AdapterRoom::of_layers(self.entries.layers().iter().map(|layer| layer.values().map(|entry| entry.shape)))
    }

    /// Brings a layer's adapters into memory, and has the disk fetch those of `next`.
    pub fn fetch(&mut self, layer: usize, next: Option<usize>) -> Result<(), Error> {
        self.fetch_part(layer, AdapterPart::Values, next)
    }

    fn fetch_part(&mut self, layer: usize, part: AdapterPart, next: Option<usize>) -> Result<(), Error> {
        if self.is_mid_update {
            return Err(Error::UnfinishedUpdate);
        }
        let pager = self.pager(part);
        if let Some(next) = next.filter(|_| !pager.holds(layer)) {
            pager.read_ahead(next);
        }
        Ok(pager.fetch(layer)?)
    }

    fn pager(&mut self, part: AdapterPart) -> &mut Pager {
        match part {
            AdapterPart::Values => &mut self.values,
            AdapterPart::Gradients => &mut self.gradients,
        }
    }

    /// The adapter in `slot`, whose layer has been fetched.
    pub fn view(&self, slot: Slot) -> Option<AdapterView<'_>> {
        let entry = self.entries.get(slot)?;
        let values = &self.values.page(layer_of(slot))[entry.in_page()];
        Some(entry.shape.view(values, entry.inverse_lengths.as_deref()))
    }

    /// Like [`view`](Self::view), with the gradients that a backward pass adds to.
    pub fn view_and_gradients(&mut self, slot: Slot) -> Result<Option<(AdapterView<'_>, GradientsMut<'_>)>, Error> {
        let Some(entry) = self.entries.get(slot) else { return Ok(None) };
        let layer = layer_of(slot);
        self.gradients.fetch(layer)?;
        self.gradients.mark_changed();
        let view = entry.shape.view(&self.values.page(layer)[entry.in_page()], entry.inverse_lengths.as_deref());
        Ok(Some((view, entry.shape.gradients(&mut self.gradients.page_mut(layer)[entry.in_page()]))))
    }

    pub fn set_inverse_lengths(&mut self, slot: Slot, inverse_lengths: Option<Vec<f32>>) {
        if let Some(entry) = self.entries.get_mut(slot) {
            entry.inverse_lengths = inverse_lengths;
        }
    }

    /// Fetches the tensors of a layer's adapters, or their gradients, for a caller that goes through the layers in
    /// order. Changes are lost unless it is [told of them](Self::mark_changed).
    pub fn tensors(&mut self, layer: usize, part: AdapterPart) -> Result<impl Iterator<Item = &mut [f32]>, Error> {
        self.fetch_part(layer, part, Some(layer + 1))?;
        let pager = if part == AdapterPart::Values { &mut self.values } else { &mut self.gradients };
        Ok(tensors(self.entries.layers()[layer].values(), pager.page_mut(layer)))
    }

    /// Keeps the changes to what [`tensors`](Self::tensors) gave last.
    pub fn mark_changed(&mut self, part: AdapterPart) {
        self.pager(part).mark_changed();
        if part == AdapterPart::Values {
            self.forget_lengths();
        }
    }

    /// Makes `copies`, which stand for every adapter's tensors or for their gradients, equal to those.
    pub fn copy<'a>(
        &mut self,
        part: AdapterPart,
        direction: Direction,
        mut copies: impl Iterator<Item = &'a mut [f32]>,
    ) -> Result<(), Error> {
        for layer in 0..self.layers() {
            for (tensor, copy) in self.tensors(layer, part)?.zip(&mut copies) {
                match direction {
                    Direction::ToCopies => copy.copy_from_slice(tensor),
                    Direction::FromCopies => tensor.copy_from_slice(copy),
                }
            }
            if direction == Direction::FromCopies {
                self.mark_changed(part);
            }
        }
        Ok(())
    }

    fn forget_lengths(&mut self) {
        for entry in self.entries.values_mut() {
            entry.inverse_lengths = None;
        }
    }

    pub fn clear_gradients(&mut self) {
        self.gradients.clear();
    }

    /// Has `step` change each tensor, given its gradient. If that fails, the adapters are of no further use.
    pub fn update(&mut self, mut step: impl FnMut(&mut [f32], &[f32]) -> Result<(), Error>) -> Result<(), Error> {
        if std::mem::replace(&mut self.is_mid_update, true) {
            return Err(Error::UnfinishedUpdate);
        }
        self.forget_lengths();
        for (layer, entries) in self.entries.layers().iter().enumerate() {
            for pager in [&mut self.values, &mut self.gradients] {
                pager.read_ahead(layer + 1);
                pager.fetch(layer)?;
            }
            self.values.mark_changed();
            let values = tensors(entries.values(), self.values.page_mut(layer));
            for (values, gradient) in values.zip(tensors(entries.values(), self.gradients.page_mut(layer))) {
                step(values, gradient)?;
            }
        }
        self.is_mid_update = false;
        Ok(())
    }
}
