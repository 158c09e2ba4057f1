//! What a device must do to run a decoder. The layer loop is written once, over these traits.

mod arguments;
mod stash;
mod train;
mod view;

use std::fmt::Debug;
use std::ops::Range;

use tightfit_lora::internal::AdapterShape;
use tightfit_model::Architecture;
use tightfit_model::internal::{Activation, NormSpec, Slot};
use tightfit_quant_core::internal::SumOrder;

pub(crate) use arguments::STATISTICS;
pub use arguments::{
    Attention, Cache, Convolution, DeltaRule, Dropout, Head, Linear, Lookup, NO_ROW, Rotation, RowSource, STATE_STRIP,
    SequencePlaces, Targets,
};
pub use stash::{Place, StashBytes, StashFormat, Store};
pub use train::{AdapterPart, HostParameters, StoreMoments, Train, Update};
pub use view::{Buffers, Destination, Operand, View};

use crate::{AdapterRoom, Capacity, Error};

/// The operations of a decoder's forward and backward passes, on a device that holds one model.
///
/// The device owns the weights, the adapters and their gradients, and operations name those by their slots. It also
/// owns the buffers, and operations name parts of those by [`View`]s. The views that one call is given never overlap.
/// A name such as `d_x` stands for the gradient of the loss with respect to `x`.
///
/// Matrices that are needed again much later wait in the *stash*, where no operation works on them. Its parts are named by
/// [`Place`]s.
///
/// A backward operation adds to the gradient of each of its weights and adapters that is trained. A device may queue
/// its work, and report a failure from the next operation that copies something to the host.
pub trait Ops {
    /// The handle of a buffer of f32 values on the device.
    type Buffer: Copy + Debug + Send;

    /// Every matrix that the decoder places in a buffer starts at a multiple of this many values.
    const ALIGNMENT: usize;

    /// Whether a matrix has the same offset in every batch. Otherwise a batch's matrices are packed together, so that a
    /// small batch touches little memory.
    const HAS_FIXED_PLACES: bool;

    /// Allocates buffers of these `lengths`, a stash, and any scratch memory that operations on batches of `capacity` need.
    ///
    /// # Errors
    /// If the device has too little memory or lacks the capacity's precision, or the disk has no room.
    fn allocate(
        &mut self,
        architecture: &Architecture,
        capacity: &Capacity,
        lengths: Buffers<usize>,
        stash: StashBytes,
    ) -> Result<Buffers<Self::Buffer>, Error>;

    /// Frees the memory of the buffers and of the stash. The model stays.
    fn release(&mut self);

    /// Says how the coming pass must sum. Unless that is the fastest way, a token's results must not depend on the
    /// other tokens of its batch.
    fn set_sum_order(&mut self, order: SumOrder);

    /// Copies row-major `values` from the host to the device.
    fn upload(&mut self, values: &[f32], to: View<Self::Buffer>);

    /// Copies a matrix from the device to the host, in row-major order.
    ///
    /// # Errors
    /// If the device failed in this or an earlier operation.
    fn download(&mut self, from: View<Self::Buffer>, out: &mut [f32]) -> Result<(), Error>;

    /// Copies a matrix that has no gaps to the stash. If that rounds its values, `from` is rounded too, so that the pass
    /// goes on with what it will later get back.
    ///
    /// # Errors
    /// If the disk fails.
    fn stash(&mut self, from: View<Self::Buffer>, to: Place) -> Result<(), Error>;

    /// Copies stashed values to a matrix that has no gaps.
    ///
    /// # Errors
    /// If the disk fails.
    fn unstash(&mut self, from: Place, to: View<Self::Buffer>) -> Result<(), Error>;

    /// Says that this many stashed values will soon be needed. A device that can fetch them meanwhile should.
    fn read_ahead(&mut self, _from: Place, _values: usize) {}

    /// Rounds a matrix that has no gaps as stashing it in [`StashFormat::Bf16`] would.
    fn round_to_bf16(&mut self, matrix: View<Self::Buffer>);

