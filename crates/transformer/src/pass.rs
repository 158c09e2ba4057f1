//! The loop over layers.

use tightfit_model::{Architecture, Slot, Weights};
use tightfit_quant_core::Error as TensorError;
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayViewMut2, Axis, aview1};

use crate::buffers::{Buffer, Tape, Work, cut, floats};
use crate::head::{Head, Wanted};
use crate::layer::{LayerPass, Memory, norm, norm_backward};
use crate::ops::attention::Cache;
use crate::ops::moves::copy;
use crate::ops::norm::Norm;
use crate::ops::rope::RopeTable;
use crate::ops::{Cpu, flat, rows_mut};
use crate::{Adapters, Batch, Capacity, Error, Gradients, WeightSource};

/// Where each layer's activations go. Layers that keep none share the tape of the first that does, which runs after
/// them in the forward pass and before them in the backward pass.
pub(crate) struct Store<'a> {
    pub architecture: &'a Architecture,
    pub capacity: &'a Capacity,
    pub tokens: usize,
    pub first_trained: usize,
    pub first_kept: usize,
    pub inputs: &'a mut [f32],
    pub tapes: &'a mut [f32],
    pub caches: &'a mut [f32],
    pub work: Work<Buffer<'a>>,
    pub cpu: Cpu<'a>,
}

impl<'a> Store<'a> {
    pub fn memory(&mut self, layer: usize) -> Memory<'_, 'a> {
        let (sizes, capacity, tokens) = (self.architecture.dimensions(), self.capacity, self.tokens);
        let mut memory = &mut self.tapes[layer.saturating_sub(self.first_kept) * capacity.tape_len(sizes, tokens)..];
        let tape = Tape::new(sizes, capacity, &mut |width| cut(&mut memory, tokens, width));
        let windowed = (0..layer).filter_map(|earlier| self.architecture.window(earlier)).count();
        let mut cache = &mut self.caches[capacity.caches_len(sizes, layer, windowed)..];
        let context = capacity.cached_tokens(self.architecture.window(layer));
        let [values, gradient] = capacity.cache_widths(sizes).map(|width| cut(&mut cache, context, width));
        Memory {
            tape,
            saved: memory,
            cache: Cache { values, gradient },
            work: self.work.first(tokens),
            cpu: &mut self.cpu,
        }
    }

    /// Where a recomputed layer's input waits, and the stream.
    fn input(&mut self, layer: usize) -> Option<[ArrayViewMut2<'_, f32>; 2]> {
        let number = layer.checked_sub(self.first_trained).filter(|_| layer < self.first_kept)?;
        let hidden = self.architecture.dimensions().hidden;
        let input = cut(&mut &mut self.inputs[number * floats(self.tokens, hidden)..], self.tokens, hidden);
        Some([input, self.work.stream.view_mut()])
    }
}

/// What every layer of a pass shares.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub architecture: &'a Architecture,
    pub adapters: &'a Adapters,
    pub ropes: &'a [Option<RopeTable>; 2],
    pub batch: &'a Batch,
    /// Whether only the targets come out of the last layer.
    pub narrows: bool,
}

impl<'a> Context<'a> {
    /// `next` is the layer that will be wanted after this one.
    pub fn layer<'w>(
        self,
        weights: &'w mut dyn WeightSource,
        index: usize,
        next: Option<usize>,
    ) -> Result<LayerPass<'w>, Error>
    where
        'a: 'w,
    {
        let (Self { architecture, adapters, ropes: [rope, window_rope], batch, .. }, layers) =
            (self, self.adapters.layers().len());
        Ok(LayerPass {
            architecture,
            index,
            weights: weights.layer(index, next.filter(|&next| next < layers))?,
            adapters: &adapters.layers()[index],
            rope: window_rope.as_ref().filter(|_| architecture.window(index).is_some()).or(rope.as_ref()),
            batch,
            narrows: self.narrows && index + 1 == layers,
        })
    }

    /// The tokens that come out of the last layer.
    pub fn outputs(self) -> usize {
        if self.narrows { self.batch.targets.len() } else { self.batch.tokens() }
    }

    fn final_norm(self, weights: &Weights) -> Result<Norm<'_>, Error> {
        let place = (Slot::FinalNorm, self.architecture.dimensions().hidden);
        norm(self.architecture, place, [Slot::FinalNorm, Slot::FinalNormBias].map(|slot| weights.get(slot)))
    }

    /// The tables that a token's first vector is the sum of: each with its rows, and what they are multiplied by.
    fn tables(self) -> impl Iterator<Item = (Slot, &'a [u32], f32)> {
        let tokens = (Slot::Embedding, &self.batch.tokens[..], self.architecture.maths().embedding_scale);
        let positions = self.architecture.position_limit().map(|_| (Slot::Positions, &self.batch.positions[..], 1.0));
        [tokens].into_iter().chain(positions)
    }
}

