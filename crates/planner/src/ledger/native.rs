//! tightfit's own trainer: the footprints that its parts allocate from.

use tightfit_lora::Adapter;
use tightfit_model::{Base, CheckpointWriter, Dimensions, LayerSlot, Slot, Slots, Storage, Streamed, Tensor};
use tightfit_quant_core::ndarray::Array2;
use tightfit_transformer::{AdapterRoom, Batch, Capacity};

use super::{Case, Entry, F32, Ledger, is_table};
use crate::{Error, Method, Phase, Shape, Task};

/// Bounds what describes one tensor: its name and shape in file headers, the architecture and the optimizer.
const DESCRIPTION_BYTES: usize = 1024;
/// Bounds file buffers, the plan itself and the thread pool's queues.
const FIXED_BYTES: usize = 64 << 10;

impl Case<'_> {
    pub(super) fn native(&self) -> Result<Ledger, Error> {
        let (storage, sizes) = (self.job.storage(self.census.outline)?, self.census.outline.dimensions());
        let mut held = Vec::from(self.base(&storage)?);
        let load = [&held[..], &[("scratch", self.packing(&storage)?)]].concat();
        let mut phases = vec![(Phase::Prepare, vec![]), (Phase::Load, load)];
        if self.job.task == Task::Train {
            held.extend(self.trained()?);
        }
        let passes = |capacity| match sizes {
            Some(sizes) => passes(capacity, sizes),
            None => Ok(vec![("activations", F32 * self.linear_activations())]),
        };
        let mut add = |phase, own: Vec<Entry>| phases.push((phase, [&held[..], &own].concat()));
        match self.job.task {
            Task::Train => add(Phase::Step, passes(self.training_capacity())?),
            Task::Evaluate => {}
            Task::Inference => {
                let cache = vec![("kv_cache", F32 * self.cached_values())];
                // A prompt is taken in pieces, each of which attends to the whole context.
                let piece = Shape::for_evaluation(1, usize::MAX, self.job.seq_len).tokens.max(self.job.batch_size());
                let piece = Capacity::new(piece, piece, self.job.threads);
                add(Phase::Generate, [cache, passes(piece)?].concat());
            }
        }
        if let Some(shape) = self.evaluation {
            add(Phase::Evaluate, passes(self.capacity(shape))?);
        }
        if self.job.task == Task::Train {
            let writing = if self.job.trains_weights() { CheckpointWriter::WORKING_BYTES } else { 0 };
            add(Phase::Save, vec![("scratch", writing as f64)]);
        }
        Ok(Ledger { phases, reserve: 0.0 })
    }

    /// The room for forward passes of this shape.
    pub fn capacity(&self, shape: Shape) -> Capacity {
        let most =
            |width: fn(&crate::census::Widths) -> usize| self.adapted.layers.iter().map(width).max().unwrap_or(0);
        let magnitudes = if self.job.method == Method::Dora { most(|layer| layer.outputs) } else { 0 };
        let room = match self.job.task {
            Task::Train => AdapterRoom::new(most(|layer| layer.adapters) * self.job.rank, magnitudes),
            _ => self.loaded,
        };
        Capacity::new(shape.tokens, shape.longest_row, self.job.threads).with_adapters(room)
    }

    pub fn training_capacity(&self) -> Capacity {
        self.capacity(self.shape)
            .with_backward(self.census.depth(self.job, self.adapted), self.tactics.recomputed_layers)
    }

    /// What is there from loading on.
    fn base(&self, storage: &Storage) -> Result<[Entry; 4], Error> {
        let (outline, streamed) = (self.census.outline, self.tactics.streamed);
        let (mut resident, mut read) = (Vec::new(), Vec::new());
        for spec in self.census.kinds.iter().map(|kind| kind.spec) {
            let bytes = storage.footprint(spec)? as f64;
            read.push(if streamed.covers(spec) && !is_table(spec) { bytes } else { 0.0 });
            resident.push(match (streamed.covers(spec), is_table(spec)) {
                (false, _) => bytes,
                (true, false) => 0.0,
                (true, true) => {
                    let (rows, columns) = spec.matrix_shape();
                    let rows = Streamed::table_rows(spec.slot, outline.head_slot()).min(rows);
                    storage.format_of(spec).footprint(&[rows, columns])? as f64
                }
            });
        }
        let [mut weights, embeddings, head] = self.weights(&resident);
        weights.1 += 2.0 * self.layer_buffer(&read);

        let layers = outline.layers().len();
        let containers = Slots::<Tensor>::footprint(layers)
            + Slots::<Adapter>::footprint(layers)
            + Slots::<tightfit_lora::Gradients>::footprint(layers)
            + Slots::<Array2<f32>>::footprint(layers);
        let trainable: usize = self.census.trainable(self.job, self.adapted).iter().map(|(_, count)| count).sum();
        let descriptions = DESCRIPTION_BYTES * (outline.tensors().len() + trainable);
        Ok([weights, embeddings, head, ("bookkeeping", (containers + descriptions + FIXED_BYTES) as f64)])
    }

    /// What loading takes for a moment, beyond the base.
    fn packing(&self, storage: &Storage) -> Result<f64, Error> {
        let streamed = self.tactics.streamed;
        let mut for_disk = if streamed == Streamed::Nothing { 0 } else { Base::WORKING_BYTES };
        let (mut stays, mut passes) = (vec![0.0; self.census.kinds.len()], vec![0.0; self.census.kinds.len()]);
        for (index, spec) in self.census.kinds.iter().map(|kind| kind.spec).enumerate() {
            if streamed.covers(spec) {
                for_disk = for_disk.max(storage.working_bytes(spec)?);
            } else {
                (stays[index], passes[index]) = (storage.footprint(spec)? as f64, storage.working_bytes(spec)? as f64);
            }
        }
        Ok(self.census.overshoot(&stays, &passes).max(for_disk as f64))
    }

    /// A buffer that layers are read into replaces a tensor at a time, so it may hold the largest of each slot.
    fn layer_buffer(&self, bytes: &[f64]) -> f64 {
        let mut slots: Vec<(LayerSlot, f64)> = Vec::new();
        for (kind, &bytes) in self.census.kinds.iter().zip(bytes) {
            let Slot::Layer(_, slot) = kind.spec.slot else { continue };
            match slots.iter_mut().find(|(known, _)| *known == slot) {
                Some((_, most)) => *most = most.max(bytes),
                None => slots.push((slot, bytes)),
            }
        }
        self.census.largest_layer(bytes).max(slots.iter().map(|(_, bytes)| bytes).sum())
    }

    /// What training adds for good.
    fn trained(&self) -> Result<[Entry; 3], Error> {
        let (precision, mut moments) = (self.job.optimizer().precision(), 0.0);
        for (len, count) in self.census.trainable(self.job, self.adapted) {
            moments += precision.footprint(len)? as f64 * count as f64;
        }
        let values = F32 * self.trainable_params();
        Ok([
            ("adapters", if self.job.has_adapters() { values } else { 0.0 }),
            ("gradients", values),
            ("optimizer", moments),
        ])
    }
}

fn passes(capacity: Capacity, sizes: &Dimensions) -> Result<Vec<Entry>, Error> {
    // Experts make a layer wider than any config's single field can, and so than the decoder's own checks allow for.
    if capacity.tokens() as f64 * sizes.intermediate as f64 * sizes.layers as f64 > 1e17 {
        return Err(Error::TooLarge);
    }
    let footprint = capacity.footprint(sizes)?;
    let scratch = footprint.scratch + Batch::footprint(capacity.tokens());
    Ok(vec![
        ("activations", footprint.activations as f64),
        ("logits", footprint.logits as f64),
        ("scratch", scratch as f64),
    ])
}
