//! The loop over layers.

use tightfit_model::{Architecture, Slot};
use tightfit_quant_core::Error as TensorError;

use crate::buffers::{Buffer, Tape, Work, cut, floats};
use crate::head::{Head, Wanted};
use crate::layer::{LayerPass, norm};
use crate::ops::Cpu;
use crate::ops::elementwise::copy;
use crate::ops::linear::add_row_sum;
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
}

impl Store<'_> {
    pub fn tape(&mut self, layer: usize) -> Tape<Buffer<'_>> {
        let sizes = self.architecture.dimensions();
        let mut memory =
            &mut self.tapes[layer.saturating_sub(self.first_kept) * self.capacity.tape_len(sizes, self.tokens)..];
        Tape::new(sizes, self.capacity, self.tokens, &mut |rows, width| cut(&mut memory, rows, width))
    }

    /// Where a recomputed layer's input waits.
    fn input(&mut self, layer: usize) -> Option<Buffer<'_>> {
        let number = layer.checked_sub(self.first_trained).filter(|_| layer < self.first_kept)?;
        let hidden = self.architecture.dimensions().hidden;
        Some(cut(&mut &mut self.inputs[number * floats(self.tokens, hidden)..], self.tokens, hidden))
    }
}

pub(crate) struct Pass<'a> {
    pub architecture: &'a Architecture,
    pub weights: &'a mut dyn WeightSource,
    pub adapters: &'a Adapters,
    pub batch: &'a Batch,
    pub work: Work<Buffer<'a>>,
    pub store: Store<'a>,
    pub cpu: Cpu<'a>,
}

impl Pass<'_> {
    pub fn forward(&mut self) -> Result<(), Error> {
        let Self { architecture, weights, adapters, batch, work, store, cpu } = self;
        for (row, &token) in work.stream.rows_mut().into_iter().zip(&batch.tokens) {
            weights
                .rows(Slot::Embedding, token as usize..token as usize + 1)?
                .read_row(0, row.into_slice().expect("buffers are row-major"))?;
        }
        for (index, adapters) in adapters.layers().iter().enumerate() {
            if let Some(mut input) = store.input(index) {
                copy(&work.stream, &mut input);
            }
            // After the last layer comes the backward pass, or the next batch.
            let after = if store.capacity.training.is_some() { index.checked_sub(1) } else { Some(0) };
            let next = Some(index + 1).filter(|&next| next < architecture.dimensions().layers).or(after);
            let layer = LayerPass { architecture, index, weights: weights.layer(index, next)?, adapters, batch };
            layer.forward(&mut store.tape(index), work, cpu)?;
        }
        norm(architecture, Slot::FinalNorm, Some(weights.final_norm()?))?.forward(&work.stream, &mut work.normed);
        Ok(())
    }

    pub fn head_loss(&mut self, wanted: Option<Wanted<'_>>) -> Result<f64, Error> {
        let (slot, vocabulary) = (self.architecture.head_slot(), self.architecture.dimensions().vocabulary);
        Head { weights: self.weights, slot, vocabulary, batch: self.batch }.loss(
            &mut self.work,
            wanted,
            self.cpu.scratch,
        )
    }

    pub fn backward(&mut self, gradients: &mut Gradients) -> Result<(), Error> {
        let Self { architecture, weights, adapters, batch, work, store, cpu } = self;
        work.d_stream.fill(0.0);
        let final_norm = norm(architecture, Slot::FinalNorm, Some(weights.final_norm()?))?;
        final_norm.backward(&work.stream, &mut work.d_normed, &mut work.d_stream);
        add_row_sum(&work.d_normed, gradients.weights.get_mut(Slot::FinalNorm), cpu.scratch)?;

        let lowest = adapters.layers().len() - gradients.depth();
        let trains_embedding = gradients.weights.get(Slot::Embedding).is_some();
        for (index, adapters) in adapters.layers().iter().enumerate().skip(lowest).rev() {
            let next = if index > lowest { index - 1 } else { usize::from(index == 0) };
            let next = Some(next).filter(|&next| next < architecture.dimensions().layers);
            let layer = LayerPass { architecture, index, weights: weights.layer(index, next)?, adapters, batch };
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
