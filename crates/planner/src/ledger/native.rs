//! tightfit's own trainer: the footprints that its parts allocate from.

use tightfit_lora::Adapter;
use tightfit_model::{Base, CheckpointWriter, Dimensions, LayerSlot, Slot, Slots, Storage, Streamed, Tensor};
use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::Array2;
use tightfit_transformer::{AdapterRoom, Batch, Capacity, Footprint, Generator};

use super::{Case, Entry, F32, Ledger, is_table, total};
use crate::{Error, Method, Phase, Shape, Task};

/// Bounds what describes one tensor: its name and shape in file headers, the architecture and the optimizer.
const DESCRIPTION_BYTES: usize = 1024;
/// Bounds file buffers, the plan itself and the thread pool's queues.
const FIXED_BYTES: usize = 64 << 10;

impl Case<'_> {
    pub(super) fn native(&self) -> Result<Ledger, Error> {
        let (storage, sizes) = (self.job.storage(self.census.outline)?, self.census.outline.dimensions());
        let mut held = Vec::from(self.base(&storage)?);
        if self.job.task == Task::Export {
            let bookkeeping = held[held.len() - 1];
            let phases = vec![
                (Phase::Prepare, vec![]),
                (Phase::Save, vec![bookkeeping, ("scratch", self.exporting(&storage)?)]),
            ];
            return Ok(Ledger { phases, at_rest: vec![bookkeeping], reserve: 0.0 });
        }
        let mut load = vec![("scratch", self.packing(&storage)?)];
        let trained = if self.job.task == Task::Train { self.trained()?.into() } else { vec![] };
        if self.job.loftq {
            load = std::cmp::max_by(load, vec![trained[0], ("scratch", self.correcting()?)], |a, b| {
                total(a).total_cmp(&total(b))
            });
        }
        let mut phases = vec![(Phase::Prepare, vec![]), (Phase::Load, [&held[..], &load].concat())];
        held.extend(trained);
        let passes = |capacity| match sizes {
            Some(sizes) => passes(capacity, sizes, |sizes, capacity| capacity.footprint(sizes)),
            None => Ok(vec![("activations", F32 * self.linear_activations())]),
        };
        let mut add = |phase, own: Vec<Entry>| phases.push((phase, [&held[..], &own].concat()));
        if self.job.task == Task::Train {
            add(Phase::Step, passes(self.training_capacity())?);
        }
        if let Some(shape) = self.evaluation {
            add(Phase::Evaluate, passes(self.capacity(shape))?);
        }
        if let Some((shape, sizes)) = self.generation.zip(sizes) {
            add(Phase::Generate, self.generating(shape, sizes)?);
        } else if self.job.task == Task::Inference {
            add(Phase::Generate, passes(self.capacity(self.shape))?);
        }
        if self.job.task == Task::Train {
            let transposing = self.census.kinds.iter().map(|kind| kind.spec.transposing_bytes()).max().unwrap_or(0);
            let writing = if self.job.trains_weights() { CheckpointWriter::WORKING_BYTES + transposing } else { 0 };
            add(Phase::Save, vec![("scratch", writing as f64)]);
        }
        Ok(Ledger { phases, at_rest: held, reserve: 0.0 })
    }

    fn generating(&self, shape: Shape, sizes: &Dimensions) -> Result<Vec<Entry>, Error> {
        let mut entries = passes(self.capacity(shape), sizes, Generator::footprint)?;
        let sequences = if self.job.task == Task::Inference { self.job.batch_size() } else { 1 };
        let (_, cache) = entries.iter_mut().find(|(name, _)| *name == "kv_cache").expect("passes have a cache");
        // A family that tightfit does not run may have latent or recurrent layers, which cache less.
        *cache = match self.census.outline.obstacle() {
            None => *cache * sequences as f64,
            Some(_) => F32 * self.cached_values(sequences, shape.cached),
        };
        Ok(entries)
    }

    /// The room for forward passes of this shape.
    pub fn capacity(&self, shape: Shape) -> Capacity {
        let (job, layers) = (self.job, self.adapted.layers.iter());
        let magnitudes = layers.clone().map(|layer| layer.outputs).max().filter(|_| job.method == Method::Dora);
        let ranks = layers.map(|layer| layer.ranks(job.rank)).max().unwrap_or(0);
        let room = match job.task {
            Task::Train => AdapterRoom::new(ranks, magnitudes.unwrap_or(0), job.dropout > 0.0),
            _ => self.loaded,
        };
        shape.capacity(job.threads).with_adapters(room)
    }

    /// LoftQ holds one original weight, and a second adapter.
    fn correcting(&self) -> Result<f64, Error> {
        let mut most = 0;
        for &(kind, own_rank) in self.adapted.counts.keys() {
            let (spec, stored) = (self.census.kinds[kind].spec, Storage::default());
            let (rows, columns) = spec.matrix_shape();
            let adapter = size_of::<f32>() * (rows + columns) * own_rank.unwrap_or(self.job.rank);
            most = most.max(stored.footprint(spec)? + stored.working_bytes(spec)?.max(adapter));
        }
        Ok((most + Scratch::footprint(self.job.threads)) as f64)
    }

    /// An export holds one projection, and a piece of any other tensor.
    fn exporting(&self, storage: &Storage) -> Result<f64, Error> {
        let mut most = 0;
        for spec in self
            .census
            .kinds
            .iter()
            .map(|kind| kind.spec)
            .filter(|spec| spec.is_projection() || spec.stored.scheme().is_some())
        {
            most = most.max(storage.footprint(spec)? + storage.working_bytes(spec)?.max(spec.transposing_bytes()));
        }
        Ok((most + CheckpointWriter::WORKING_BYTES + Scratch::footprint(self.job.threads)) as f64)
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
        let lengths: usize = self.adapted.layers.iter().map(|layer| layer.outputs).sum();
        let cached_lengths = if self.job.method == Method::Dora { F32 * lengths as f64 } else { 0.0 };
        Ok([
            ("adapters", if self.job.has_adapters() { values + cached_lengths } else { 0.0 }),
            ("gradients", values),
            ("optimizer", moments),
        ])
    }
}

type Measure = fn(&Dimensions, Capacity) -> Result<Footprint, tightfit_transformer::Error>;

fn passes(capacity: Capacity, sizes: &Dimensions, measure: Measure) -> Result<Vec<Entry>, Error> {
    // Experts make a layer wider than any config's single field can, and so than the decoder's own checks allow for.
    if capacity.tokens() as f64 * sizes.intermediate as f64 * sizes.layers as f64 > 1e17 {
        return Err(Error::TooLarge);
    }
    let footprint = measure(sizes, capacity)?;
    let scratch = footprint.scratch + Batch::footprint(capacity.tokens());
    Ok(vec![
        ("activations", footprint.activations as f64),
        ("logits", footprint.logits as f64),
        ("kv_cache", footprint.cache as f64),
        ("scratch", scratch as f64),
    ])
}
