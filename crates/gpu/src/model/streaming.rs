//! Layers that come from the host as they are needed. Even and odd layers have a place each, so one can arrive while the
//! other runs. All experts share a third.

use rustc_hash::FxHashMap;
use tightfit_model::Architecture;
use tightfit_model::internal::{Base, LayerSlot, Slot, Slots, Storage, WeightSource};
use tightfit_transformer::Error;

use super::weights::upload_tensor;
use crate::context::{Gpu, HeapPlan, Region};
use crate::packed::Packed;

#[derive(Debug)]
pub(super) struct LayerStream {
    /// The slots of each layer's tensors, without its experts'.
    layers: Vec<Vec<LayerSlot>>,
    /// The whole layer that each place holds.
    held: [Option<usize>; 2],
    arriving: Option<Arrival>,
}

/// A layer that is on its way.
#[derive(Clone, Copy, Debug)]
struct Arrival {
    layer: usize,
    /// The layer that the host should read meanwhile.
    after: Option<usize>,
    /// How many of its tensors have been sent.
    sent: usize,
}

impl LayerStream {
    /// Gives every layer's tensors their places in `tensors`. Each slot has room for its largest tensor.
    pub fn place(
        architecture: &Architecture,
        storage: &Storage,
        tensors: &mut Slots<Packed>,
        plan: &mut HeapPlan,
    ) -> Result<Self, Error> {
        let in_layers = architecture.tensors().iter().filter_map(|spec| match spec.slot {
            Slot::Layer(layer, slot) => Some((layer, slot, spec)),
            _ => None,
        });
        let mut lens: FxHashMap<LayerSlot, Vec<usize>> = FxHashMap::default();
        for (_, slot, spec) in in_layers.clone() {
            let own = Packed::region_lens(storage.format_of(spec), &spec.shape)?;
            let largest = lens.entry(slot.in_first_expert()).or_default();
            largest.resize(largest.len().max(own.len()), 0);
            largest.iter_mut().zip(own).for_each(|(largest, own)| *largest = own.max(*largest));
        }

        let mut layers = vec![Vec::new(); architecture.layers().len()];
        let mut places: FxHashMap<(usize, LayerSlot), Vec<Region>> = FxHashMap::default();
        for (layer, slot, spec) in in_layers {
            let is_experts = spec.slot.expert().is_some();
            let new_regions = || lens[&slot.in_first_expert()].iter().map(|&len| plan.take(len)).collect();
            let mut regions = places
                .entry((if is_experts { 0 } else { layer % 2 }, slot.in_first_expert()))
                .or_insert_with(new_regions)
                .iter();
            let mut take = |len| regions.next().expect("the slot has room for it").slice(0..len);
            tensors.insert(spec.slot, Packed::new(storage.format_of(spec), &spec.shape, &mut take)?);
            if !is_experts {
                layers[layer].push(slot);
            }
        }
        Ok(Self { layers, held: [None; 2], arriving: None })
    }

    /// Sends what is missing of layer `index`, and has `next` be the one that [`advance`](Self::advance) sends.
    pub fn fetch(
        &mut self,
        gpu: &mut Gpu,
        host: &mut Base,
        tensors: &Slots<Packed>,
        index: usize,
        next: Option<usize>,
    ) -> Result<(), Error> {
        if self.held[index % 2] != Some(index) {
            self.expect(index, next);
            while self.arriving.is_some() {
                self.advance(gpu, host, tensors)?;
            }
        }
        if let Some(next) = next.filter(|&next| next % 2 != index % 2 && self.held[next % 2] != Some(next)) {
            // The pass is likely to go on in the same direction.
            let after = if next > index { Some(next + 1) } else { next.checked_sub(1) };
            self.expect(next, after.filter(|&after| after < self.layers.len()));
        }
        Ok(())
    }

    fn expect(&mut self, layer: usize, after: Option<usize>) {
        if self.arriving.is_none_or(|arrival| arrival.layer != layer) {
            self.held[layer % 2] = None;
            self.arriving = Some(Arrival { layer, after, sent: 0 });
        }
    }

    /// Sends the arriving layer's tensors up to its next projection. With one for each product, the copies are spread
    /// among the work that hides them.
    pub fn advance(&mut self, gpu: &mut Gpu, host: &mut Base, tensors: &Slots<Packed>) -> Result<(), Error> {
        let Some(arrival) = &mut self.arriving else { return Ok(()) };
        let on_host = host.layer(arrival.layer, arrival.after)?;
        for &slot in &self.layers[arrival.layer][arrival.sent..] {
            let place = Slot::Layer(arrival.layer, slot);
            let tensor = on_host.get(slot).ok_or(Error::Missing { what: "weight", slot: place })?;
            upload_tensor(gpu, tensor, tensors.get(place).expect("every weight has a place"));
            arrival.sent += 1;
            if matches!(slot, LayerSlot::Weight(_)) {
                return Ok(());
            }
        }
        self.held[arrival.layer % 2] = Some(arrival.layer);
        self.arriving = None;
        Ok(())
    }
}
