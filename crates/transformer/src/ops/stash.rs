//! How the layer loop names the places where matrices wait, out of the way of the operations.

/// Where a part of the stash lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// In the device's own memory.
    Memory,
    /// In a temporary file. A GPU may take the host's memory instead.
    Disk,
}

/// How stashed values are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StashFormat {
    /// As they are.
    F32,
    /// Rounded to the nearest bf16, with ties to even.
    Bf16,
}

impl StashFormat {
    /// The bytes of one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
        }
    }
}

/// A place in the stash, from which values follow each other with no gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The part of the stash that it is in.
    pub store: Store,
    /// How its values are held.
    pub format: StashFormat,
    /// The number of bytes before it in that part.
    pub offset: usize,
}

impl Place {
    /// The place that is `values` further on.
    pub fn after(self, values: usize) -> Self {
        Self { offset: self.offset + values * self.format.bytes(), ..self }
    }
}

/// The size of each part of the stash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StashBytes {
    /// The bytes in [`Store::Memory`].
    pub memory: usize,
    /// The bytes on [`Store::Disk`].
    pub disk: usize,
}
