//! The memory of a pass, and the ways to run one.

use tightfit_model::{Architecture, Projection, Rope};
use tightfit_quant_core::ndarray::{Array2, ArrayView2, ArrayViewMut2, s};
use tightfit_quant_core::parallel::AlignedFloats;
use tightfit_quant_core::{Error as TensorError, Output, Product, Scratch, matmul};

use crate::buffers::{Training, Work, cut, floats};
use crate::error::check_at_most;
use crate::head::{Wanted, chunks};
use crate::layer::{LayerPass, Memory};
use crate::ops::Cpu;
use crate::ops::rope::RopeTable;
use crate::pass::{Context, Pass, Store};
use crate::{AdapterRoom, Adapters, Batch, Capacity, Error, Gradients, WeightSource};

/// All the memory that passes through a model work in. A pass allocates nothing, and runs in the caller's rayon pool.
#[derive(Debug)]
pub struct Decoder<'a> {
    architecture: &'a Architecture,
    capacity: Capacity,
    arena: AlignedFloats,
    scores: AlignedFloats,
    scratch: Scratch,
    caches: Vec<f32>,
    ropes: [Option<RopeTable>; 2],
}

impl<'a> Decoder<'a> {
    /// Allocates [`Capacity::footprint`].
    pub fn new(architecture: &'a Architecture, capacity: Capacity) -> Result<Self, Error> {
        let sizes = architecture.dimensions();
        capacity.footprint(sizes)?;
        let table = |rope: Rope| RopeTable::new(rope.frequencies(), rope.gain(), sizes.head_size, capacity.longest_row);
        Ok(Self {
            architecture,
            capacity,
            arena: AlignedFloats::new(capacity.arena_len(sizes)),
            scores: AlignedFloats::new(capacity.scores_len()),
            scratch: Scratch::new(capacity.threads),
            caches: vec![0.0; capacity.caches_len(sizes, sizes.layers, sizes.windowed_layers)],
            ropes: [architecture.maths().rope, architecture.maths().window_rope].map(|rope| rope.map(table)),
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
        self.forward(weights, adapters, batch, false)?.map_or(Ok(()), |pass| write_logits(pass, out))
    }

    /// The same for the positions that have a label, whatever it is. `out` is `[targets, vocabulary]`.
    pub(crate) fn target_logits(
        &mut self,
        weights: &mut dyn WeightSource,
        adapters: &Adapters,
        batch: &Batch,
        out: ArrayViewMut2<'_, f32>,
    ) -> Result<(), Error> {
        self.forward(weights, adapters, batch, true)?.map_or(Ok(()), |pass| write_logits(pass, out))
    }

    /// The cross-entropy, summed over the batch's targets.
    pub fn loss(&mut self, weights: &mut dyn WeightSource, adapters: &Adapters, batch: &Batch) -> Result<f64, Error> {
        self.forward(weights, adapters, batch, true)?.map_or(Ok(0.0), |mut pass| pass.head_loss(None))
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
        self.check(adapters, batch)?;
        check_at_most("the batch's length with each row's past", batch.span(), self.capacity.tokens)?;
        let Some(mut pass) = self.forward(weights, adapters, batch, true)? else { return Ok(0.0) };
        let d_weight = gradients.weights.get_mut(pass.context.architecture.head_slot());
        let loss = pass.head_loss(Some(Wanted { loss_scale, d_weight }))?;
        pass.backward(gradients)?;
        Ok(loss)
    }

    /// For calibration: what enters the first layer. Only the embedding and any positions are needed.
    pub fn embed(&mut self, weights: &mut dyn WeightSource, batch: &Batch) -> Result<Array2<f32>, Error> {
        let (none, hidden) = (Adapters::new(self.architecture), self.architecture.dimensions().hidden);
        let Some(mut pass) = self.begin(weights, &none, batch, false)? else { return Ok(Array2::zeros((0, hidden))) };
        pass.embed().map(|()| pass.store.work.stream.to_owned())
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
        self.in_layer(weights, index, (batch, stream), |layer, memory| {
            layer.forward_to(projection, memory)?;
            out.assign(match projection {
                Projection::Output => &*memory.tape.attended,
                Projection::Down => &*memory.work.activated,
                _ => &*memory.work.normed,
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
        self.in_layer(weights, index, (batch, stream), |layer, memory| {
            layer.forward_half(projection, memory).map(|()| out.assign(&memory.work.stream))
        })
    }

    fn in_layer(
        &mut self,
        weights: &mut dyn WeightSource,
        index: usize,
        (batch, stream): (&Batch, ArrayView2<'_, f32>),
        run: impl FnOnce(&LayerPass<'_>, &mut Memory<'_, '_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (sizes, none) = (self.architecture.dimensions(), Adapters::new(self.architecture));
        TensorError::check_shape("the stream", stream.shape(), &[batch.tokens(), sizes.hidden])?;
        check_at_most("the layer's index", index, sizes.layers - 1)?;
        let Some(Pass { context, weights, mut store }) = self.begin(weights, &none, batch, false)? else {
            return Ok(());
        };
        store.work.stream.assign(&stream);
        run(&context.layer(weights, index, None)?, &mut store.memory(index))
    }

    /// Runs up to the final norm, for every token or, if it `narrows`, for the targets. `None` if the batch is empty.
    fn forward<'p>(
        &'p mut self,
        weights: &'p mut dyn WeightSource,
        adapters: &'p Adapters,
        batch: &'p Batch,
        narrows: bool,
    ) -> Result<Option<Pass<'p>>, Error> {
        self.begin(weights, adapters, batch, narrows)?.map(|mut pass| pass.forward().map(|()| pass)).transpose()
    }

    /// Cuts the buffers for a batch. `None` if it is empty.
    fn begin<'p>(
        &'p mut self,
        weights: &'p mut dyn WeightSource,
        adapters: &'p Adapters,
        batch: &'p Batch,
        narrows: bool,
    ) -> Result<Option<Pass<'p>>, Error> {
        self.check(adapters, batch)?;
        let (architecture, capacity, tokens) = (self.architecture, &self.capacity, batch.tokens.len());
        if tokens == 0 {
            return Ok(None);
        }
        let (sizes, mut memory) = (architecture.dimensions(), self.arena.as_mut_slice());
        let [d_keys, d_values, dropped] = capacity.spare_widths(sizes).map(|width| {
            memory.split_off_mut(..floats(capacity.tokens, width)).expect("the arena was sized by the same table")
        });
        let work = Work::new(sizes, capacity, &mut |width| cut(&mut memory, tokens, width));
        let Training { layers, recomputed } = capacity.training.unwrap_or(Training { layers: 0, recomputed: 0 });
        let (inputs, tapes) = memory.split_at_mut(recomputed * floats(tokens, sizes.hidden));
        let store = Store {
            architecture,
            capacity,
            tokens,
            first_trained: sizes.layers - layers,
            first_kept: sizes.layers - layers + recomputed,
            inputs,
            tapes,
            caches: &mut self.caches,
            work,
            cpu: Cpu {
                scratch: &mut self.scratch,
                scores: self.scores.as_mut_slice(),
                shares: [d_keys, d_values],
                dropped,
            },
        };
        Ok(Some(Pass {
            context: Context { architecture, adapters, ropes: &self.ropes, batch, narrows },
            weights,
            store,
        }))
    }

    fn check(&self, adapters: &Adapters, batch: &Batch) -> Result<(), Error> {
        let (sizes, capacity) = (self.architecture.dimensions(), &self.capacity);
        TensorError::check_shape("the list of adapted layers", &[adapters.layers().len()], &[sizes.layers])?;
        let needed = AdapterRoom::of(adapters);
        check_at_most("the sum of a layer's ranks", needed.ranks, capacity.adapters.ranks)?;
        check_at_most("the number of a layer's magnitudes", needed.magnitudes, capacity.adapters.magnitudes)?;
        check_at_most("the batch's length", batch.tokens.len(), capacity.tokens)?;
        let longest = capacity.longest_row.min(self.architecture.position_limit().unwrap_or(usize::MAX));
        for row in &batch.rows {
            check_at_most("a row's past", row.past, capacity.context)?;
            check_at_most("a row's length", row.past + row.len, longest)?;
        }
        let room = batch.rows.first().map_or(0, |row| row.len.min(capacity.context - row.past));
        check_at_most("the number of tokens to remember", batch.remembered, room)?;
        let highest = batch.tokens.iter().chain(&batch.labels).max();
        check_at_most("a token id", highest.map_or(0, |&id| id as usize), sizes.vocabulary - 1)
    }
}

fn write_logits(mut pass: Pass<'_>, mut out: ArrayViewMut2<'_, f32>) -> Result<(), Error> {
    let (architecture, outputs) = (pass.context.architecture, pass.context.outputs());
    let (hidden, vocabulary) = (pass.store.work.first(outputs).normed, architecture.dimensions().vocabulary);
    TensorError::check_shape("the output", out.shape(), &[outputs, vocabulary])?;
    for chunk in chunks(vocabulary).filter(|_| outputs > 0) {
        let (out, head) = (out.slice_mut(s![.., chunk.clone()]), pass.weights.rows(architecture.head_slot(), chunk)?);
        matmul(&[Product::new(hidden.view(), head.t())], Output::Set(out), pass.store.cpu.scratch)?;
    }
    Ok(())
}
