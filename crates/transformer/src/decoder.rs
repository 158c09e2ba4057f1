//! The loop over layers.

use tightfit_lora::Adapter;
use tightfit_model::{Architecture, Slot};
use tightfit_quant_core::ndarray::ArrayViewMut2;
use tightfit_quant_core::parallel::AlignedFloats;
use tightfit_quant_core::{Error as TensorError, Output, Product, Scratch, matmul};

use crate::buffers::{Buffer, Tape, Training, Work, cut, floats};
use crate::error::check_at_most;
use crate::head::{Head, Wanted};
use crate::layer::{LayerPass, norm};
use crate::ops::Cpu;
use crate::ops::elementwise::copy;
use crate::ops::linear::add_row_sum;
use crate::ops::rope::RopeTable;
use crate::{Adapters, Batch, Capacity, Error, Gradients, WeightSource};

/// All the memory that passes through a model work in. A pass allocates nothing, and runs in the caller's rayon pool.
#[derive(Debug)]
pub struct Decoder<'a> {
    architecture: &'a Architecture,
    capacity: Capacity,
    arena: AlignedFloats,
    scores: AlignedFloats,
    scratch: Scratch,
    rope: RopeTable,
}

impl<'a> Decoder<'a> {
    /// Allocates [`Capacity::footprint`].
    pub fn new(architecture: &'a Architecture, capacity: Capacity) -> Result<Self, Error> {
        let sizes = architecture.dimensions();
        capacity.footprint(sizes)?;
        Ok(Self {
            architecture,
            capacity,
            arena: AlignedFloats::new(capacity.arena_len(sizes)),
            scores: AlignedFloats::new(capacity.scores_len()),
            scratch: Scratch::new(capacity.threads),
            rope: RopeTable::new(architecture.rope_frequencies(), sizes.head_size, capacity.longest_row),
        })
    }

    /// Writes every position's logits to `out`, which is `[tokens, vocabulary]`.
    pub fn logits(
        &mut self,
        weights: &mut dyn WeightSource,
        adapters: &Adapters,
        batch: &Batch,
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<(), Error> {
        let Some(pass) = self.forward(weights, adapters, batch)? else { return Ok(()) };
        let head = pass.weights.tensor(pass.architecture.head_slot())?.matrix();
        Ok(matmul(&[Product::new(pass.work.normed.view(), head.t())], Output::Set(out), pass.cpu.scratch)?)
    }

    /// The cross-entropy, summed over the batch's targets.
    pub fn loss(&mut self, weights: &mut dyn WeightSource, adapters: &Adapters, batch: &Batch) -> Result<f64, Error> {
        self.forward(weights, adapters, batch)?.map_or(Ok(0.0), |mut pass| pass.head_loss(None))
    }

    /// Returns the summed [`loss`](Self::loss), and adds its gradient, times `loss_scale`, to `gradients`.
    pub fn accumulate(
        &mut self,
        weights: &mut dyn WeightSource,
        adapters: &Adapters,
        batch: &Batch,
        loss_scale: f32,
        gradients: &mut Gradients,
    ) -> Result<f64, Error> {
        let room = self.capacity.training.map_or(0, |training| training.layers);
        check_at_most("the depth of the backward pass", gradients.depth().max(1), room)?;
        let Some(mut pass) = self.forward(weights, adapters, batch)? else { return Ok(0.0) };
        let d_weight = gradients.weights.get_mut(pass.architecture.head_slot());
        let loss = pass.head_loss(Some(Wanted { loss_scale, d_weight }))?;
        pass.backward(gradients)?;
        Ok(loss)
    }

    /// Runs up to the final norm. `None` if the batch is empty.
    fn forward<'p>(
        &'p mut self,
        weights: &'p mut dyn WeightSource,
        adapters: &'p Adapters,
        batch: &'p Batch,
    ) -> Result<Option<Pass<'p>>, Error> {
        self.check(adapters, batch)?;
        let (architecture, capacity, tokens) = (self.architecture, &self.capacity, batch.tokens.len());
        if tokens == 0 {
            return Ok(None);
        }
        let (sizes, mut memory) = (architecture.dimensions(), self.arena.as_mut_slice());
        let work = Work::new(sizes, capacity, &mut |width| cut(&mut memory, tokens, width));
        let Training { layers, recomputed } = capacity.training.unwrap_or(Training { layers: 0, recomputed: 0 });
        let (inputs, tapes) = memory.split_at_mut(recomputed * floats(tokens, sizes.hidden));
        let first_trained = sizes.layers - layers;
        let store = Store {
            architecture,
            capacity,
            tokens,
            first_trained,
            first_kept: first_trained + recomputed,
            inputs,
            tapes,
        };
        let cpu = Cpu { scratch: &mut self.scratch, scores: self.scores.as_mut_slice(), rope: &self.rope };
        let mut pass = Pass { architecture, weights, adapters, batch, work, store, cpu };
        pass.forward()?;
        Ok(Some(pass))
    }

    fn check(&self, adapters: &Adapters, batch: &Batch) -> Result<(), Error> {
        let (sizes, capacity) = (self.architecture.dimensions(), &self.capacity);
        TensorError::check_shape("the list of adapted layers", &[adapters.layers().len()], &[sizes.layers])?;
        let ranks = adapters.layers().iter().map(|layer| layer.values().map(Adapter::rank).sum()).max();
        check_at_most("the sum of a layer's ranks", ranks.unwrap_or(0), capacity.ranks)?;
        check_at_most("the batch's length", batch.tokens.len(), capacity.tokens)?;
        check_at_most("a row's length", batch.row_lengths.iter().copied().max().unwrap_or(0), capacity.longest_row)?;
        let ids = batch.tokens.iter().map(|&token| token as usize).chain(batch.targets().map(|(_, label)| label));
        check_at_most("a token id", ids.max().unwrap_or(0), sizes.vocabulary - 1)
    }
}

