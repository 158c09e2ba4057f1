//! The one place where the instruction sets' register-only intrinsics are called.

/// Defines methods of a detected instruction set whose bodies call register-only intrinsics.
macro_rules! intrinsics {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($this:ident $(, $argument:ident: $type:ty)*) -> $result:ty $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name($this, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only after detection of the instructions, and the body takes no pointers.
            unsafe { $body }
        }
    )*};
}
pub(super) use intrinsics;

/// Defines operations on a vector that takes several registers. Each is written as its result in register `$r`, and
/// the macro repeats that for every register.
macro_rules! by_register {
    ($r:ident in $registers:tt; $($name:ident($($argument:ident: $type:ty),*) = $value:expr;)*) => {
        intrinsics! {$(
            fn $name(self, $($argument: $type),*) -> Raw {
                by_register!(@each $r $registers $value)
            }
        )*}
    };
    (@each $r:ident [$($number:literal),*] $value:expr) => {
        [$(bytemuck::must_cast({ let $r = $number; $value })),*]
    };
}
pub(super) use by_register;

/// Defines the proof that the CPU has an extension of the instruction set `$base`.
macro_rules! extension {
    ($(#[$doc:meta])* $name:ident($base:ident) if $is_present:expr, enables $features:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name($base);

        impl $name {
            pub(in crate::simd) fn detect(base: $base) -> Option<Self> {
                if $is_present { Some(Self(base)) } else { None }
            }

            #[inline(always)]
            fn run_enabled<R>(self, kernel: impl FnOnce() -> R) -> R {
                /// `kernel` is inlined into this function, and so is compiled with its features.
                #[target_feature(enable = $features)]
                fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                // SAFETY: `self` exists only after the extension and its base were detected.
                unsafe { enabled(kernel) }
            }
        }
    };
}
pub(super) use extension;
