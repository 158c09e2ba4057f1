#![doc = include_str!("../README.md")]

mod adam;
mod error;
mod format;
mod moment;
mod norm;
mod settings;
mod update;

pub use adam::{Adam, Handle};
pub use error::Error;
pub use format::{Levels, MomentFormat, Precision, Rounding};
pub use norm::{clip_factor, squared_norm};
pub use settings::Settings;
pub use tightfit_quant_core::{half, ndarray};
