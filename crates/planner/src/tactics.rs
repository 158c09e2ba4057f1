//! The ways to save memory that leave a run's results alone.

use std::fmt;

use serde::{Deserialize, Serialize};
use tightfit_model::Streamed;

/// What a run does to save memory. Its results stay the same to the bit, except under
/// [`repeats_prefix`](Self::repeats_prefix).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tactics {
    /// Which weights stay on disk until a pass needs them.
    pub streamed: Streamed,
    /// Whether all of an update's micro-batches go through a streamed layer before the next is read.
    pub layer_by_layer: bool,
    /// How many layers keep only their input, and run again in the backward pass.
    pub recomputed_layers: usize,
    /// Whether those inputs wait in a temporary file.
    pub inputs_on_disk: bool,
    /// Whether the adapters, their gradients and their moments are in temporary files, and come into memory with their
    /// layer.
    pub streamed_adapters: bool,
    /// Whether every row runs the tokens that all rows start with, which would otherwise be cached. That changes the
    /// rounding.
    pub repeats_prefix: bool,
}

impl fmt::Display for Tactics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.streamed {
            Streamed::Nothing => "all weights in memory",
            Streamed::Tables => "embeddings and head streamed from disk",
            _ if self.streamed_adapters => "all weights and adapters streamed from disk",
            _ => "all weights streamed from disk",
        })?;
        match self.recomputed_layers {
            0 => {}
            1 => f.write_str(", 1 layer recomputed")?,
            layers => write!(f, ", {layers} layers recomputed")?,
        }
        if self.inputs_on_disk {
            f.write_str(" from inputs on disk")?;
        }
        if self.repeats_prefix {
            f.write_str(", no shared prefix")?;
        }
        Ok(())
    }
}
