//! What a tensor says about its size and its error, its names, and storing it with serde.

use proptest::prelude::*;
use serde_json::{Value, json};
use tightfit_quant_core::{Code, Format, Grouping, PackedTensor, Part, Scheme, Symmetry};
use tightfit_testkit::{assert_close, assert_error, fixture, matrix, read_json, values};

use crate::{NF4, any_format, seeded};

#[test]
fn bits_and_ratios_come_from_the_buffers() {
    let large = matrix(1024, 1024, 1);
    let affine = |code| Scheme::new(code).with_symmetry(Symmetry::Affine);
    let bits = |scheme: Scheme| PackedTensor::pack(&large, scheme).unwrap().bits_per_weight();
    assert_eq!(bits(NF4), 4.5);
    assert!((bits(NF4.with_double_quant(true)) - 4.127).abs() < 1e-4);
    assert_eq!(bits(affine(Code::Int4).with_grouping(Grouping::Block(32))), 4.0 + 32.0 / 32.0);
    assert_eq!(bits(affine(Code::Int8).with_grouping(Grouping::Block(128))), 8.0 + 32.0 / 128.0);
    let small = PackedTensor::pack(&[1.0; 3], NF4).unwrap();
    assert_eq!(small.bytes(), 6);
    assert_eq!(small.bits_per_weight(), 16.0);
    assert_eq!(small.compression_ratio(), 2.0);
}

#[test]
fn the_deviation_is_that_of_the_decoded_values() {
    let original = matrix(130, 70, 1);
    let packed = PackedTensor::pack(original.t(), NF4).unwrap();
    let deviation = packed.deviation(original.t()).unwrap();
    let errors = (packed.to_array() - original.t()).abs();
    let rms = errors.pow2().mean().unwrap().sqrt();
    let relative = rms / original.pow2().mean().unwrap().sqrt();
    let largest = errors.iter().copied().fold(0.0, f32::max);
    let actual = [deviation.rms as f32, deviation.relative as f32, deviation.largest as f32];
    assert_close("deviation", &actual, &[rms, relative, largest], 1e-6);
    assert_error(packed.deviation(&original), &["[130, 70]", "[70, 130]"]);
    assert_error(packed.deviation(&(&original.t() * f32::NAN)), &["[0, 0]", "NaN"]);
}

#[test]
fn names_are_spelled_for_people_and_can_be_padded() {
    assert_eq!(format!("{} {} {:<5}|{:>5}", Code::Nf4, Code::Fp4, Code::Int4, Code::Int8), "nf4 fp4 int4 | int8");
    assert_eq!(format!("{:<7}|{}", Part::Codes, Part::NestedMap), "values |second-level levels");
    assert_eq!(Format::from(NF4.with_double_quant(true)).to_string(), "nf4 (block 64, double-quantized)");
    let zero_point = Scheme::new(Code::Int8).with_symmetry(Symmetry::ZeroPoint);
    assert_eq!(Format::from(zero_point).to_string(), "int8 zero-point (per channel)");
}

fn load(stored: Value) -> serde_json::Result<PackedTensor<'static>> {
    serde_json::from_value(stored)
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn serde_keeps_every_byte(format in any_format(), len in 0..200usize) {
        let packed = PackedTensor::pack(&values(len, 1), format).unwrap();
        prop_assert_eq!(load(json!(packed)).unwrap(), packed);
    }
}

#[test]
fn the_first_serde_version_still_loads() {
    let stored = load(read_json(fixture("stored/packed-tensor-v1.json"))).unwrap();
    assert_close("values", &stored.to_array(), &[-2.0, 0.0, 1.0, 13.0, 2.0, 4.0], 0.0);
}

#[test]
fn serde_refuses_what_is_inconsistent() {
    let changed = |format: Format, pointer: &str, value: Value| {
        let mut stored = json!(PackedTensor::pack(&[1.0, 2.0], format).unwrap());
        *stored.pointer_mut(pointer).unwrap() = value;
        load(stored)
    };
    let zero_point = Scheme::new(Code::Int4).with_symmetry(Symmetry::ZeroPoint);
    assert_error(changed(NF4.into(), "/shape", json!([3])), &["1 bytes", "needs 2"]);
    assert_error(changed(NF4.into(), "/shape", json!([u64::MAX, 2])), &["overflows"]);
    assert_error(changed(NF4.into(), "/format/quantized/grouping/block", json!(0)), &["block size of 0"]);
    assert_error(changed(NF4.into(), "/format/quantized/grouping/block", json!(u64::MAX)), &["block size"]);
    assert_error(changed(NF4.into(), "/format/quantized/symmetry", json!("affine")), &["symmetric"]);
    assert_error(changed(NF4.into(), "/parts/1", json!([0, 0, 192, 127])), &["entry 0", "scales"]);
    assert_error(changed(zero_point.into(), "/parts/2", json!([16])), &["entry 0", "offsets"]);
    assert_error(changed(Format::F16, "/parts/0", json!([0, 0, 0, 124])), &["[1]", "inf"]);
    assert_error(changed(NF4.into(), "/parts", json!([])), &["six parts"]);
    assert_error(changed(NF4.into(), "/format_version", json!(2)), &["version is 2"]);
}
