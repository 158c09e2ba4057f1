//! The option that says where a job runs.

use std::fmt;
use std::str::FromStr;

/// Where a job runs. As text it is `cpu`, `gpu`, `auto` or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The CPU. No GPU's driver is loaded.
    #[default]
    Cpu,
    /// The best GPU, which is a software adapter only if there is no other.
    Gpu,
    /// A real GPU if there is one on which the job fits, and otherwise the CPU.
    Auto,
    /// The adapter that has this number in [`Runner::devices`](crate::Runner::devices).
    Number(usize),
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu),
            "auto" => Ok(Self::Auto),
            number => {
                number.parse().map(Self::Number).map_err(|_| "choose cpu, gpu, auto, or a number from tightfit devices")
            }
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu => f.write_str("gpu"),
            Self::Auto => f.write_str("auto"),
            Self::Number(number) => number.fmt(f),
        }
    }
}
