//! One batch at the ends of the model and between its layers.

use tightfit_model::Architecture;

use crate::error::check_at_most;
use crate::layout::{Position, Stashed, Work};
use crate::memory::Memory;
use crate::{Batch, Error, Layer, Ops, View};

/// Which tokens come out of the last layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outputs {
    /// Every token does.
    AllTokens,
    /// Only the tokens that have a label do. The others stop after the last layer's attention.
    Targets,
}

impl Outputs {
    /// How many tokens of `batch` these are.
    pub(crate) fn count(self, batch: &Batch) -> usize {
        match self {
            Self::AllTokens => batch.tokens(),
            Self::Targets => batch.targets.len(),
        }
    }
}

/// One batch on its way through a [`Decoder`](crate::Decoder).
///
/// A caller that wants an order of work of its own runs one [`layer`](Self::layer) at a time, and may move the
/// [`stream`](Self::stream) off the device between layers.
#[derive(Debug)]
pub struct Pass<'a, D: Ops> {
    pub(crate) architecture: &'a Architecture,
    pub(crate) device: &'a mut D,
    pub(crate) memory: &'a Memory<D::Buffer>,
    pub(crate) batch: &'a Batch,
    pub(crate) outputs: Outputs,
    /// Where the batch starts among those of its sweep.
    pub(crate) position: Position,
    /// Whether other batches use the residual stream between its layers.
    pub(crate) takes_turns: bool,
}

impl<D: Ops> Pass<'_, D> {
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
        Ok(Layer::new(self, index, outputs))
    }

    /// The residual stream, which is `[tokens, hidden]`.
    pub fn stream(&self) -> View<D::Buffer> {
        self.work_before(0).stream
    }

    /// The device, to copy a matrix to or from it.
    pub fn device_mut(&mut self) -> &mut D {
        self.device
    }

    /// The matrices as they are before `layer`, or before the head if that is the number of layers.
    pub(crate) fn work_before(&self, layer: usize) -> Work<D::Buffer> {
        let is_head = layer == self.architecture.layers().len();
        let tokens = if is_head { self.outputs.count(self.batch) } else { self.batch.tokens() };
        self.memory.layout.work(self.memory.buffers.activations, 0, tokens)
    }

    /// Stashes the residual stream before `layer`, if the backward pass will need it or another batch comes first.
    pub(crate) fn leave_stream_before(&mut self, layer: usize) -> Result<(), Error> {
        if !self.takes_turns && self.memory.layout.stash(layer).is_none() {
            return Ok(());
        }
        self.device.stash(self.work_before(layer).stream, self.stream_before(layer).at(self.position))
    }

    /// Brings back the residual stream before `layer`, if another batch may have used it.
    pub(crate) fn take_stream_before(&mut self, layer: usize) -> Result<(), Error> {
        if !self.takes_turns {
            return Ok(());
        }
        self.device.unstash(self.stream_before(layer).at(self.position), self.work_before(layer).stream)
    }

    fn stream_before(&self, layer: usize) -> Stashed {
        let layout = &self.memory.layout;
        layout.stash(layer).map_or(layout.waiting_stream(), |stash| stash.input)
    }

    /// Stashes the gradient of the residual stream before `layer`, if another batch comes first.
    pub(crate) fn leave_gradient_before(&mut self, layer: usize) -> Result<(), Error> {
        if !self.takes_turns {
            return Ok(());
        }
        self.device.stash(self.work_before(layer).d_stream, self.memory.layout.waiting_stream().at(self.position))
    }

    /// Brings back the gradient of the residual stream before `layer`, if another batch may have used it.
    pub(crate) fn take_gradient_before(&mut self, layer: usize) -> Result<(), Error> {
        if !self.takes_turns {
            return Ok(());
        }
        self.device.unstash(self.memory.layout.waiting_stream().at(self.position), self.work_before(layer).d_stream)
    }
}