    /// Makes the weights and adapters of layer `index` ready, until another layer is fetched. `next` is the layer that will be
    /// fetched after it, if that is known.
    ///
    /// # Errors
    /// If streamed weights cannot be read.
    fn fetch_layer(&mut self, index: usize, next: Option<usize>) -> Result<(), Error>;

    /// Makes the weights of one of the fetched layer's experts ready, until another expert is fetched. `next` is as for layers.
    ///
    /// # Errors
    /// If streamed weights cannot be read.
    fn fetch_expert(&mut self, layer: usize, expert: usize, next: Option<usize>) -> Result<(), Error>;

    /// The shape of the adapter on the weight in `slot`, if that has one.
    fn adapter_shape(&self, slot: Slot) -> Option<AdapterShape>;

    /// Whether the weight in `slot`, or an adapter on it, has a gradient.
    fn is_trained(&self, slot: Slot) -> bool;

    /// The room that the model's adapters need in a pass.
    fn adapter_room(&self) -> AdapterRoom;

    /// The number of values that the adapter on `weight` saves for the backward pass of this many tokens.
    fn saved_len(&self, weight: Slot, tokens: usize) -> usize;

    /// Works out the lengths of the rows of DoRA's merged weights now, and not in every pass, where for a few tokens
    /// they are most of the cost. They are kept until the adapters next change.
    ///
    /// # Errors
    /// If streamed weights cannot be read.
    fn cache_dora_lengths(&mut self, architecture: &Architecture) -> Result<(), Error>;

    /// Sets every value of `out`.
    fn fill(&mut self, value: f32, out: View<Self::Buffer>);

    /// Copies `from` to `to`.
    fn copy(&mut self, from: View<Self::Buffer>, to: View<Self::Buffer>);

    /// Adds `from` to `to`.
    fn add(&mut self, from: View<Self::Buffer>, to: View<Self::Buffer>);

    /// Multiplies each value of a matrix by `factor`.
    fn scale(&mut self, factor: f32, matrix: View<Self::Buffer>);

    /// Multiplies each value of a matrix by the one value of the weight in `slot`, which gets no gradient.
    ///
    /// # Errors
    /// If the weight is not loaded.
    fn scale_by(&mut self, slot: Slot, matrix: View<Self::Buffer>) -> Result<(), Error>;

    /// Multiplies each row of a matrix by its own factor.
    fn scale_rows(&mut self, factors: &[f32], matrix: View<Self::Buffer>);

    /// Writes the dot product of each row of `left` with that of `right` to `out`, which is one column.
    fn row_dots(&mut self, left: View<Self::Buffer>, right: View<Self::Buffer>, out: View<Self::Buffer>);

    /// Computes `scale` times the product of two matrices, in f32.
    ///
    /// # Errors
    /// If their shapes do not fit.
    fn multiply(
        &mut self,
        operands: [Operand<Self::Buffer>; 2],
        scale: f32,
        out: Destination<Self::Buffer>,
    ) -> Result<(), Error>;

    /// Copies the rows of `from` at `indices` to `to`.
    fn pick_rows(&mut self, indices: &[u32], from: View<Self::Buffer>, to: View<Self::Buffer>);

    /// Adds the rows of `from` to those of `to` at `indices`, which all differ.
    fn add_to_rows(&mut self, indices: &[u32], from: View<Self::Buffer>, to: View<Self::Buffer>);

    /// Moves the rows at `indices`, which ascend, to the front of `matrix`.
    fn gather_rows(&mut self, indices: &[u32], matrix: View<Self::Buffer>);

    /// Moves the first rows of `matrix` back to `indices`, and sets all others to zero.
    fn scatter_rows(&mut self, indices: &[u32], matrix: View<Self::Buffer>);

