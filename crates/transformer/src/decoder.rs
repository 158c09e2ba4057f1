//! The memory of a pass, and the ways to run one.

use tightfit_model::{Architecture, Projection};
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2, s};
use tightfit_quant_core::parallel::AlignedFloats;
use tightfit_quant_core::{Error as TensorError, Output, Product, Scratch, matmul};

use crate::buffers::{Buffer, Tape, Training, Work, cut, floats};
use crate::error::check_at_most;
use crate::head::{Wanted, chunks};
use crate::layer::LayerPass;
use crate::ops::Cpu;
use crate::ops::rope::RopeTable;
use crate::pass::{Pass, Store};
use crate::{AdapterRoom, Adapters, Batch, Capacity, Error, Gradients, WeightSource};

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
        mut out: ArrayViewMut2<'_, f32>,
    ) -> Result<(), Error> {
        let vocabulary = self.architecture.dimensions().vocabulary;
        TensorError::check_shape("the output", out.shape(), &[batch.tokens(), vocabulary])?;
        let Some(pass) = self.forward(weights, adapters, batch)? else { return Ok(()) };
        for chunk in chunks(vocabulary) {
            let (out, head) =
                (out.slice_mut(s![.., chunk.clone()]), pass.weights.rows(pass.architecture.head_slot(), chunk)?);
            matmul(&[Product::new(pass.work.normed.view(), head.t())], Output::Set(out), pass.cpu.scratch)?;
        }
        Ok(())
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

    /// For calibration: writes to `out` what a projection of layer `index` is given, when `stream` enters the half of
    /// the layer that it is in. Only that layer's weights are needed.
    pub fn projection_input(
        &mut self,
        weights: &mut dyn WeightSource,
        (index, projection): (usize, Projection),
        (batch, stream): (&Batch, ArrayView2<'_, f32>),
        mut out: ArrayViewMut2<'_, f32>,
    ) -> Result<(), Error> {
        let inputs = self.architecture.dimensions().shape_of(projection)[1];
        TensorError::check_shape("the output", out.shape(), &[batch.tokens(), inputs])?;
        self.in_layer(weights, index, (batch, stream), |layer, tape, work, cpu| {
            layer.forward_to(projection, tape, work, cpu)?;
            out.assign(match projection {
                Projection::Output => &*tape.attended,
                Projection::Down => &*work.activated,
                _ => &*work.normed,
            });
            Ok(())
        })
    }

    /// For calibration: writes to `out` what `stream` becomes in the half of layer `index` that `projection` is in.
    pub fn advance(
        &mut self,
        weights: &mut dyn WeightSource,
        (index, projection): (usize, Projection),
        (batch, stream): (&Batch, ArrayView2<'_, f32>),
        mut out: ArrayViewMut2<'_, f32>,
    ) -> Result<(), Error> {
        TensorError::check_shape("the output", out.shape(), stream.shape())?;
        self.in_layer(weights, index, (batch, stream), |layer, tape, work, cpu| {
            layer.forward_half(projection, tape, work, cpu).map(|()| out.assign(&work.stream))
        })
    }

    fn in_layer(
        &mut self,
        weights: &mut dyn WeightSource,
        index: usize,
        (batch, stream): (&Batch, ArrayView2<'_, f32>),
        run: impl FnOnce(&LayerPass<'_>, &mut Tape<Buffer<'_>>, &mut Work<Buffer<'_>>, &mut Cpu<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (sizes, none) = (self.architecture.dimensions(), Adapters::new(self.architecture));
        TensorError::check_shape("the stream", stream.shape(), &[batch.tokens(), sizes.hidden])?;
        check_at_most("the layer's index", index, sizes.layers - 1)?;
        let Some(Pass { architecture, weights, mut work, mut store, mut cpu, .. }) =
            self.begin(weights, &none, batch)?
        else {
            return Ok(());
        };
        work.stream.assign(&stream);
        let layer = LayerPass {
            architecture,
            index,
            weights: weights.layer(index, None)?,
            adapters: &none.layers()[index],
            batch,
        };
        run(&layer, &mut store.tape(index), &mut work, &mut cpu)
    }

    /// Runs up to the final norm. `None` if the batch is empty.
    fn forward<'p>(
        &'p mut self,
        weights: &'p mut dyn WeightSource,
        adapters: &'p Adapters,
        batch: &'p Batch,
    ) -> Result<Option<Pass<'p>>, Error> {
        self.begin(weights, adapters, batch)?.map(|mut pass| pass.forward().map(|()| pass)).transpose()
    }

    /// Cuts the buffers for a batch. `None` if it is empty.
    fn begin<'p>(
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
        Ok(Some(Pass { architecture, weights, adapters, batch, work, store, cpu }))
    }

    fn check(&self, adapters: &Adapters, batch: &Batch) -> Result<(), Error> {
        let (sizes, capacity) = (self.architecture.dimensions(), &self.capacity);
        TensorError::check_shape("the list of adapted layers", &[adapters.layers().len()], &[sizes.layers])?;
        let needed = AdapterRoom::of(adapters);
        check_at_most("the sum of a layer's ranks", needed.ranks, capacity.adapters.ranks)?;
        check_at_most("the number of a layer's magnitudes", needed.magnitudes, capacity.adapters.magnitudes)?;
        check_at_most("the batch's length", batch.tokens.len(), capacity.tokens)?;
        check_at_most("a row's length", batch.row_lengths.iter().copied().max().unwrap_or(0), capacity.longest_row)?;
        let ids = batch.tokens.iter().map(|&token| token as usize).chain(batch.targets().map(|(_, label)| label));
        check_at_most("a token id", ids.max().unwrap_or(0), sizes.vocabulary - 1)
    }
}
