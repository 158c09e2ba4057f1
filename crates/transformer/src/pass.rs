//! One batch's way through the model: the embedding, the loop over layers, and the head.

use tightfit_model::Architecture;
use tightfit_model::internal::Slot;

use crate::error::check_at_most;
use crate::layout::Work;
use crate::memory::Memory;
use crate::{Batch, Error, Layer, LogProbabilities, Lookup, Objective, Ops, Targets, View, head};

/// Which tokens come out of the last layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outputs {
    /// Every token does.
    AllTokens,
    /// Only the tokens that have a label do. The others stop after the last layer's attention.
    Targets,
}

/// One batch on its way through a [`Decoder`](crate::Decoder).
///
/// [`forward`](Self::forward) and [`backward`](Self::backward) run the whole model. A caller that wants another order
/// of work runs one [`layer`](Self::layer) at a time, and may move the [`stream`](Self::stream) off the device between
/// layers.
#[derive(Debug)]
pub struct Pass<'a, D: Ops> {
    pub(crate) architecture: &'a Architecture,
    pub(crate) device: &'a mut D,
    pub(crate) memory: &'a mut Memory<D::Buffer>,
    pub(crate) batch: &'a Batch,
    pub(crate) outputs: Outputs,
}

impl<'a, D: Ops> Pass<'a, D> {
    /// Runs the embedding, every layer and the final norm.
    ///
    /// # Errors
    /// If a weight is not loaded or cannot be read.
    pub fn forward(&mut self) -> Result<(), Error> {
        if self.batch.tokens() == 0 {
            return Ok(());
        }
        self.embed()?;
        for index in 0..self.architecture.layers().len() {
            if let Some(saved_input) = self.saved_input(index) {
                self.device.copy(self.stream(), saved_input); // [tokens, hidden]
            }
            self.layer(index, self.next_after_forward(index))?.forward()?;
        }
        self.final_norm()
    }

    /// Adds the gradient of the objective's loss to the device's gradients. It follows
    /// [`log_probabilities_for_backward`](Self::log_probabilities_for_backward), whose result `objective` has observed.
    ///
    /// # Errors
    /// If a weight is not loaded or cannot be read.
    pub fn backward(&mut self, objective: &dyn Objective) -> Result<(), Error> {
        if self.batch.tokens() == 0 {
            return Ok(());
        }
        self.head_backward(objective)?;
        let trains_tables = self.trains_tables();
        let lowest = self.lowest_trained_layer();
        for index in (lowest..self.architecture.layers().len()).rev() {
            let saved_input = self.saved_input(index);
            if let Some(saved_input) = saved_input {
                self.device.copy(saved_input, self.stream()); // [tokens, hidden]
            }
            let mut layer = self.layer(index, self.next_after_backward(index, lowest))?;
            if saved_input.is_some() {
                layer.recompute()?;
            }
            let needs_input_gradient = index > lowest || trains_tables;
            layer.backward(needs_input_gradient)?;
        }
        self.embed_backward();
        Ok(())
    }

    /// Writes each token's first vector to the residual stream.
    ///
    /// # Errors
    /// If a table is not loaded or cannot be read.
    pub fn embed(&mut self) -> Result<(), Error> {
        let work = self.work(self.batch.tokens());
        let spare_row = work.normed.slice_rows(0..work.normed.rows.min(1));
        self.device.fill(0.0, work.stream);
        for lookup in self.lookups() {
            self.device.embed(lookup, work.stream, spare_row)?; // [tokens, hidden]
        }
        Ok(())
    }

    /// Adds the gradient that has come back through the first layer to that of any trained table.
    pub fn embed_backward(&mut self) {
        for lookup in self.lookups() {
            if self.device.is_trained(lookup.table) {
                self.device.embed_backward(lookup, self.stream_gradient()); // [tokens, hidden]
            }
        }
    }

