//! A model on a device, and the ways to run a batch through it.

use std::ops::Range;
use std::slice;

use tightfit_model::Architecture;

use crate::error::check_at_most;
use crate::layout::Position;
use crate::memory::Memory;
use crate::sweep::Sweep;
use crate::{Batch, Capacity, Error, NextTokenLoss, Objective, OnProgress, Ops, Outputs, Pass, Purpose};

const NO_MEMORY: Error = Error::NotAllocated { what: "memory for passes" };

/// Runs batches through the model that a device holds. Once it has [allocated](Self::allocate), a pass allocates
/// nothing.
#[derive(Debug)]
pub struct Decoder<'a, D: Ops> {
    architecture: &'a Architecture,
    device: D,
    memory: Option<Memory<D::Buffer>>,
    /// Room for the log-probability of each target of a batch, in the host's memory.
    log_probabilities: Vec<f64>,
}

impl<'a, D: Ops> Decoder<'a, D> {
    /// A decoder that has no memory for passes yet. `device` holds a model of this architecture.
    pub fn new(architecture: &'a Architecture, device: D) -> Self {
        Self { architecture, device, memory: None, log_probabilities: Vec::new() }
    }

    /// The model's architecture.
    pub fn architecture(&self) -> &'a Architecture {
        self.architecture
    }

    /// The device, to train or save its model.
    pub fn device_mut(&mut self) -> &mut D {
        &mut self.device
    }

    /// What it has room for, if it has allocated.
    pub fn capacity(&self) -> Option<Capacity> {
        self.memory.as_ref().map(|memory| memory.capacity)
    }

    /// Frees any memory that it has for passes, and allocates room for `capacity`. The cache starts empty.
    ///
    /// # Errors
    /// If the capacity is beyond the limits, or the device has too little memory.
    pub fn allocate(&mut self, capacity: Capacity) -> Result<(), Error> {
        self.release();
        self.memory = Some(Memory::allocate(&mut self.device, self.architecture, capacity)?);
        self.log_probabilities.reserve_exact(capacity.tokens);
        Ok(())
    }

    /// Frees the memory for passes. The model stays on the device.
    pub fn release(&mut self) {
        self.memory = None;
        self.log_probabilities = Vec::new();
        self.device.release();
    }

    /// Writes the logits of the tokens that `outputs` chooses to `out`, which is a row-major `[tokens, vocabulary]`.
    ///
    /// # Errors
    /// As [`begin`](Self::begin), and if `out` has another size or streamed weights cannot be read.
    pub fn logits(&mut self, batch: &Batch, outputs: Outputs, out: &mut [f32]) -> Result<(), Error> {
        let (mut sweep, _) = self.sweep(slice::from_ref(batch), outputs)?;
        sweep.logits(out)
    }

    /// The cross-entropy, summed over the targets of `batches`, which go through each layer together.
    ///
    /// # Errors
    /// As [`accumulate`](Self::accumulate), except that it needs no room for a backward pass.
    pub fn cross_entropy(&mut self, batches: &[Batch], progress: &mut OnProgress<'_>) -> Result<f64, Error> {
        let mut sum = NextTokenLoss::new(1);
        self.observe(batches, &mut sum, progress)?;
        Ok(sum.loss())
    }

    /// Shows each batch to `objective`, and computes no gradient.
    ///
    /// # Errors
    /// As [`cross_entropy`](Self::cross_entropy).
    pub fn observe(
        &mut self,
        batches: &[Batch],
        objective: &mut dyn Objective,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), Error> {
        let (mut sweep, log_probabilities) = self.sweep(batches, Outputs::Targets)?;
        sweep.observe(objective, log_probabilities, progress)
    }

    /// Shows each batch to `objective`, and adds the gradient of its loss to the device's gradients. All of the batches
    /// go through a layer before any goes through the next.
    ///
    /// # Errors
    /// As [`begin`](Self::begin), and if there is no room for the backward pass or a file cannot be read or written. It is
    /// [`Error::Stopped`] if `progress` ended the work.
    pub fn accumulate(
        &mut self,
        batches: &[Batch],
        objective: &mut dyn Objective,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), Error> {
        let (mut sweep, log_probabilities) = self.sweep(batches, Outputs::Targets)?;
        let capacity = &sweep.memory.capacity;
        let depth = sweep.trained_layers().len();
        check_at_most("the depth of the backward pass", depth, capacity.backward.unwrap_or_default().layers)?;
        for rows in batches.iter().flat_map(|batch| batch.row_groups(capacity.has_branches)) {
            let tokens = rows.iter().map(|row| row.tokens_with_past()).sum();
            check_at_most("the batch's length with each row's past", tokens, capacity.tokens_with_past())?;
        }
        sweep.accumulate(objective, log_probabilities, progress)
    }

    /// Gives `objective` any of its loss that the device has kept back. It follows an update's last
    /// [`accumulate`](Self::accumulate).
    ///
    /// # Errors
    /// If the device failed.
    pub fn finish(&mut self, objective: &mut dyn Objective) -> Result<(), Error> {
        if let Some(sum) = objective.summed_cross_entropy() {
            *sum += self.device.take_cross_entropy()?;
        }
        Ok(())
    }

    /// Starts a pass, for a caller that runs it a layer at a time.
    ///
    /// # Errors
    /// If the batch or the adapters are beyond the capacity, or a token is not in the vocabulary.
    pub fn begin<'p>(&'p mut self, batch: &'p Batch, outputs: Outputs) -> Result<Pass<'p, D>, Error> {
        let (Sweep { architecture, device, memory, .. }, _) = self.sweep(slice::from_ref(batch), outputs)?;
        Ok(Pass { architecture, device, memory, batch, outputs, position: Position::default(), takes_turns: false })
    }

    /// Checks the batches and readies the device for them. It also lends the room for log-probabilities.
    fn sweep<'s>(
        &'s mut self,
        batches: &'s [Batch],
        outputs: Outputs,
    ) -> Result<(Sweep<'s, D>, &'s mut Vec<f64>), Error> {
        let memory = self.memory.as_mut().ok_or(NO_MEMORY)?;
        let needed = self.device.adapter_room();
        let room = memory.capacity.adapters;
        check_at_most("the sum of a layer's ranks", needed.ranks, room.ranks)?;
        check_at_most("the number of a layer's magnitudes", needed.magnitudes, room.magnitudes)?;
        if needed.table_rank > room.table_rank {
            return Err(Error::NotAllocated { what: "memory for the adapters of the embedding and the head" });
        }
        for batch in batches {
            check_batch(batch, self.architecture, &memory.capacity)?;
            self.device.set_sum_order(batch.purpose.sum_order());
        }
        let tokens = batches.iter().map(Batch::tokens);
        check_at_most("the number of batches in a sweep", batches.len(), memory.capacity.sweep.batches)?;
        check_at_most("the number of tokens in a sweep", tokens.clone().sum(), memory.capacity.sweep.tokens)?;
        if !D::HAS_FIXED_PLACES {
            memory.layout.place_activations(tokens.max().unwrap_or(0));
        }
        let sweep = Sweep { architecture: self.architecture, device: &mut self.device, memory, batches, outputs };
        Ok((sweep, &mut self.log_probabilities))
    }

    /// Gives one of generation's sequences what another has cached at `positions`. These are past any shared ones, and
    /// no ring of `from` has wrapped.
    pub(crate) fn copy_cached(&mut self, from: usize, to: usize, positions: Range<usize>) -> Result<(), Error> {
        let memory = self.memory.as_ref().ok_or(NO_MEMORY)?;
        for layer in 0..self.architecture.layers().len() {
            let rows = |sequence| memory.layout.cached_rows(memory.buffers.caches, layer, sequence, positions.clone());
            self.device.copy(rows(from), rows(to));
        }
        Ok(())
    }
}

