//! The ways to save memory that leave a run's results alone.

use std::fmt;

use serde::{Deserialize, Serialize};
use tightfit_model::Streamed;
use tightfit_model::internal::TensorSpec;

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
    /// rounding. The two sides of a pair then run apart, and each runs forward twice.
    pub repeats_prefix: bool,
    /// If the job is on a GPU, which weights do not stay there. They come from RAM, or from disk if they are also
    /// [`streamed`](Self::streamed). Any others are on the host only while they are loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub streamed_to_gpu: Option<Streamed>,
    /// Whether the inputs of the recomputed layers leave the GPU, and wait in RAM.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inputs_in_ram: bool,
}

impl Tactics {
    /// The weights that each pass must fetch, to whichever device it runs on.
    pub(crate) fn fetched(&self) -> Streamed {
        self.streamed_to_gpu.unwrap_or(self.streamed)
    }

    /// Whether each pass reads this tensor from disk.
    #[doc(hidden)]
    pub fn reads_from_disk(&self, spec: &TensorSpec) -> bool {
        self.streamed.covers(spec) && self.fetched().covers(spec)
    }

    fn describe_weights(&self) -> &'static str {
        use Streamed::{Everything, Nothing, Tables};
        match (self.streamed_to_gpu, self.streamed) {
            (None, Nothing) => "all weights in memory",
            (None, Tables) => "embeddings and head streamed from disk",
            (None, _) if self.streamed_adapters => "all weights and adapters streamed from disk",
            (None, _) => "all weights streamed from disk",
            (Some(Nothing), _) => "all weights on the GPU",
            (Some(Tables), Nothing) => "embeddings and head streamed from RAM",
            (Some(Tables), _) => "embeddings and head streamed from disk",
            (Some(_), Everything) => "all weights streamed from disk",
            (Some(_), Tables) => "layers streamed from RAM, and embeddings and head from disk",
            (Some(_), _) => "all weights streamed from RAM",
        }
    }
}

impl fmt::Display for Tactics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.describe_weights())?;
        match self.recomputed_layers {
            0 => {}
            1 => f.write_str(", 1 layer recomputed")?,
            layers => write!(f, ", {layers} layers recomputed")?,
        }
        if self.inputs_on_disk {
            f.write_str(" from inputs on disk")?;
        } else if self.inputs_in_ram {
            f.write_str(" from inputs in RAM")?;
        }
        if self.repeats_prefix {
            f.write_str(", no shared prefix")?;
        }
        Ok(())
    }
}