    /// Adds a row of a table to each row of `out`.
    ///
    /// # Errors
    /// If the table cannot be read.
    fn embed(&mut self, lookup: Lookup<'_>, out: View<Self::Buffer>) -> Result<(), Error>;

    /// The backward pass of [`embed`](Self::embed).
    ///
    /// # Errors
    /// If streamed adapters cannot be read.
    fn embed_backward(&mut self, lookup: Lookup<'_>, d_out: View<Self::Buffer>) -> Result<(), Error>;

    /// Normalises `x` into `out`. A row may hold several vectors of the norm's width, such as a token's heads.
    ///
    /// # Errors
    /// If the norm's weight is not loaded.
    fn norm(&mut self, norm: &NormSpec, x: View<Self::Buffer>, out: View<Self::Buffer>) -> Result<(), Error>;

    /// Turns `gradient` from that of the norm's output into that of `x`. It may overwrite `x`.
    ///
    /// # Errors
    /// If the norm's weight is not loaded.
    fn norm_backward(
        &mut self,
        norm: &NormSpec,
        x: View<Self::Buffer>,
        gradient: View<Self::Buffer>,
    ) -> Result<(), Error>;

    /// Computes `x·Wᵀ`, with any bias and any LoRA or DoRA adapter.
    ///
    /// # Errors
    /// If the weight is not loaded, or a shape is wrong.
    fn linear(
        &mut self,
        linear: Linear<'_, Self::Buffer>,
        x: View<Self::Buffer>,
        y: Destination<Self::Buffer>,
    ) -> Result<(), Error>;

    /// Saves what [`linear`](Self::linear) would for the backward pass, without computing the output.
    ///
    /// # Errors
    /// If the weight is not loaded, or a shape is wrong.
    fn linear_save(&mut self, linear: Linear<'_, Self::Buffer>, x: View<Self::Buffer>) -> Result<(), Error>;

    /// The backward pass of [`linear`](Self::linear). The gradient of `x` is computed only if `d_x` is given.
    ///
    /// # Errors
    /// If the weight is not loaded, or a shape is wrong.
    fn linear_backward(
        &mut self,
        linear: Linear<'_, Self::Buffer>,
        x: View<Self::Buffer>,
        d_y: View<Self::Buffer>,
        d_x: Option<Destination<Self::Buffer>>,
    ) -> Result<(), Error>;

    /// Turns each head of each token by the token's position, in place.
    fn rope(&mut self, rotation: Rotation<'_, Self::Buffer>, heads: View<Self::Buffer>);

    /// Turns the heads' gradients back, in place.
    fn rope_backward(&mut self, rotation: Rotation<'_, Self::Buffer>, d_heads: View<Self::Buffer>);

    /// Computes causal attention, and adds to the cache. A row of `qkv` is a token's queries, keys and values.
    fn attention(
        &mut self,
        attention: Attention<'_>,
        qkv: View<Self::Buffer>,
        cache: Cache<Self::Buffer>,
        out: View<Self::Buffer>,
    );

    /// Computes causal attention in generation. Each row's past is that of its own sequence in `cached`, and its tokens
    /// are then added there. A token's result must not depend on how many of those before it are in its row.
    fn attention_in_sequences(
        &mut self,
        attention: Attention<'_>,
        places: SequencePlaces,
        qkv: View<Self::Buffer>,
        cached: View<Self::Buffer>,
        out: View<Self::Buffer>,
    );

    /// Replaces `qkv` with its gradient. The gradient of each row's past is added to the cache's, and then the tokens
    /// that this batch caches take theirs out of it.
    fn attention_backward(
        &mut self,
        attention: Attention<'_>,
        qkv: View<Self::Buffer>,
        cache: Cache<Self::Buffer>,
        d_out: View<Self::Buffer>,
    );

    /// Writes the convolution of `x` to `out`, and brings any states up to date.
    ///
    /// # Errors
    /// If the taps are not loaded.
    fn convolve(
        &mut self,
        convolution: Convolution<'_, Self::Buffer>,
        x: View<Self::Buffer>,
        out: View<Self::Buffer>,
    ) -> Result<(), Error>;

    /// Replaces `x` with its gradient. It may overwrite `d_out`.
    ///
    /// # Errors
    /// If the taps are not loaded.
    fn convolve_backward(
        &mut self,
        convolution: Convolution<'_, Self::Buffer>,
        x: View<Self::Buffer>,
        d_out: View<Self::Buffer>,
    ) -> Result<(), Error>;

    /// Writes the rule's `[tokens, values]` result to `out`, and brings any states up to date.
    ///
    /// # Errors
    /// If its parameters are not loaded.
    fn delta_rule(&mut self, rule: DeltaRule<'_, Self::Buffer>, out: View<Self::Buffer>) -> Result<(), Error>;

    /// Replaces the rule's features and controls with their gradients.
    ///
    /// # Errors
    /// If its parameters are not loaded.
    fn delta_rule_backward(
        &mut self,
        rule: DeltaRule<'_, Self::Buffer>,
        d_out: View<Self::Buffer>,
    ) -> Result<(), Error>;

    /// Writes `function(gate) · up` to `out`, or `function(up)` if there is no gate.
    fn activation(
        &mut self,
        function: Activation,
        gate: Option<View<Self::Buffer>>,
        up: View<Self::Buffer>,
        out: View<Self::Buffer>,
    );

    /// Replaces `gate` and `up` with their gradients.
    fn activation_backward(
        &mut self,
        function: Activation,
        gate: Option<View<Self::Buffer>>,
        up: View<Self::Buffer>,
        d_out: View<Self::Buffer>,
    );

    /// Computes the logits of one `chunk` of the vocabulary, and writes them to their columns of `out`, which is a
    /// row-major `[rows, vocabulary]` on the host. They have no cap yet, and may pass through `room`, which is `[rows, chunk]`.
    ///
    /// The chunks come in order. If a batch is no longer than one slice, `out` need not be written until the last.
    ///
    /// # Errors
    /// If the head cannot be read, or the device failed.
    fn download_logits(
        &mut self,
        head: Head<Self::Buffer>,
        chunk: Range<usize>,
        hidden: View<Self::Buffer>,
        room: View<Self::Buffer>,
        out: &mut [f32],
    ) -> Result<(), Error>;

    /// Brings the targets' statistics up to date with one more `chunk` of the vocabulary. `weighted_sum`, which is
    /// `[targets, hidden]`, is likewise kept as the sum of the head's rows so far, each times `exp(logit − largest)`
    /// and the slope of any cap at that logit.
    ///
    /// # Errors
    /// If the head cannot be read.
    fn softmax_chunk(
        &mut self,
        targets: &Targets<'_, Self::Buffer>,
        chunk: Range<usize>,
        weighted_sum: Option<View<Self::Buffer>>,
    ) -> Result<(), Error>;

    /// Adds the cross-entropy of the targets that have these finished `statistics` to a sum on the device, so that the host
    /// need not wait for them. Returns false if the device keeps no such sum.
    fn defer_cross_entropy(&mut self, _statistics: View<Self::Buffer>) -> bool {
        false
    }

    /// Returns that sum, and starts it afresh.
    ///
    /// # Errors
    /// If the device failed.
    fn take_cross_entropy(&mut self) -> Result<f64, Error> {
        Ok(0.0)
    }

    /// Adds the gradient of `scale` times the cross-entropy to that of one `chunk` of the head's rows. The statistics
    /// must cover the whole vocabulary.
    ///
    /// # Errors
    /// If the head cannot be read.
    fn head_weight_backward(
        &mut self,
        targets: &Targets<'_, Self::Buffer>,
        chunk: Range<usize>,
        scale: f32,
    ) -> Result<(), Error>;

    /// Turns the finished `weighted_sum` into the gradient of `scale` times the cross-entropy with respect to the
    /// targets' hidden states. In place of those states, each target now has its label's row of the head.
    fn head_input_backward(
        &mut self,
        targets: &Targets<'_, Self::Buffer>,
        scale: f32,
        weighted_sum: View<Self::Buffer>,
    );
}
