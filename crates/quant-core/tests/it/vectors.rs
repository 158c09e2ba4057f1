//! Every instruction set that this CPU has, against the portable one.

use proptest::prelude::*;
use tightfit_quant_core::simd::{Floats, Ints, Levels, Line, Simd};
use tightfit_quant_core::{Isa, Random, dispatch};

use crate::seeded;

/// The result of every operation that is meant to give the same bits everywhere.
#[inline(always)]
fn exact_results<S: Simd>(s: S, a: &Line, b: &Line, bytes: &[u8; 32]) -> (Vec<[u32; 16]>, Vec<u8>) {
    let (a, b, short) = (s.load(a), s.load(b), bytes.first_chunk().unwrap());
    let (i, j) = (a.bits(), b.bits());
    let mut square = [a; 16];
    for (row, lanes) in square.iter_mut().enumerate() {
        *lanes = a + row as f32;
    }
    let mut floats = vec![a + b, a - b, a * b, a / b, a.min(b), a.max(b), a.abs().sqrt(), a.if_greater(b, b, a)];
    floats.push(a.lookup_low(j & 7));
    floats.extend([a.lookup(j), i.to_floats(), s.splat(a.largest()), s.splat(a.smallest()), a.clamp(-3.0, 5.0)]);
    floats.extend([Floats::from_bf16(s, bytes), Floats::from_f16(s, bytes).max(s.splat(-1e9))]);
    floats.extend(Floats::decode_nibbles(s, &Levels::new(a.to_array()), short));
    floats.extend([a.min(s.splat(f32::NAN)), s.splat(f32::NAN).min(a), a.max(s.splat(f32::NAN))]);
    floats.extend(b.decode_lanes(&Levels::new(a.to_array())));
    let (shuffled, mut in_order) = (Floats::decode_shuffled(s, &Levels::new(a.to_array()), bytes), [[0.0; 16]; 4]);
    for place in 0..64 {
        in_order.as_flattened_mut()[S::shuffled_from(place)] = shuffled[place / 16].to_array()[place % 16];
    }
    floats.extend(in_order.iter().map(|line| s.load(line)));
    floats.extend(Floats::transpose(square));
    let mut ints = vec![i + j, i * j, i & j, i ^ j, i << 5, i >> 7, a.round(), Random::new(1).lanes(s, 48)];
    ints.extend([
        Ints::from_u8(s, short),
        Ints::from_i8(s, short),
        Ints::from_nibbles(s, short.first_chunk().unwrap()) & 15,
    ]);
    ints.extend(floats.iter().map(|lanes| lanes.bits()));
    let narrowed = [&a.to_f16()[..], &a.to_bf16(), &i.to_bytes(), &i.to_nibbles()].concat();
    (ints.iter().map(|lanes| lanes.to_array()).collect(), narrowed)
}

#[inline(always)]
fn inexact_results<S: Simd>(s: S, a: &Line) -> (Line, Line, f32) {
    (s.load(a).exp().to_array(), s.load(a).sigmoid().to_array(), s.load(a).sum())
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn exact_operations_agree(a in prop::array::uniform16(-1e5..1e5f32), b in prop::array::uniform16(0.1..9f32), bytes: [u8; 32]) {
        let portable = Isa::available().last().unwrap();
        for isa in Isa::available() {
            prop_assert_eq!(dispatch!(isa => exact_results(&a, &b, &bytes)), dispatch!(portable => exact_results(&a, &b, &bytes)));
        }
    }

    #[test]
    fn elementary_functions_match_the_standard_library(a in prop::array::uniform16(-87.0..87f32)) {
        for isa in Isa::available() {
            let (exp, sigmoid, sum) = dispatch!(isa => inexact_results(&a));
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
        assert!(dispatch!(isa => inexact_results(&[f32::NAN; 16])).0.iter().all(|x| x.is_nan()));
        assert_eq!(dispatch!(isa => inexact_results(&[f32::NEG_INFINITY; 16])).0, [0.0; 16]);
    }
}
