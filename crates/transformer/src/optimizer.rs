//! What a run's optimizer has on every device: its settings, and its tensors' names, groups and order. Checkpoints hold
//! all of these, so they must not change.

use tightfit_lora::internal::AdapterShape;
use tightfit_model::Architecture;
use tightfit_model::internal::Slot;
use tightfit_optim4bit::{Adam, Group, Precision, Settings};

use crate::Error;

/// The settings of AdamW that stay the same throughout a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OptimizerSettings {
    /// How the moments are stored.
    pub precision: Precision,
    /// The weight decay of matrices and of DoRA's magnitudes. Norms and biases have none.
    pub weight_decay: f64,
    /// The seed of the stochastic rounding.
    pub seed: u64,
}

/// An optimizer's groups beside the first.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    vectors: Group,
    /// The group of the adapters' `B` matrices, which have a learning rate of their own.
    pub lora_b: Group,
}

/// One of an optimizer's parameters.
#[derive(Clone, Debug)]
pub struct TrainedTensor {
    /// The slot of the weight that it is, or that its adapter is on.
    pub slot: Slot,
    /// Its place among its adapter's tensors, unless it is the weight itself.
    pub index_in_adapter: Option<usize>,
    /// The name that a checkpoint has for it.
    pub name: String,
    /// The number of its values.
    pub len: usize,
    /// The group whose settings it takes.
    pub group: Group,
}

impl OptimizerSettings {
    /// An optimizer that has its groups, and no parameters yet.
    ///
    /// # Errors
    /// If a setting is out of range.
    pub fn groups(self) -> Result<(Adam, Groups), Error> {
        let undecayed = Settings::default().with_precision(self.precision).with_seed(self.seed);
        let decayed = undecayed.with_weight_decay(self.weight_decay);
        let mut adam = Adam::new(decayed)?;
        let groups = Groups { vectors: adam.add_group(undecayed)?, lora_b: adam.add_group(decayed)? };
        Ok((adam, groups))
    }
}

impl Groups {
    /// The tensors of the adapters that `shape_of` gives, and then the weights that are trained.
    pub fn tensors(
        self,
        architecture: &Architecture,
        shape_of: impl Fn(Slot) -> Option<AdapterShape>,
        is_trained: impl Fn(Slot) -> bool,
    ) -> impl Iterator<Item = TrainedTensor> {
        let kinds = [("lora_A", Group::FIRST), ("lora_B", self.lora_b), ("lora_magnitude_vector", Group::FIRST)];
        let of_adapters = architecture.adaptable().into_iter().flat_map(move |spec| {
            let lens = shape_of(spec.slot).into_iter().flat_map(|shape| shape.tensor_lens());
            lens.zip(kinds).enumerate().map(move |(index, (len, (kind, group)))| {
                let name = format!("{}.{kind}", spec.module());
                TrainedTensor { slot: spec.slot, index_in_adapter: Some(index), name, len, group }
            })
        });
        let weights = architecture.tensors().iter().filter(move |spec| is_trained(spec.slot));
        of_adapters.chain(weights.map(move |spec| {
            let group = if spec.shape.len() == 1 { self.vectors } else { Group::FIRST };
            TrainedTensor {
                slot: spec.slot,
                index_in_adapter: None,
                name: spec.name.clone(),
                len: spec.parameters(),
                group,
            }
        }))
    }
}