/// Where each layer's activations go. Layers that keep none share the tape of the first that does, which runs after
/// them in the forward pass and before them in the backward pass.
struct Store<'a> {
    architecture: &'a Architecture,
    capacity: &'a Capacity,
    tokens: usize,
    first_trained: usize,
    first_kept: usize,
    inputs: &'a mut [f32],
    tapes: &'a mut [f32],
}

impl Store<'_> {
    fn tape(&mut self, layer: usize) -> Tape<Buffer<'_>> {
        let sizes = self.architecture.dimensions();
        let mut memory =
            &mut self.tapes[layer.saturating_sub(self.first_kept) * self.capacity.tape_len(sizes, self.tokens)..];
        Tape::new(sizes, self.capacity, &mut |width| cut(&mut memory, self.tokens, width))
    }

    /// Where a recomputed layer's input waits.
    fn input(&mut self, layer: usize) -> Option<Buffer<'_>> {
        let number = layer.checked_sub(self.first_trained).filter(|_| layer < self.first_kept)?;
        let hidden = self.architecture.dimensions().hidden;
        Some(cut(&mut &mut self.inputs[number * floats(self.tokens, hidden)..], self.tokens, hidden))
    }
}

struct Pass<'a> {
    architecture: &'a Architecture,
    weights: &'a mut dyn WeightSource,
    adapters: &'a Adapters,
    batch: &'a Batch,
    work: Work<Buffer<'a>>,
    store: Store<'a>,
    cpu: Cpu<'a>,
}

impl Pass<'_> {
    fn forward(&mut self) -> Result<(), Error> {
        let Self { architecture, weights, adapters, batch, work, store, cpu } = self;
        let embedding = weights.tensor(Slot::Embedding)?.matrix();
        for (row, &token) in work.stream.rows_mut().into_iter().zip(&batch.tokens) {
            embedding.read_row(token as usize, row.into_slice().expect("buffers are row-major"))?;
        }
        for (index, adapters) in adapters.layers().iter().enumerate() {
            if let Some(mut input) = store.input(index) {
                copy(&work.stream, &mut input);
            }
            let layer = LayerPass { architecture, index, weights: weights.layer(index)?, adapters, batch };
            layer.forward(&mut store.tape(index), work, cpu)?;
        }
        norm(architecture, Slot::FinalNorm, Some(weights.tensor(Slot::FinalNorm)?))?
            .forward(&work.stream, &mut work.normed);
        Ok(())
    }

    fn head_loss(&mut self, wanted: Option<Wanted<'_>>) -> Result<f64, Error> {
        let (weight, sizes) =
            (self.weights.tensor(self.architecture.head_slot())?.matrix(), self.architecture.dimensions());
        TensorError::check_shape("the head", &<[usize; 2]>::from(weight.dim()), &[sizes.vocabulary, sizes.hidden])?;
        Head { weight, batch: self.batch }.loss(&mut self.work, wanted, self.cpu.scratch)
    }

    fn backward(&mut self, gradients: &mut Gradients) -> Result<(), Error> {
        let Self { architecture, weights, adapters, batch, work, store, cpu } = self;
        work.d_stream.fill(0.0);
        let final_norm = norm(architecture, Slot::FinalNorm, Some(weights.tensor(Slot::FinalNorm)?))?;
        final_norm.backward(&work.stream, &mut work.d_normed, &mut work.d_stream);
        add_row_sum(&work.d_normed, gradients.weights.get_mut(Slot::FinalNorm), cpu.scratch)?;

        let lowest = adapters.layers().len() - gradients.depth();
        let trains_embedding = gradients.weights.get(Slot::Embedding).is_some();
        for (index, adapters) in adapters.layers().iter().enumerate().skip(lowest).rev() {
            let layer = LayerPass { architecture, index, weights: weights.layer(index)?, adapters, batch };
            if let Some(input) = store.input(index) {
                copy(&input, &mut work.stream);
                layer.recompute(&mut store.tape(index), work, cpu)?;
            }
            layer.backward(&mut store.tape(index), work, gradients, index > lowest || trains_embedding, cpu)?;
        }

        if let Some(d_embedding) = gradients.weights.get_mut(Slot::Embedding) {
            let sizes = architecture.dimensions();
            TensorError::check_shape(
                "the embedding's gradient",
                d_embedding.shape(),
                &[sizes.vocabulary, sizes.hidden],
            )?;
            for (row, &token) in work.d_stream.rows().into_iter().zip(&batch.tokens) {
                d_embedding.row_mut(token as usize).scaled_add(1.0, &row);
            }
        }
        Ok(())
    }
}