fn check_batch(batch: &Batch, architecture: &Architecture, capacity: &Capacity) -> Result<(), Error> {
    check_at_most("the batch's length", batch.tokens(), capacity.tokens)?;
    let longest_row = capacity.longest_row.min(architecture.position_limit().unwrap_or(usize::MAX));
    for row in &batch.rows {
        check_at_most("a row's past", row.past(), capacity.context)?;
        check_at_most("a row's length", row.tokens_with_past(), longest_row)?;
    }
    match (batch.purpose, capacity.sequences) {
        (Purpose::Loss, None) => {}
        (Purpose::Loss, Some(_)) => return Err(Error::NotAllocated { what: "memory for a loss" }),
        (_, None) => return Err(Error::NotAllocated { what: "memory for generation" }),
        (_, Some(sequences)) => {
            for row in &batch.rows {
                check_at_most("a row's sequence", row.sequence(), sequences.count - 1)?;
                check_at_most("a sequence's length", row.tokens_with_past(), capacity.context)?;
            }
        }
    }
    // A recurrent state cannot be taken back to the end of a prefix.
    let is_recurrent = architecture.dimensions().recurrence.is_some();
    if is_recurrent && batch.purpose == Purpose::Loss {
        batch.rows.iter().try_for_each(|row| check_at_most("a row's past in a recurrent model", row.past(), 0))?;
    }
    if let Some(sequences) = capacity.sequences.filter(|_| is_recurrent) {
        check_at_most("the shared prefix of a recurrent model", sequences.shared, 0)?;
    }
    for rows in batch.row_groups(true).filter(|_| capacity.has_branches) {
        let stem = if rows[0].past() == 0 { rows[0].tokens() } else { 0 };
        rows.iter().try_for_each(|row| check_at_most("a branch's past", row.past(), stem))?;
    }
    let cacheable = match batch.rows.first() {
        Some(row) => row.tokens().min(capacity.context - row.past()),
        None => 0,
    };
    check_at_most("the number of tokens to cache", batch.tokens_to_cache, cacheable)?;
    let highest_id = batch.tokens.iter().chain(&batch.labels).copied().max().unwrap_or(0);
    check_at_most("a token id", highest_id as usize, architecture.dimensions().vocabulary - 1)
}
