//! Adapters and their gradients in temporary files. One layer's are in memory at a time, or those outside the layers.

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

/// The number of the page that has a layer's adapters. The first has those outside the layers.
fn page_of(layer: Option<usize>) -> usize {
    layer.map_or(0, |layer| layer + 1)
}

/// Cuts a layer's page into the tensors of these adapters.
fn tensors<'a>(entries: impl Iterator<Item = &'a Entry>, mut page: &mut [f32]) -> impl Iterator<Item = &mut [f32]> {
    let lens = entries.flat_map(|entry| entry.shape.tensor_lens());
    lens.map(move |len| page.split_off_mut(..len).expect("the page holds the layer's adapters"))
}

impl StreamedAdapters {
    pub fn new(architecture: &Architecture, folder: &Path) -> Self {
        let pager = || Pager::new(architecture.layers().len() + 1, folder);
        Self { entries: Slots::new(architecture), values: pager(), gradients: pager(), is_mid_update: false }
    }

    /// Adds an adapter with gradients of zero. They must come in the order of their slots.
    pub fn push(&mut self, slot: Slot, adapter: &Adapter) -> Result<(), Error> {
        let page = page_of(slot.layer());
        let shape = AdapterShape::from(adapter);
        let start = self.entries.in_group(slot.layer()).map(|entry| entry.shape.values()).sum();
        for tensor in adapter.tensors() {
            self.values.append(page, tensor)?;
        }
        self.gradients.grow(page, shape.values())?;
        self.entries.insert(slot, Entry { slot, shape, start, inverse_lengths: None });
        Ok(())
    }

    /// As [`Slots::groups`].
    pub fn groups(&self) -> impl Iterator<Item = Option<usize>> + use<> {
        self.entries.groups()
    }

    pub fn shape(&self, slot: Slot) -> Option<AdapterShape> {
        Some(self.entries.get(slot)?.shape)
    }

    /// Every adapter's slot and shape, in order.
    pub fn shapes(&self) -> impl Iterator<Item = (Slot, AdapterShape)> {
        self.entries.values().map(|entry| (entry.slot, entry.shape))
    }

    pub fn room(&self) -> AdapterRoom {
        AdapterRoom::of_shapes(&self.entries, |entry| entry.shape)
    }

    /// Brings a layer's adapters into memory, and has the disk fetch those of `next`.
    pub fn fetch(&mut self, layer: Option<usize>, next: Option<usize>) -> Result<(), Error> {
        self.fetch_part(page_of(layer), AdapterPart::Values, next.map(|next| page_of(Some(next))))
    }

    fn fetch_part(&mut self, page: usize, part: AdapterPart, next: Option<usize>) -> Result<(), Error> {
        if self.is_mid_update {
            return Err(Error::UnfinishedUpdate);
        }
        let pager = self.pager(part);
        if let Some(next) = next.filter(|_| !pager.holds(page)) {
            pager.read_ahead(next);
        }
        Ok(pager.fetch(page)?)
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
        let values = &self.values.page(page_of(slot.layer()))[entry.in_page()];
        Some(entry.shape.view(values, entry.inverse_lengths.as_deref()))
    }

    /// Like [`view`](Self::view), with the gradients that a backward pass adds to.
    pub fn view_and_gradients(&mut self, slot: Slot) -> Result<Option<(AdapterView<'_>, GradientsMut<'_>)>, Error> {
        let Some(entry) = self.entries.get(slot) else { return Ok(None) };
        let page = page_of(slot.layer());
        self.gradients.fetch(page)?;
        self.gradients.mark_changed();
        let view = entry.shape.view(&self.values.page(page)[entry.in_page()], entry.inverse_lengths.as_deref());
        Ok(Some((view, entry.shape.gradients(&mut self.gradients.page_mut(page)[entry.in_page()]))))
    }

    pub fn set_inverse_lengths(&mut self, slot: Slot, inverse_lengths: Option<Vec<f32>>) {
        if let Some(entry) = self.entries.get_mut(slot) {
            entry.inverse_lengths = inverse_lengths;
        }
    }

    /// Fetches the tensors of a layer's adapters, or their gradients, for a caller that goes through the layers in
    /// order. Changes are lost unless it is [told of them](Self::mark_changed).
    pub fn tensors(
        &mut self,
        layer: Option<usize>,
        part: AdapterPart,
    ) -> Result<impl Iterator<Item = &mut [f32]>, Error> {
        let page = page_of(layer);
        self.fetch_part(page, part, Some(page + 1))?;
        let pager = if part == AdapterPart::Values { &mut self.values } else { &mut self.gradients };
        Ok(tensors(self.entries.in_group(layer), pager.page_mut(page)))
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
        for layer in self.groups() {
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
        for (page, layer) in self.groups().enumerate() {
            for pager in [&mut self.values, &mut self.gradients] {
                pager.read_ahead(page + 1);
                pager.fetch(page)?;
            }
            self.values.mark_changed();
            let values = tensors(self.entries.in_group(layer), self.values.page_mut(page));
            for (values, gradient) in values.zip(tensors(self.entries.in_group(layer), self.gradients.page_mut(page))) {
                step(values, gradient)?;
            }
        }
        self.is_mid_update = false;
        Ok(())
    }
}
