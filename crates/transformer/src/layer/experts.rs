//! A mixture of experts, in both directions.
//!
//! The tokens are grouped by expert, so that each expert is read and decoded once for a slice of its own tokens, and one
//! that no token chose is not read at all. A token's outputs are summed in the order of the experts, whatever else is in its
//! batch.

use std::ops::Range;

use tightfit_model::internal::{ExpertsSpec, NormSpec};

use super::Layer;
use crate::Destination::{Add, Set};
use crate::layout::{Kept, Work};
use crate::routing::Routing;
use crate::{Dropout, Error, Linear, Ops, pieces};

/// Some of one expert's tokens.
struct Piece<'r, B> {
    /// Their places among all routes.
    routes: Range<usize>,
    tokens: &'r [u32],
    shares: &'r [f32],
    /// The matrices of an MLP, with a row for each.
    work: Work<B>,
    /// The expert's gate, up and down projections.
    linears: [Linear<'r, B>; 3],
}

impl<D: Ops> Layer<'_, D> {
    /// Adds the experts' outputs to the residual stream.
    pub(super) fn add_experts(&mut self, spec: &ExpertsSpec) -> Result<(), Error> {
        let mut routing = self.memory.routing.borrow_mut();
        self.route(spec, &mut routing)?;
        let stream = self.output_tokens.work.stream;
        self.for_each_piece(spec, &routing, |layer, piece| {
            let [_, _, down] = piece.linears;
            layer.activate_expert(spec, piece)?;
            layer.device.linear(down, piece.work.activated, Set(piece.work.experts.output))?; // [piece, hidden]
            layer.device.add_to_rows(piece.tokens, piece.work.experts.output, stream);
            Ok(())
        })
    }

    /// Adds to the residual stream's gradient what comes back through the experts and the router. The stream is their input.
    pub(super) fn experts_backward(&mut self, spec: &ExpertsSpec) -> Result<(), Error> {
        let work = self.output_tokens.work;
        if work.stream.rows == 0 {
            return Ok(());
        }
        let mut routing = self.memory.routing.borrow_mut();
        self.route(spec, &mut routing)?;
        self.device.fill(0.0, work.experts.d_input);
        self.for_each_piece(spec, &routing, |layer, piece| layer.expert_backward(spec, piece))?;
        self.router_backward(spec, &mut routing)?;
        self.device.norm_backward(&self.norm_before_experts(), work.stream, work.experts.d_input)?;
        self.device.add(work.experts.d_input, work.d_stream);
        Ok(())
    }

    fn norm_before_experts(&self) -> NormSpec {
        self.spec.feed_forward_norms.before.expect("every mixture has one")
    }

    /// Normalises the residual stream, and chooses each token's experts.
    fn route(&mut self, spec: &ExpertsSpec, routing: &mut Routing) -> Result<(), Error> {
        routing.clear();
        for slice in self.output_tokens.slices(&self.memory.capacity) {
            let work = slice.work;
            self.keep(&slice, Kept::MlpInput)?;
            self.device.norm(&self.norm_before_experts(), work.stream, work.experts.input)?;
            self.linear(&slice, spec.router, work.experts.input, Set(work.experts.scores))?; // [slice, experts]
            self.device.download(work.experts.scores, routing.scores_mut(work.stream.rows))?;
            routing.choose(spec, work.stream.rows);
        }
        routing.sort(spec, self.output_tokens.dropout_keys);
        Ok(())
    }

    fn router_backward(&mut self, spec: &ExpertsSpec, routing: &mut Routing) -> Result<(), Error> {
        let tokens = self.output_tokens;
        self.device.download(tokens.work.experts.scaled_gradients, &mut routing.scaled_gradients)?;
        let capacity = &self.memory.capacity;
        for (slice, rows) in tokens.slices(capacity).zip(pieces(tokens.work.stream.rows, capacity.slice)) {
            let work = slice.work.experts;
            self.device.download(work.scores, routing.scores_mut(rows.len()))?;
            routing.scores_backward(spec, rows.clone());
            self.device.upload(routing.scores_mut(rows.len()), work.scores);
            self.linear_save(&slice, spec.router, work.input)?;
            self.linear_backward(&slice, spec.router, work.input, work.scores, Some(Add(work.d_input)))?;
        }
        Ok(())
    }

    /// Fetches each expert that has tokens, and has `run` work on a slice of them at a time.
    fn for_each_piece(
        &mut self,
        spec: &ExpertsSpec,
        routing: &Routing,
        mut run: impl FnMut(&mut Self, &Piece<'_, D::Buffer>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let slice = self.memory.capacity.slice;
        // An expert's adapters save after those of the layer's other projections.
        let room = self.output_tokens.room.min(slice);
        let after_others: usize = self.projections().map(|slot| self.device.saved_len(slot, room)).sum();
        let mut experts = routing.used_experts().peekable();
        while let Some((expert, all_routes)) = experts.next() {
            self.device.fetch_expert(spec.layer, expert, experts.peek().map(|&(next, _)| next))?;
            for piece in pieces(all_routes.len(), slice) {
                let routes = all_routes.start + piece.start..all_routes.start + piece.end;
                let work = self.output_tokens.work.of_tokens(0..routes.len());
                let mut end = after_others;
                let linears = spec.projections(expert).map(|spec| {
                    let start = end;
                    end += self.device.saved_len(spec.weight(), routes.len());
                    let dropout = routing.dropout_keys.get(routes.clone()).map(|keys| Dropout::new(spec, keys));
                    Linear {
                        spec,
                        saved: work.adapters.slice_columns(start..end),
                        dropout,
                        bypasses_adapter: self.memory.capacity.bypasses_adapters,
                    }
                });
                let (tokens, shares) = (&routing.tokens[routes.clone()], &routing.shares[routes.clone()]);
                run(self, &Piece { routes, tokens, shares, work, linears })?;
            }
        }
        Ok(())
    }

    /// Runs a piece up to the down projection. That is linear, so each token's share goes on its input, which is narrower.
    fn activate_expert(&mut self, spec: &ExpertsSpec, piece: &Piece<'_, D::Buffer>) -> Result<(), Error> {
        let work = piece.work;
        let [gate, up, _] = piece.linears;
        self.device.pick_rows(piece.tokens, self.output_tokens.work.experts.input, work.normed); // [piece, hidden]
        self.device.linear(gate, work.normed, Set(work.gate))?; // [piece, width]
        self.device.linear(up, work.normed, Set(work.up))?;
        self.device.activation(spec.activation, Some(work.gate), work.up, work.activated);
        self.device.scale_rows(piece.shares, work.activated);
        Ok(())
    }

    fn expert_backward(&mut self, spec: &ExpertsSpec, piece: &Piece<'_, D::Buffer>) -> Result<(), Error> {
        let (work, of_all) = (piece.work, self.output_tokens.work);
        let [gate, up, down] = piece.linears;
        self.activate_expert(spec, piece)?;
        self.device.linear_save(down, work.activated)?;

        let d_output = work.experts.output;
        self.device.pick_rows(piece.tokens, of_all.d_stream, d_output);
        self.device.linear_backward(down, work.activated, d_output, Some(Set(work.d_activated)))?;
        let scaled_gradients = of_all.experts.scaled_gradients.reshaped(1).slice_rows(piece.routes.clone());
        self.device.row_dots(work.activated, work.d_activated, scaled_gradients);
        self.device.scale_rows(piece.shares, work.d_activated);
        self.device.activation_backward(spec.activation, Some(work.gate), work.up, work.d_activated);
        self.device.linear_backward(up, work.normed, work.up, Some(Set(work.d_normed)))?;
        self.device.linear_backward(gate, work.normed, work.gate, Some(Add(work.d_normed)))?;
        self.device.add_to_rows(piece.tokens, work.d_normed, of_all.experts.d_input);
        Ok(())
    }
}
