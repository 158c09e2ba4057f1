#![doc = include_str!("../README.md")]

mod adam;
mod adaptive;
mod error;
mod file;
mod format;
mod identity;
mod moment;
mod parameter;
mod remote;
mod settings;
mod span;
mod statistics;
mod streamed;
mod update;
mod values;

pub use adam::{Adam, Key, Update};
pub use error::Error;
pub use format::{Levels, MomentFormat, Precision, Rounding};
pub use identity::{Group, Handle};
pub use settings::Settings;
pub use statistics::{Statistics, clip_factor, squared_norm};
pub use tightfit_quant_core::{half, ndarray};
pub use values::Element;

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::adam::step_with_norm;
    pub use crate::format::SPAN;
    pub use crate::parameter::LARGEST_NORM;
    pub use crate::remote::{RemoteAdam, RemoteMoments};
    pub use crate::statistics::add_squared_norms;
    pub use crate::streamed::StreamedAdam;
    pub use crate::update::StepConstants;
}
