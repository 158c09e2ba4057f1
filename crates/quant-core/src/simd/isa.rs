//! Detecting and choosing an instruction set.

use std::sync::OnceLock;

use strum::IntoStaticStr;

#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Backend);

/// What an [`Isa`] holds: the [`Simd`](super::Simd) value of its instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Backend {
    /// AVX-512 F, BW, DQ and VL.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    /// AVX2 with FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// Arm's NEON.
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    /// Plain Rust, for any CPU.
    Portable(Portable),
}

impl Backend {
    /// The backend of `isa`.
    #[inline]
    pub fn of(isa: Isa) -> Self {
        isa.0
    }
}

impl Isa {
    /// Every instruction set that this CPU has, fastest first. The last is `portable`.
    pub fn available() -> impl Iterator<Item = Isa> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Backend::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Backend::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Backend::Neon),
            Some(Backend::Portable(Portable)),
        ];
        detected.into_iter().flatten().map(Isa)
    }

    /// The instruction set that the environment variable `TIGHTFIT_ISA` names, if this CPU has it, or else the fastest.
    pub fn current() -> Isa {
        static CURRENT: OnceLock<Isa> = OnceLock::new();
        *CURRENT.get_or_init(|| {
            let requested = std::env::var("TIGHTFIT_ISA").unwrap_or_default();
            let fastest = Isa::available().next().expect("the portable code runs anywhere");
            Isa::available().find(|isa| isa.name() == requested).unwrap_or(fastest)
        })
    }

    /// The name, which is `avx512`, `avx2`, `neon` or `portable`.
    pub fn name(self) -> &'static str {
        self.0.into()
    }
}