pub(crate) struct Pass<'a> {
    pub context: Context<'a>,
    pub weights: &'a mut dyn WeightSource,
    pub store: Store<'a>,
}

impl Pass<'_> {
    /// Writes each token's first vector to `work.stream`.
    pub fn embed(&mut self) -> Result<(), Error> {
        let Work { stream, normed, .. } = &mut self.store.work;
        let vector = &mut flat(normed)[..stream.ncols()];
        stream.fill(0.0);
        for (slot, indices, scale) in self.context.tables() {
            for (row, &index) in rows_mut(stream).zip(indices) {
                self.weights.rows(slot, index as usize..index as usize + 1)?.read_row(0, vector)?;
                row.iter_mut().zip(&*vector).for_each(|(sum, value)| *sum += scale * value);
            }
        }
        Ok(())
    }

    /// Leaves the outputs at the front of `work.normed`.
    pub fn forward(&mut self) -> Result<(), Error> {
        self.embed()?;
        let (layers, Self { context, weights, store }) = (self.context.adapters.layers().len(), self);
        for index in 0..layers {
            store.input(index).into_iter().for_each(|[mut input, stream]| copy(&stream, &mut input));
            // After the last layer comes the backward pass, or the next batch.
            let after = if store.capacity.training.is_some() { index.checked_sub(1) } else { Some(0) };
            let next = if index + 1 < layers { Some(index + 1) } else { after };
            context.layer(*weights, index, next)?.forward(&mut store.memory(index))?;
        }
        let mut work = store.work.first(context.outputs());
        context.final_norm(weights.resident())?.forward(&work.stream, &mut work.normed);
        Ok(())
    }

    pub fn head_loss(&mut self, wanted: Option<Wanted<'_>>) -> Result<f64, Error> {
        let Context { architecture, batch, .. } = self.context;
        let (slot, vocabulary) = (architecture.head_slot(), architecture.dimensions().vocabulary);
        let mut head = Head { weights: self.weights, slot, vocabulary, labels: &batch.labels };
        head.loss(&mut self.store.work.first(batch.labels.len()), wanted, self.store.cpu.scratch)
    }

    pub fn backward(&mut self, gradients: &mut Gradients) -> Result<(), Error> {
        let Self { context, weights, store } = self;
        let (mut work, slots) = (store.work.first(context.outputs()), [Slot::FinalNorm, Slot::FinalNormBias]);
        let buffers = [&mut *work.stream, &mut *work.d_stream];
        norm_backward(context.final_norm(weights.resident())?, slots, buffers, gradients, &mut store.cpu)?;

        let (layers, trains_tables) = (context.adapters.layers().len(), gradients.has_tables());
        let lowest = layers - gradients.depth().max(1);
        for index in (lowest..layers).rev() {
            let next = if index > lowest { index - 1 } else { usize::from(index == 0) };
            let layer = context.layer(*weights, index, Some(next))?;
            if let Some([input, mut stream]) = store.input(index) {
                copy(&input, &mut stream);
                layer.recompute(&mut store.memory(index))?;
            }
            layer.backward(&mut store.memory(index), gradients, index > lowest || trains_tables)?;
        }
        for (slot, indices, scale) in context.tables() {
            let Some(gradient) = gradients.weights.get_mut(slot) else { continue };
            add_to_rows(gradient, indices, scale, &mut store.work.d_stream)?;
        }
        Ok(())
    }
}

fn add_to_rows(
    table: &mut ArrayRef2<f32>,
    indices: &[u32],
    scale: f32,
    rows: &mut ArrayRef2<f32>,
) -> Result<(), TensorError> {
    let needed = indices.iter().map(|&index| index as usize + 1).fold(table.nrows(), usize::max);
    TensorError::check_shape("a table's gradient", table.shape(), &[needed, rows.ncols()])?;
    for (row, &index) in rows_mut(rows).zip(indices) {
        table.index_axis_mut(Axis(0), index as usize).scaled_add(scale, &aview1(row));
    }
    Ok(())
}
