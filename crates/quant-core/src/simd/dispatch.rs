//! From an [`Isa`](super::Isa), which is known at run time, to a [`Simd`](super::Simd) type.

/// Evaluates `$body` with `$simd` bound to the `Simd` value of an `Isa`. The body is compiled once for each instruction
/// set, but without its instructions enabled.
#[doc(hidden)]
#[macro_export]
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $crate::internal::simd::Backend::of($isa) {
            #[cfg(target_arch = "x86_64")]
            $crate::internal::simd::Backend::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::internal::simd::Backend::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::internal::simd::Backend::Neon($simd) => $body,
            $crate::internal::simd::Backend::Portable($simd) => $body,
        }
    };
}

/// Like [`with_simd`], with `$dot` bound to the `ByteDot` value of an `Isa`.
#[doc(hidden)]
#[macro_export]
macro_rules! with_byte_dot {
    ($isa:expr, |$dot:ident| $body:expr) => {
        match $crate::internal::simd::ByteBackend::of($isa) {
            #[cfg(target_arch = "x86_64")]
            $crate::internal::simd::ByteBackend::Avx512Vnni($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::internal::simd::ByteBackend::Avx512($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::internal::simd::ByteBackend::AvxVnni($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::internal::simd::ByteBackend::Avx2($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::internal::simd::ByteBackend::NeonI8mm($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::internal::simd::ByteBackend::NeonDotProd($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::internal::simd::ByteBackend::Neon($dot) => $body,
            $crate::internal::simd::ByteBackend::Portable($dot) => $body,
        }
    };
}

/// Like [`with_simd`], with `$dot` bound to the `Bf16Dot` value of an `Isa`. It panics if there is none.
#[doc(hidden)]
#[macro_export]
macro_rules! with_bf16_dot {
    ($isa:expr, |$dot:ident| $body:expr) => {
        match $crate::internal::simd::Bf16Backend::of($isa).expect("the instruction set has bf16") {
            #[cfg(target_arch = "x86_64")]
            $crate::internal::simd::Bf16Backend::Avx512($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::internal::simd::Bf16Backend::Neon($dot) => $body,
            $crate::internal::simd::Bf16Backend::Portable($dot) => $body,
        }
    };
}

/// Calls a function that is generic over `Simd`, with the instructions enabled.
///
/// `dispatch!(function(a, b))` calls `function(simd, a, b)` on the current instruction set, and
/// `dispatch!(isa => function(a, b))` does so on a chosen one.
#[doc(hidden)]
#[macro_export]
macro_rules! dispatch {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::dispatch!($crate::Isa::current() => $function($($argument),*))
    };
    ($isa:expr => $function:ident($($argument:expr),* $(,)?)) => {
        $crate::with_simd!($isa, |simd| {
            $crate::internal::simd::Simd::enable(simd, #[inline(always)] || $function(simd, $($argument),*))
        })
    };
}
