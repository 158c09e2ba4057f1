use std::sync::OnceLock;

#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Backend);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

impl Isa {
    /// Every instruction set that this CPU has, fastest first. The last is `portable`.
    pub fn available() -> impl Iterator<Item = Isa> {
        [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Backend::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Backend::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Backend::Neon),
            Some(Backend::Portable(Portable)),
        ]
        .into_iter()
        .flatten()
        .map(Isa)
    }

    /// The one that the environment variable `TIGHTFIT_ISA` names, if this CPU has it, or else the fastest.
    pub fn current() -> Isa {
        static CURRENT: OnceLock<Isa> = OnceLock::new();
        *CURRENT.get_or_init(|| {
            let wanted = std::env::var("TIGHTFIT_ISA").unwrap_or_default();
            let named = Isa::available().find(|isa| isa.name() == wanted);
            named.or_else(|| Isa::available().next()).unwrap_or(Isa(Backend::Portable(Portable)))
        })
    }

    /// `avx512`, `avx2`, `neon` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Backend::Neon(_) => "neon",
            Backend::Portable(_) => "portable",
        }
    }

    #[doc(hidden)]
    pub fn backend(self) -> Backend {
        self.0
    }
}
