//! Every instruction set that this CPU has, against the portable one.

use proptest::prelude::*;
use tightfit_quant_core::internal::dispatch;
use tightfit_quant_core::internal::simd::{Floats, Ints, Levels, Line, Simd};
use tightfit_quant_core::{Isa, Random};

use crate::seeded;

/// The bits that every operation on floats gives, of those that are meant to agree everywhere.
#[inline(always)]
fn float_results<S: Simd>(s: S, a: &Line, b: &Line) -> Vec<[u32; 16]> {
    let a = s.load(a);
    let b = s.load(b);
    let nan = s.splat(f32::NAN);
    let mut square = [a; 16];
    for (row, lanes) in square.iter_mut().enumerate() {
        *lanes = a + row as f32;
    }
    let mut results = vec![a + b, a - b, a * b, a / b, a.abs().sqrt(), a.bits().to_floats()];
    results.extend([a.min(b), a.max(b), a.if_greater(b, b, a), a.clamp(-3.0, 5.0)]);
    results.extend([a.min(nan), nan.min(a), a.max(nan)]);
    results.extend([a.lookup(b.bits()), a.lookup_low(b.bits() & 7)]);
    results.extend([s.splat(a.largest()), s.splat(a.smallest())]);
    results.extend(Floats::transpose(square));
    results.iter().map(|lanes| lanes.bits().to_array()).collect()
}

/// The result of every operation on integers, which are the bits of `a` and `b`.
#[inline(always)]
fn integer_results<S: Simd>(s: S, a: &Line, b: &Line) -> [[u32; 16]; 8] {
    let i = s.load(a).bits();
    let j = s.load(b).bits();
    [i + j, i * j, i & j, i ^ j, i << 5, i >> 7, s.load(a).round(), Random::new(1).lanes(s, 48)].map(Ints::to_array)
}

/// The bits that every way to widen or decode `bytes` gives, with `levels` as the table for 4-bit codes.
#[inline(always)]
fn decoded_results<S: Simd>(s: S, levels: &Line, words: &Line, bytes: &[u8; 32]) -> Vec<[u32; 16]> {
    let levels = Levels::new(*levels);
    let sixteen_bytes = bytes.first_chunk().unwrap();
    let eight_bytes = bytes.first_chunk().unwrap();
    // The maximum replaces NaN, whose bits may differ.
    let mut floats = vec![Floats::from_bf16(s, bytes), Floats::from_f16(s, bytes).max(s.splat(-1e9))];
    floats.extend(Floats::decode_nibbles(s, &levels, sixteen_bytes));
    floats.extend(s.load(words).decode_lanes(&levels));

    let shuffled = Floats::decode_shuffled(s, &levels, bytes);
    let mut in_order = [[0.0; 16]; 4];
    for place in 0..64 {
        in_order.as_flattened_mut()[S::shuffled_from(place)] = shuffled[place / 16].to_array()[place % 16];
    }
    floats.extend(in_order.iter().map(|line| s.load(line)));

    let mut ints = vec![Ints::from_u8(s, sixteen_bytes), Ints::from_i8(s, sixteen_bytes)];
    ints.push(Ints::from_nibbles(s, eight_bytes) & 15);
    ints.extend(floats.iter().map(|lanes| lanes.bits()));
    ints.iter().map(|lanes| lanes.to_array()).collect()
}

/// The bytes that every way to narrow `a` gives.
#[inline(always)]
fn narrowed_results<S: Simd>(s: S, a: &Line) -> Vec<u8> {
    let a = s.load(a);
    [&a.to_f16()[..], &a.to_bf16(), &a.bits().to_bytes(), &a.bits().to_nibbles()].concat()
}

/// The results whose last bits may depend on the instruction set.
struct Inexact {
    exp: Line,
    sigmoid: Line,
    sum: f32,
}

#[inline(always)]
fn inexact_results<S: Simd>(s: S, a: &Line) -> Inexact {
    let a = s.load(a);
    Inexact { exp: a.exp().to_array(), sigmoid: a.sigmoid().to_array(), sum: a.sum() }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn exact_operations_agree(
        a in prop::array::uniform16(-1e5..1e5f32),
        b in prop::array::uniform16(0.1..9f32),
        bytes: [u8; 32],
    ) {
        let results = |isa: Isa| {
            let floats = dispatch!(isa => float_results(&a, &b));
            let integers = dispatch!(isa => integer_results(&a, &b));
            let decoded = dispatch!(isa => decoded_results(&a, &b, &bytes));
            let narrowed = dispatch!(isa => narrowed_results(&a));
            (floats, integers, decoded, narrowed)
        };
        let portable = Isa::available().last().unwrap();
        for isa in Isa::available() {
            prop_assert_eq!(results(isa), results(portable));
        }
    }

    #[test]
    fn elementary_functions_match_the_standard_library(a in prop::array::uniform16(-87.0..87f32)) {
        for isa in Isa::available() {
            let Inexact { exp, sigmoid, sum } = dispatch!(isa => inexact_results(&a));
            for (lane, x) in a.map(f64::from).into_iter().enumerate() {
                prop_assert!((f64::from(exp[lane]) / x.exp() - 1.0).abs() < 2.4e-7);
                prop_assert!((f64::from(sigmoid[lane]) * (1.0 + (-x).exp()) - 1.0).abs() < 4e-7);
            }
            prop_assert!((sum - a.iter().sum::<f32>()).abs() < 1e-3);
        }
    }
}

#[test]
fn exp_keeps_nan_and_sends_minus_infinity_to_zero() {
    for isa in Isa::available() {
        let exp = |x: f32| dispatch!(isa => inexact_results(&[x; 16])).exp;
        assert!(exp(f32::NAN).iter().all(|x| x.is_nan()));
        assert_eq!(exp(f32::NEG_INFINITY), [0.0; 16]);
    }
}

#[test]
fn instruction_sets_have_their_documented_names_and_come_fastest_first() {
    let names: Vec<&str> = Isa::available().map(Isa::name).collect();
    let mut documented =
        vec!["avx512-vnni", "avx512", "avx-vnni", "avx2", "neon-i8mm", "neon-dotprod", "neon", "portable"];
    documented.retain(|name| names.contains(name));
    assert_eq!(names, documented);
    assert_eq!(names.last(), Some(&"portable"));
}
