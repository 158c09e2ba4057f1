//! NF4 and FP4, against the bytes that bitsandbytes gives.

use tightfit_quant_core::{Code, Grouping, PackedTensor, Part, Scheme};
use tightfit_testkit::{Tensors, assert_relative, fixture};

use crate::NF4;

/// The name and the block size of each case in the fixture.
const CASES: [(&str, usize); 4] = [("one", 64), ("odd", 64), ("crossing", 32), ("nested", 32)];

fn reference() -> Tensors {
    Tensors::open(fixture("bitsandbytes.safetensors"))
}

#[test]
fn codes_and_scales_are_the_same_bytes() {
    let reference = reference();
    for code in [Code::Nf4, Code::Fp4] {
        for (case, block) in CASES {
            let scheme = Scheme::new(code).with_grouping(Grouping::Block(block));
            let packed = PackedTensor::pack(&reference.floats(&format!("{case}.values")), scheme).unwrap();
            assert_eq!(packed.part(Part::Codes), reference.bytes(&format!("{case}.{code}.codes")), "{case} {code}");
            assert_eq!(packed.part(Part::Scales), reference.bytes(&format!("{case}.{code}.scales")), "{case} {code}");
        }
        let scheme = Scheme::new(code).with_grouping(Grouping::Block(32));
        let ties = PackedTensor::pack(&reference.floats(&format!("ties.{code}.values")), scheme).unwrap();
        assert_eq!(ties.part(Part::Codes), reference.bytes(&format!("ties.{code}.codes")), "ties of {code}");
    }
}

#[test]
fn double_quantization_decodes_to_the_same_values() {
    let reference = reference();
    for code in [Code::Nf4, Code::Fp4] {
        for (case, block) in CASES {
            let scheme = Scheme::new(code).with_grouping(Grouping::Block(block)).with_double_quant(true);
            let ours = PackedTensor::pack(&reference.floats(&format!("{case}.values")), scheme).unwrap().to_array();
            let theirs = reference.floats(&format!("{case}.{code}.double"));
            // Their encoder misses the nearest scale by one step now and then, which moves a whole block.
            let same = ours.iter().zip(&theirs).filter(|(ours, theirs)| (*ours - *theirs).abs() <= 1e-6).count();
            assert!(same * 100 >= ours.len() * 99, "{case} {code}: {same} of {}", ours.len());
            assert_relative(case, &ours, &theirs, 0.01);
        }
    }
}

#[test]
fn the_dynamic_map_is_the_same_bits() {
    // Every value has the level 1 and a scale of its own, so the values are the levels of the scales.
    let ones = [0xFF; 128];
    let scale_codes: Vec<u8> = (0..=255).collect();
    let parts = [
        (Part::Codes, &ones[..]),
        (Part::Scales, &scale_codes),
        (Part::NestedScales, &1f32.to_le_bytes()),
        (Part::NestedOffset, &[0; 4]),
    ];
    let scheme = NF4.with_grouping(Grouping::Block(1)).with_double_quant(true);
    assert_eq!(PackedTensor::from_parts(&[256], scheme, parts).unwrap().to_array(), reference().floats("dynamic_map"));
}

#[test]
fn the_first_value_takes_the_high_nibble_and_odd_counts_pad_with_zero() {
    let codes =
        |values: &[f32], code| PackedTensor::pack(values, Scheme::new(code)).unwrap().part(Part::Codes).to_vec();
    assert_eq!(codes(&[-1.0, 1.0], Code::Nf4), [0x0F]);
    assert_eq!(codes(&[1.0, -1.0, 0.5], Code::Nf4), [0xF0, 0xC7]);
    assert_eq!(codes(&[1.0, -1.0, 0.5], Code::Fp4), [0x3B, 0x50]);
    assert_eq!(codes(&[0.0; 4], Code::Nf4), [0x77, 0x77]);
}
