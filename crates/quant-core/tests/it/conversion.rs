//! Conversion among f32, f16 and bf16, against the `half` crate.

use proptest::prelude::*;
use tightfit_quant_core::convert;
use tightfit_quant_core::half::{bf16, f16};
use tightfit_testkit::assert_error;

use crate::seeded;

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn narrowing_rounds_and_counts_as_the_half_crate_does(bits in prop::collection::vec(any::<u32>(), 0..100)) {
        let wide: Vec<f32> = bits.into_iter().map(f32::from_bits).filter(|value| value.is_finite()).collect();
        let mut as_f16 = vec![f16::NAN; wide.len()];
        let report = convert(&wide, &mut as_f16).unwrap();
        prop_assert_eq!(&as_f16, &wide.iter().map(|&x| f16::from_f32(x)).collect::<Vec<_>>());
        prop_assert_eq!(report.overflowed, as_f16.iter().filter(|x| x.is_infinite()).count());
        let flushed = as_f16.iter().zip(&wide).filter(|(narrow, wide)| narrow.to_f32() == 0.0 && **wide != 0.0);
        prop_assert_eq!(report.flushed_to_zero, flushed.count());
        prop_assert_eq!(report.bytes_saved, 2 * wide.len() as isize);

        let mut as_bf16 = vec![bf16::NAN; wide.len()];
        convert(&wide, &mut as_bf16).unwrap();
        prop_assert_eq!(&as_bf16, &wide.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>());
    }
}

#[test]
fn every_finite_bf16_converts_to_f16() {
    // Each value comes twice, so that there is more than one task.
    let from: Vec<bf16> = (0..=u16::MAX).chain(0..=u16::MAX).map(bf16::from_bits).filter(|x| x.is_finite()).collect();
    let mut to = vec![f16::NAN; from.len()];
    let report = convert(&from, &mut to).unwrap();
    assert!(to.iter().zip(&from).all(|(to, from)| to.to_bits() == f16::from_f32(from.to_f32()).to_bits()));
    // Each exponent has 128 values of each sign. Those from 2¹⁶ up overflow, and those from 2⁻²⁵ down become zero.
    assert_eq!(report.overflowed, 4 * 112 * 128);
    assert_eq!(report.flushed_to_zero, 4 * 102 * 128);
    assert_eq!(report.bytes_saved, 0);
}

#[test]
fn every_finite_f16_converts_to_f32() {
    let from: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|x| x.is_finite()).collect();
    let mut to = vec![f32::NAN; from.len()];
    let report = convert(&from, &mut to).unwrap();
    assert!(to.iter().zip(&from).all(|(to, from)| to.to_bits() == from.to_f32().to_bits()));
    assert_eq!(report.overflowed, 0);
    assert_eq!(report.flushed_to_zero, 0);
    assert_eq!(report.bytes_saved, -2 * from.len() as isize);
}

#[test]
fn bad_input_is_named() {
    let mut values = vec![1e30f32; 70_000];
    values[69_999] = f32::from_bits(0x7FFF_FFFF);
    assert_error(convert(&values, &mut vec![bf16::ZERO; 70_000]), &["[69999]", "NaN"]);
    assert_error(convert(&[f16::ONE, f16::INFINITY], &mut [0f32; 2]), &["[1]", "inf"]);
    assert_error(convert(&[1f32], &mut [f16::ZERO; 2]), &["[2]", "[1]"]);
}
