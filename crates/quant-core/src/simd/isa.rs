//! Detecting and choosing an instruction set.

use std::sync::OnceLock;

use strum::IntoStaticStr;

#[cfg(target_arch = "aarch64")]
use super::dot::arm::{NeonBf16, NeonDotProd, NeonI8mm};
#[cfg(target_arch = "x86_64")]
use super::dot::x86::{Avx512Bf16, Avx512Vnni, AvxVnni};
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(ByteBackend);

/// The [`Simd`](super::Simd) value of an [`Isa`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
        crate::with_byte_dot!(isa, |dot| super::ByteDot::simd(dot).into())
    }
}

macro_rules! backend_from {
    ($($(#[$target:meta])? $simd:ident),*) => {$(
        $(#[$target])?
        impl From<$simd> for Backend {
            #[inline]
            fn from(simd: $simd) -> Self {
                Self::$simd(simd)
            }
        }
    )*};
}

backend_from! {
    #[cfg(target_arch = "x86_64")] Avx512,
    #[cfg(target_arch = "x86_64")] Avx2,
    #[cfg(target_arch = "aarch64")] Neon,
    Portable
}

/// The [`ByteDot`](super::ByteDot) value of an [`Isa`]. Instruction sets are told apart, and named, by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum ByteBackend {
    /// AVX-512 with VNNI.
    #[cfg(target_arch = "x86_64")]
    #[strum(to_string = "avx512-vnni")]
    Avx512Vnni(Avx512Vnni),
    /// AVX-512 alone.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    /// AVX2 with VNNI.
    #[cfg(target_arch = "x86_64")]
    #[strum(to_string = "avx-vnni")]
    AvxVnni(AvxVnni),
    /// AVX2 alone.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// NEON with DotProd and I8MM.
    #[cfg(target_arch = "aarch64")]
    #[strum(to_string = "neon-i8mm")]
    NeonI8mm(NeonI8mm),
    /// NEON with DotProd.
    #[cfg(target_arch = "aarch64")]
    #[strum(to_string = "neon-dotprod")]
    NeonDotProd(NeonDotProd),
    /// NEON alone.
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    /// Plain Rust, for any CPU.
    Portable(Portable),
}

impl ByteBackend {
    /// The backend of `isa`.
    #[inline]
    pub fn of(isa: Isa) -> Self {
        isa.0
    }
}

/// The [`Bf16Dot`](super::Bf16Dot) value of an [`Isa`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bf16Backend {
    /// AVX-512 BF16.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Bf16),
    /// NEON with BF16.
    #[cfg(target_arch = "aarch64")]
    Neon(NeonBf16),
    /// Plain Rust, for any CPU.
    Portable(Portable),
}

impl Bf16Backend {
    /// The backend of `isa`, if the CPU has bf16 dot products on its vectors.
    pub fn of(isa: Isa) -> Option<Self> {
        match Backend::of(isa) {
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(simd) => Avx512Bf16::detect(simd).map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(_) => None,
            #[cfg(target_arch = "aarch64")]
            Backend::Neon(simd) => NeonBf16::detect(simd).map(Self::Neon),
            Backend::Portable(simd) => Some(Self::Portable(simd)),
        }
    }
}

impl Isa {
    /// Every instruction set that this CPU has, fastest first. The last is `portable`.
    pub fn available() -> impl Iterator<Item = Isa> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().and_then(Avx512Vnni::detect).map(ByteBackend::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(ByteBackend::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().and_then(AvxVnni::detect).map(ByteBackend::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(ByteBackend::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().and_then(NeonDotProd::detect).and_then(NeonI8mm::detect).map(ByteBackend::NeonI8mm),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().and_then(NeonDotProd::detect).map(ByteBackend::NeonDotProd),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(ByteBackend::Neon),
            Some(ByteBackend::Portable(Portable)),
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

    /// The name. On x86 it is `avx512-vnni`, `avx512`, `avx-vnni` or `avx2`. On Arm it is `neon-i8mm`, `neon-dotprod`
    /// or `neon`. Any CPU has `portable`.
    pub fn name(self) -> &'static str {
        self.0.into()
    }
}
