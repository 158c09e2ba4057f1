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
