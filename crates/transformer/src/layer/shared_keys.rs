//! Keys and values that one layer lends to later ones, through the stash. They have been turned by their positions already.

use tightfit_model::internal::{AttentionSpec, KeySharing};

use super::Layer;
use super::attention::QkvColumns;
use crate::{Error, Ops};

impl<D: Ops> Layer<'_, D> {
    /// Stashes the keys and values of a layer that lends them, or fills in those of one that borrows them.
    pub(super) fn share_keys(&mut self, attention: &AttentionSpec) -> Result<(), Error> {
        for slice in self.all_tokens.slices(&self.memory.capacity) {
            let own = QkvColumns::new(attention, slice.work.qkv).keys_and_values;
            let passing = slice.work.shared;
            let place = |lender| self.memory.layout.lent(lender).keys_and_values.at(slice.position);
            match attention.sharing {
                KeySharing::None => break,
                KeySharing::Lends => {
                    self.device.copy(own, passing);
                    self.device.stash(passing, place(self.index))?;
                }
                KeySharing::Borrows { lender, .. } => {
                    self.device.unstash(place(lender), passing)?;
                    self.device.copy(passing, own);
                }
            }
        }
        Ok(())
    }

    /// Sums the gradient of shared keys and values, from the last layer that borrows them back to the one that lends them.
    pub(super) fn share_keys_backward(&mut self, attention: &AttentionSpec) -> Result<(), Error> {
        for slice in self.all_tokens.slices(&self.memory.capacity) {
            let own = QkvColumns::new(attention, slice.work.qkv).keys_and_values;
            let sum = slice.work.shared;
            let place = |lender| self.memory.layout.lent(lender).gradient.at(slice.position);
            match attention.sharing {
                KeySharing::None => break,
                KeySharing::Lends => {
                    self.device.unstash(place(self.index), sum)?;
                    self.device.add(sum, own);
                }
                KeySharing::Borrows { lender, is_last } => {
                    if is_last {
                        self.device.copy(own, sum);
                    } else {
                        self.device.unstash(place(lender), sum)?;
                        self.device.add(own, sum);
                    }
                    self.device.stash(sum, place(lender))?;
                }
            }
        }
        Ok(())
    }
}
