//! A model's adapters: those of a PEFT folder, and those that a run starts with.

mod adopting;
mod starting;
mod stored;

pub use adopting::adopt_adapters;
pub(crate) use starting::{adapter_fingerprint, starting_adapters};
pub use stored::{load_adapters, stored_table_changes};