    /// Fetches the weights of layer `index`, and returns the layer ready to run. `next` is the layer that will be
    /// wanted after it, if that is known. The batch must have a token.
    ///
    /// # Errors
    /// If the model has no such layer, or streamed weights cannot be read.
    pub fn layer(&mut self, index: usize, next: Option<usize>) -> Result<Layer<'_, D>, Error> {
        let last = self.architecture.layers().len() - 1;
        check_at_most("the layer's index", index, last)?;
        self.device.fetch_layer(index, next)?;
        let outputs = if index == last { self.outputs } else { Outputs::AllTokens };
        Ok(Layer::new(self.device, self.memory, self.architecture, index, self.batch, outputs))
    }

    /// Normalises the last layer's output for the head.
    ///
    /// # Errors
    /// If the norm's weight is not loaded.
    pub fn final_norm(&mut self) -> Result<(), Error> {
        let work = self.output_work();
        self.device.norm(self.architecture.final_norm(), work.stream, work.normed) // [outputs, hidden]
    }

    /// The residual stream, which is `[tokens, hidden]`.
    pub fn stream(&self) -> View<D::Buffer> {
        self.work(self.batch.tokens()).stream
    }

    /// The gradient of the residual stream, which is `[tokens, hidden]` in training.
    pub fn stream_gradient(&self) -> View<D::Buffer> {
        self.work(self.batch.tokens()).d_stream
    }

    /// The device, to copy a matrix to or from it.
    pub fn device_mut(&mut self) -> &mut D {
        self.device
    }

    /// After the forward pass, writes the logits to `out`, which is a row-major `[outputs, vocabulary]`.
    ///
    /// # Errors
    /// If `out` has another size, or the head cannot be read.
    pub fn logits(&mut self, out: &mut [f32]) -> Result<(), Error> {
        let work = self.output_work();
        head::logits(self.device, self.architecture, work.normed, work.logits, out)
    }

    /// After a forward pass for [`Outputs::Targets`], the log-probabilities of the labels.
    ///
    /// # Errors
    /// If the head cannot be read.
    pub fn log_probabilities(&mut self) -> Result<LogProbabilities<'_>, Error> {
        self.run_head(None)
    }

    /// Like [`log_probabilities`](Self::log_probabilities), but the same sweep over the vocabulary also prepares the
    /// gradient.
    ///
    /// # Errors
    /// If the head cannot be read.
    pub fn log_probabilities_for_backward(&mut self) -> Result<LogProbabilities<'_>, Error> {
        self.run_head(Some(self.output_work().d_stream))
    }

    fn run_head(&mut self, weighted_sum: Option<View<D::Buffer>>) -> Result<LogProbabilities<'_>, Error> {
        let targets = self.targets();
        let vocabulary = self.architecture.dimensions().vocabulary;
        let out = &mut self.memory.log_probabilities;
        head::log_probabilities(self.device, &targets, vocabulary, weighted_sum, out)?;
        Ok(LogProbabilities { batch: self.batch, of_targets: out })
    }

    /// Goes back through the head, with each row weighted as `objective` says, and through the final norm.
    ///
    /// # Errors
    /// If a weight is not loaded or cannot be read.
    pub fn head_backward(&mut self, objective: &dyn Objective) -> Result<(), Error> {
        let targets = self.targets();
        let work = self.output_work();
        let vocabulary = self.architecture.dimensions().vocabulary;
        let mut rows = self.batch.target_ranges().enumerate().peekable();
        while let Some((row, mut range)) = rows.next() {
            // Neighbouring rows of the same weight go together, so that next-token loss takes one product.
            let weight = objective.row_weight(row);
            while let Some((_, more)) = rows.next_if(|(next, _)| objective.row_weight(*next) == weight) {
                range.end = more.end;
            }
            let d_hidden = work.d_stream.slice_rows(range.clone());
            head::backward(self.device, &targets.slice(range), vocabulary, weight, d_hidden)?;
        }
        self.device.norm_backward(self.architecture.final_norm(), work.stream, work.d_stream) // [targets, hidden]
    }

    /// Refuses a backward pass that the decoder did not allocate room for.
    pub(crate) fn check_room_for_backward(&self) -> Result<(), Error> {
        let capacity = &self.memory.capacity;
        let depth = self.architecture.layers().len() - self.lowest_trained_layer();
        check_at_most("the depth of the backward pass", depth, capacity.backward.unwrap_or_default().layers)?;
        check_at_most("the batch's length with each row's past", self.batch.tokens_with_past(), capacity.tokens)
    }

    /// Whether anything before the first layer is trained.
    fn trains_tables(&self) -> bool {
        self.device.is_trained(Slot::Embedding) || self.device.is_trained(Slot::Positions)
    }

    /// The layer at which the backward pass can stop.
    fn lowest_trained_layer(&self) -> usize {
        if self.trains_tables() {
            return 0;
        }
        let trained = self.architecture.tensors().iter().filter(|spec| self.device.is_trained(spec.slot));
        trained.filter_map(|spec| spec.layer()).min().unwrap_or(self.architecture.layers().len() - 1)
    }

    /// The layer to read ahead while layer `index` runs forward.
    fn next_after_forward(&self, index: usize) -> Option<usize> {
        if index + 1 < self.architecture.layers().len() {
            Some(index + 1)
        } else if self.memory.capacity.is_for_training() {
            // The backward pass starts with the last layer, which is there already.
            index.checked_sub(1)
        } else {
            Some(0)
        }
    }

    /// The layer to read ahead while layer `index` runs backward.
    fn next_after_backward(&self, index: usize, lowest: usize) -> Option<usize> {
        if index > lowest {
            Some(index - 1)
        } else if index > 0 {
            Some(0)
        } else if self.architecture.layers().len() > 1 {
            // The next batch starts with the first layer, which is there already.
            Some(1)
        } else {
            None
        }
    }

    /// The rows that a token's first vector is the sum of.
    fn lookups(&self) -> impl Iterator<Item = Lookup<'a>> + use<'a, D> {
        let scale = self.architecture.maths().embedding_scale;
        let tokens = Lookup { table: Slot::Embedding, indices: &self.batch.tokens, scale };
        let positions = Lookup { table: Slot::Positions, indices: &self.batch.positions, scale: 1.0 };
        let has_learned_positions = self.architecture.position_limit().is_some();
        let tables = if has_learned_positions { 2 } else { 1 };
        [tokens, positions].into_iter().take(tables)
    }

    fn targets(&self) -> Targets<'a, D::Buffer> {
        let work = self.work(self.batch.targets.len());
        Targets {
            head: self.architecture.head_slot(),
            labels: &self.batch.labels,
            hidden: work.normed,
            logits: work.logits,
            statistics: work.statistics,
        }
    }

    fn saved_input(&self, layer: usize) -> Option<View<D::Buffer>> {
        self.memory.layout.saved_input(self.memory.buffers.activations, layer, self.batch.tokens())
    }

    fn work(&self, tokens: usize) -> Work<D::Buffer> {
        self.memory.layout.work(self.memory.buffers.activations, tokens)
    }

    /// The rows of the tokens that come out of the last layer.
    fn output_work(&self) -> Work<D::Buffer> {
        match self.outputs {
            Outputs::AllTokens => self.work(self.batch.tokens()),
            Outputs::Targets => self.work(self.batch.targets.len()),
        }
    }
}
