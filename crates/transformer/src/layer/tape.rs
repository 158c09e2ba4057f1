//! What a layer keeps for its backward pass, on its way to and from the stash.
//!
//! A layer that is recomputed keeps nothing here, but rounds each matrix as keeping it would. So both kinds of layer give
//! the same bits.

use tightfit_model::internal::{LayerSlot, LinearSpec, Projection, Slot};

use super::{Layer, TokenRows};
use crate::layout::Kept;
use crate::{Destination, Dropout, Error, Linear, Ops, Place, StashFormat, View};

impl<B: Copy> TokenRows<'_, B> {
    pub(super) fn matrix(&self, kept: Kept) -> View<B> {
        match kept {
            Kept::RawQueries => self.work.raw_queries,
            Kept::RawKeys => self.work.raw_keys,
            Kept::RawValues => self.work.raw_values,
            Kept::Qkv => self.work.qkv,
            Kept::Attended => self.work.attended,
            Kept::OutputGate => self.work.output_gate,
            Kept::AttentionOutput => self.work.attention_output,
            Kept::MlpInput => self.work.stream,
            Kept::Gate => self.work.gate,
            Kept::Up => self.work.up,
            Kept::MlpOutput => self.work.mlp_output,
        }
    }
}

impl<'a, D: Ops> Layer<'a, D> {
    pub(super) fn has_tape(&self) -> bool {
        self.stash.is_some_and(|stash| stash.tape.is_some())
    }

    /// Keeps these tokens' rows of a matrix, if there will be a backward pass.
    pub(super) fn keep(&mut self, tokens: &TokenRows<'a, D::Buffer>, kept: Kept) -> Result<(), Error> {
        let matrix = tokens.matrix(kept);
        let Some(stash) = self.stash.filter(|_| matrix.columns > 0) else { return Ok(()) };
        if let Some(tape) = &stash.tape {
            self.device.stash(matrix, tape.matrix(kept).at(tokens.position))?;
        } else if self.memory.capacity.kept_format() == StashFormat::Bf16 {
            self.device.round_to_bf16(matrix);
        }
        Ok(())
    }

    /// Brings these tokens' rows of some matrices back from the tape, which the layer must have.
    pub(super) fn restore(&mut self, tokens: &TokenRows<'a, D::Buffer>, kept: &[Kept]) -> Result<(), Error> {
        let tape = self.stash.and_then(|stash| stash.tape.as_ref()).expect("the layer has a tape");
        for &kept in kept {
            self.device.unstash(tape.matrix(kept).at(tokens.position), tokens.matrix(kept))?;
        }
        Ok(())
    }

    /// Brings the layer's input for these tokens back into the residual stream.
    pub(super) fn restore_input(&mut self, tokens: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let stash = self.stash.ok_or(Error::NotAllocated { what: "memory for a backward pass" })?;
        self.device.unstash(stash.input.at(tokens.position), tokens.work.stream)
    }

    /// Runs a linear layer on a slice, and keeps what its adapter saves.
    pub(super) fn linear(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        spec: LinearSpec,
        x: View<D::Buffer>,
        y: Destination<D::Buffer>,
    ) -> Result<(), Error> {
        let (linear, on_tape) = self.linear_over(slice, spec);
        self.device.linear(linear, x, y)?;
        on_tape.map_or(Ok(()), |place| self.device.stash(linear.saved, place))
    }

    /// Computes again what a linear layer's adapter saves of a slice, without the layer's output.
    pub(super) fn linear_save(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        spec: LinearSpec,
        x: View<D::Buffer>,
    ) -> Result<(), Error> {
        let (linear, _) = self.linear_over(slice, spec);
        self.device.linear_save(linear, x)
    }

    /// The backward pass of [`linear`](Self::linear). Without a tape, what the adapter saves has been computed again.
    pub(super) fn linear_backward(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        spec: LinearSpec,
        x: View<D::Buffer>,
        d_y: View<D::Buffer>,
        d_x: Option<Destination<D::Buffer>>,
    ) -> Result<(), Error> {
        let (linear, on_tape) = self.linear_over(slice, spec);
        if let Some(place) = on_tape {
            self.device.unstash(place, linear.saved)?;
        }
        self.device.linear_backward(linear, x, d_y, d_x)
    }

    /// A linear layer over a slice, and the place on any tape of what its adapter saves. The adapters save in the order
    /// of their projections.
    fn linear_over(
        &self,
        slice: &TokenRows<'a, D::Buffer>,
        spec: LinearSpec,
    ) -> (Linear<'a, D::Buffer>, Option<Place>) {
        let earlier = self.projections().take_while(|&slot| slot != spec.weight());
        let start: usize = earlier.map(|slot| self.device.saved_len(slot, slice.room)).sum();
        let saved = slice
            .work
            .adapters
            .slice_columns(start..start + self.device.saved_len(spec.weight(), slice.work.stream.rows));
        let dropout = slice.dropout_keys.map(|keys| Dropout::new(spec, keys));
        let tape = self.stash.and_then(|stash| stash.tape.as_ref());
        let bypasses_adapter = self.memory.capacity.bypasses_adapters;
        (
            Linear { spec, saved, dropout, bypasses_adapter },
            tape.map(|tape| tape.adapters_at(slice.position).after(start)),
        )
    }

    /// The slots that the layer may have projections in, outside any experts.
    pub(super) fn projections(&self) -> impl Iterator<Item = Slot> {
        Projection::ALL.iter().map(|&projection| Slot::Layer(self.index, LayerSlot::Weight(projection)))
    }
}
