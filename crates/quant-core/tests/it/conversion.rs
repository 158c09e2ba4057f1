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
        let (mut halves, mut brains) = (vec![f16::NAN; wide.len()], vec![bf16::NAN; wide.len()]);
        let (report, _) = (convert(&wide, &mut halves).unwrap(), convert(&wide, &mut brains).unwrap());
        prop_assert_eq!(&halves, &wide.iter().map(|&x| f16::from_f32(x)).collect::<Vec<_>>());
        prop_assert_eq!(&brains, &wide.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>());
        prop_assert_eq!(report.overflowed, halves.iter().filter(|x| x.is_infinite()).count());
        prop_assert_eq!(report.flushed_to_zero, halves.iter().zip(&wide).filter(|(x, wide)| x.to_f32() == 0.0 && **wide != 0.0).count());
        prop_assert_eq!(report.bytes_saved, 2 * wide.len() as isize);
    }
}

#[test]
fn every_finite_half_converts_to_the_other_types() {
    let brains: Vec<bf16> = (0..=u16::MAX).chain(0..=u16::MAX).map(bf16::from_bits).filter(|x| x.is_finite()).collect();
    let mut halves = vec![f16::NAN; brains.len()];
    let report = convert(&brains, &mut halves).unwrap();
    assert!(halves.iter().zip(&brains).all(|(half, brain)| half.to_bits() == f16::from_f32(brain.to_f32()).to_bits()));
    // From 2¹⁶ up, and from 2⁻²⁵ down; both signs, twice over.
    assert_eq!((report.overflowed, report.flushed_to_zero, report.bytes_saved), (4 * 112 * 128, 4 * 102 * 128, 0));

    let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|x| x.is_finite()).collect();
    let mut wide = vec![f32::NAN; halves.len()];
    let report = convert(&halves, &mut wide).unwrap();
    assert!(wide.iter().zip(&halves).all(|(wide, half)| wide.to_bits() == half.to_f32().to_bits()));
    assert_eq!((report.overflowed, report.flushed_to_zero, report.bytes_saved), (0, 0, -2 * halves.len() as isize));
}

#[test]
fn bad_input_is_named() {
    let mut values = vec![1e30f32; 70_000];
    values[69_999] = f32::from_bits(0x7FFF_FFFF);
    assert_error(convert(&values, &mut vec![bf16::ZERO; 70_000]), &["[69999]", "NaN"]);
    assert_error(convert(&[f16::ONE, f16::INFINITY], &mut [0f32; 2]), &["[1]", "inf"]);
    assert_error(convert(&[1f32], &mut [f16::ZERO; 2]), &["[2]", "[1]"]);
}
