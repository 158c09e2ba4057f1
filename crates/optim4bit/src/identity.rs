//! Handles to an optimizer's parameters and groups, which other optimizers refuse.

use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

use tightfit_quant_core::Random;

/// The optimizer that gave out a handle. Clones share it.
///
/// A state file cannot hold it, as equal runs must write equal bytes. So a loaded optimizer has none, and owners take no
/// part in comparisons.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner(Option<u64>);

impl Owner {
    pub const UNKNOWN: Self = Self(None);

    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(Some(NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    /// Whether the two could be the same optimizer. An unknown owner could be any.
    pub fn may_be(self, other: Self) -> bool {
        self.0.is_none() || other.0.is_none() || self.0 == other.0
    }
}

impl PartialEq for Owner {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Owner {}

impl Hash for Owner {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// A parameter tensor of an [`Adam`](crate::Adam). It stays valid in a clone, and in a saved and loaded copy.
///
/// Another optimizer refuses it. A loaded one does so unless it has the same name and length in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    pub(crate) index: usize,
    pub(crate) owner: Owner,
    /// A hash of the name and the length.
    signature: u64,
}

impl Handle {
    pub(crate) fn new(owner: Owner, index: usize, name: &str, len: usize) -> Self {
        Self { index, owner, signature: Random::new(len as u64).named(name).bits(0) }
    }
}

/// Parameters that share their [`Settings`](crate::Settings). It stays valid in a clone of its optimizer, and in a saved
/// and loaded copy.
///
/// Another optimizer refuses it. A loaded one does so unless it has a group in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub(crate) index: usize,
    pub(crate) owner: Owner,
}

impl Group {
    /// The group with the settings that the optimizer was made with. Every optimizer has it.
    pub const FIRST: Self = Self { index: 0, owner: Owner::UNKNOWN };

    pub(crate) fn new(owner: Owner, index: usize) -> Self {
        if index == 0 { Self::FIRST } else { Self { index, owner } }
    }
}
