//! A layer's forward pass.

use tightfit_model::LayerSlot;
use tightfit_model::Projection::{self, Down, Gate, Key, Query, QueryKeyValue, Up, Value};
use tightfit_quant_core::Output::{Add, Set};
use tightfit_quant_core::ndarray::ArrayViewMut2;

use super::{LayerPass, Memory, output_norm};
use crate::Error;
use crate::ops::{activation, moves};

impl LayerPass<'_> {
    /// Adds the layer's output to `work.stream`.
    pub fn forward(&self, memory: &mut Memory<'_, '_>) -> Result<(), Error> {
        self.forward_to(Projection::Output, memory)?;
        if self.narrows {
            moves::gather(&mut memory.work.stream, &self.batch.targets);
            moves::gather(&mut memory.tape.attended, &self.batch.targets);
        }
        let memory = &mut memory.first(self.kept());
        self.add_output(Projection::Output, memory)?;
        self.forward_half(Down, memory)
    }

    /// Fills the tape again from the layer's input in `work.stream`.
    pub fn recompute(&self, memory: &mut Memory<'_, '_>) -> Result<(), Error> {
        // The last product is needed only by a norm after it.
        if self.architecture.dimensions().has_output_norms {
            return self.forward(memory);
        }
        self.forward_half(Projection::Output, memory)?;
        self.forward_to(Down, memory)?;
        self.linear(Down, memory.saved)?.save(&memory.work.activated, memory.cpu)
    }

    /// Adds the output of the half of the layer that `projection` is in, attention or the MLP, to `work.stream`.
    pub fn forward_half(&self, projection: Projection, memory: &mut Memory<'_, '_>) -> Result<(), Error> {
        let last = if projection.is_in_mlp() { Down } else { Projection::Output };
        self.forward_to(last, memory)?;
        self.add_output(last, memory)
    }

    /// Runs from the start of the half that `projection` is in, until its input is ready.
    pub fn forward_to(&self, projection: Projection, memory: &mut Memory<'_, '_>) -> Result<(), Error> {
        let (Memory { tape, saved, cache, work, cpu }, sizes) = (memory, self.architecture.dimensions());
        let (norm, kept) = match projection.is_in_mlp() {
            true => (LayerSlot::MlpNorm, &mut tape.mlp_input),
            false => (LayerSlot::AttentionNorm, &mut tape.input),
        };
        // The tape has no room for it unless there will be a backward pass.
        if !kept.is_empty() {
            moves::copy(&work.stream, kept);
        }
        self.norm(norm)?.forward(&work.stream, &mut work.normed);
        let mut project = |projection, out: ArrayViewMut2<'_, f32>| {
            self.linear(projection, saved)?.forward(&work.normed, Set(out), cpu)
        };
        if projection == Down {
            if sizes.is_gated {
                project(Gate, tape.gate.view_mut())?;
            }
            project(Up, tape.up.view_mut())?;
            activation::forward(self.architecture.maths().activation, &tape.gate, &tape.up, &mut work.activated);
        } else if projection == Projection::Output {
            if self.is_fused() {
                project(QueryKeyValue, tape.qkv.view_mut())?;
            } else if sizes.has_head_norms {
                let [mut queries, mut keys, values] = self.split(&mut tape.qkv);
                project(Query, tape.raw_queries.view_mut())?;
                project(Key, tape.raw_keys.view_mut())?;
                project(Value, values)?;
                self.norm(LayerSlot::QueryNorm)?.forward(&tape.raw_queries, &mut queries);
                self.norm(LayerSlot::KeyNorm)?.forward(&tape.raw_keys, &mut keys);
            } else {
                [Query, Key, Value]
                    .into_iter()
                    .zip(self.split(&mut tape.qkv))
                    .try_for_each(|(one, out)| project(one, out))?;
            }
            self.rotate(&mut tape.qkv, 1.0);
            self.attention().forward(&tape.qkv, cache, &mut tape.attended, cpu);
        }
        Ok(())
    }

    /// Adds the result of `last`, the projection that ends a half, to `work.stream`.
    fn add_output(&self, last: Projection, memory: &mut Memory<'_, '_>) -> Result<(), Error> {
        let Memory { tape, saved, work, cpu, .. } = memory;
        let (input, output) = match last {
            Down => (&work.activated, &mut tape.mlp_output),
            _ => (&tape.attended, &mut tape.attention_output),
        };
        if !self.architecture.dimensions().has_output_norms {
            return self.linear(last, saved)?.forward(input, Add(work.stream.view_mut()), cpu);
        }
        self.linear(last, saved)?.forward(input, Set(output.view_mut()), cpu)?;
        self.norm(output_norm(last))?.forward(output, &mut work.normed);
        moves::add(&work.normed, &mut work.stream);
        Ok(())
    }
}
