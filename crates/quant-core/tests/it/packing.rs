//! Packing and decoding in every format.

use proptest::prelude::*;
use tightfit_quant_core::half::{bf16, f16};
use tightfit_quant_core::ndarray::{Array, array, s};
use tightfit_quant_core::{Code, Error, Format, Grouping, PackedTensor, Part, Scheme, Symmetry};
use tightfit_testkit::{assert_close, assert_error, matrix, values};

use crate::{NF4, any_format, any_scheme, schemes, seeded};

/// The most that rounding can move a value of `group`, worked out from the format's definition.
fn error_bound(scheme: Scheme, group: &[f32]) -> f32 {
    let low = group.iter().copied().fold(f32::MAX, f32::min);
    let high = group.iter().copied().fold(f32::MIN, f32::max);
    let size = low.abs().max(high.abs());
    let steps = ((1 << scheme.code().bits()) - 1) as f32;
    let step = match (scheme.code(), scheme.symmetry()) {
        (Code::Nf4, _) => size * 0.3039,
        (Code::Fp4, _) => size / 3.0,
        (_, Symmetry::Symmetric) => 2.0 * size / (steps - 1.0),
        (_, Symmetry::ZeroPoint) => (high.max(0.0) - low.min(0.0)) / steps,
        _ => (high - low + size / 128.0) * (1.0 + 1.0 / 128.0) / steps,
    };
    step / 2.0 + size * 1e-6
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn every_value_is_within_half_a_step(
        scheme in any_scheme(),
        rows in 1..40usize,
        columns in 1..700usize,
        shift in -1.5..1.5f32,
    ) {
        let scheme = scheme.with_double_quant(false);
        let original = matrix(rows, columns, 3) * matrix(rows, 1, 4) + shift;
        let decoded = PackedTensor::pack(&original, scheme).unwrap().to_array();
        prop_assert_eq!(decoded.shape(), original.shape());
        let group_len = match scheme.grouping() {
            Grouping::Block(size) => size,
            Grouping::Channel => columns,
            _ => rows * columns,
        };
        let decoded_groups = decoded.as_slice().unwrap().chunks(group_len);
        let original_groups = original.as_slice().unwrap().chunks(group_len);
        for (decoded, original) in decoded_groups.zip(original_groups) {
            assert_close("a group", decoded, original, error_bound(scheme, original));
        }
    }

    #[test]
    fn bytes_equal_the_footprint_and_any_span_decodes_alike(
        format in any_format(),
        len in 1..900usize,
        share_skipped in 0.0..1.0f64,
    ) {
        let packed = PackedTensor::pack(&values(len, 5), format).unwrap();
        prop_assert_eq!(packed.bytes(), format.footprint(&[len]).unwrap());
        let start = (share_skipped * len as f64) as usize;
        let mut span = vec![1e9; len - start];
        packed.decode_into(start, &mut span).unwrap();
        prop_assert_eq!(span, packed.to_array().slice(s![start..]).to_vec());
    }
}

#[test]
fn tensors_larger_than_a_task_are_packed_like_their_pieces() {
    let whole = matrix(3, 150_001, 1);
    for scheme in [NF4.with_grouping(Grouping::Channel), Scheme::new(Code::Int8).with_symmetry(Symmetry::ZeroPoint)] {
        let decoded = PackedTensor::pack(&whole, scheme).unwrap().to_array();
        for row in 0..3 {
            let alone = PackedTensor::pack(whole.row(row), scheme.with_grouping(Grouping::Tensor)).unwrap();
            assert_close("a row", decoded.slice(s![row, ..]), &alone.to_array(), 0.0);
        }
    }
}

#[test]
fn floats_round_as_the_half_crate_does() {
    let original: Vec<f32> = values(999, 2).iter().zip(0..).map(|(x, i)| x * 2f32.powi(i % 45 - 30)).collect();
    let through = |format| PackedTensor::pack(&original, format).unwrap().to_array().into_raw_vec_and_offset().0;
    assert_eq!(through(Format::F32), original);
    assert_eq!(through(Format::F16), original.iter().map(|&x| f16::from_f32(x).to_f32()).collect::<Vec<_>>());
    assert_eq!(through(Format::Bf16), original.iter().map(|&x| bf16::from_f32(x).to_f32()).collect::<Vec<_>>());
}

#[test]
fn all_zero_blocks_come_back_exactly() {
    let mut original = values(128, 1);
    original[64..].fill(0.0);
    for scheme in schemes() {
        let decoded = PackedTensor::pack(&original, scheme).unwrap().to_array();
        assert_close("zeros", decoded.slice(s![64..]), &[0.0; 64], 0.0);
        assert_close("the rest", &decoded, &original, 0.18);
        assert_close("only zeros", &PackedTensor::pack(&[0.0; 70], scheme).unwrap().to_array(), &[0.0; 70], 0.0);
    }
}

#[test]
fn tiny_and_huge_blocks_stay_finite_and_close() {
    for scheme in schemes() {
        for size in [1e-40f32, 1e-6, 1e38] {
            let original: Vec<f32> = (0..64).map(|i| if i % 2 == 0 { size } else { -size }).collect();
            let decoded = PackedTensor::pack(&original, scheme).unwrap().to_array();
            // The least bf16 is 9e-41.
            let floor = if scheme.symmetry() == Symmetry::Affine { 9.2e-41 } else { 0.0 };
            assert_close(&format!("{scheme:?} at {size}"), &decoded, &original, size * 0.08 + floor);
        }
    }
}

#[test]
fn a_short_last_block_is_scaled_by_its_own_values() {
    for shape in [&[1][..], &[63], &[64], &[65], &[3, 5], &[], &[0], &[2, 0]] {
        let original = Array::from_elem(shape, 0.25f32);
        let packed = PackedTensor::pack(&original, NF4).unwrap();
        assert_eq!(packed.part(Part::Codes).len(), original.len().div_ceil(2));
        assert_eq!(packed.to_array(), original);
    }
}

#[test]
fn views_pack_like_their_contiguous_copies() {
    let small = array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]];
    let large = matrix(300, 120, 1).into_shape_with_order((10, 30, 120)).unwrap();
    for view in [small.t().into_dyn(), large.t().into_dyn(), large.slice(s![..;-1, 1..;2, 3..]).into_dyn()] {
        let copy = view.as_standard_layout();
        assert_eq!(PackedTensor::pack(&view, NF4).unwrap(), PackedTensor::pack(&copy, NF4).unwrap());
    }
}

#[test]
fn double_quantization_costs_little_accuracy() {
    let original = matrix(257, 64, 1) * (matrix(257, 1, 2) + 1.5);
    let error = |scheme| (PackedTensor::pack(&original, scheme).unwrap().to_array() - &original).pow2().sum().sqrt();
    for scheme in schemes().into_iter().filter(|scheme| scheme.double_quant()) {
        let allowed = if scheme.code() == Code::Int8 { 1.1 } else { 1.01 };
        assert!(error(scheme) < allowed * error(scheme.with_double_quant(false)), "{scheme:?}");
    }
}

#[test]
fn sizes_are_exact_or_refused() {
    assert_eq!(Format::from(NF4).footprint(&[65536, 32768]), Ok((1 << 30) + (1 << 27)));
    assert_eq!(Format::from(NF4.with_double_quant(true)).footprint(&[4096, 4096]), Ok(8_388_608 + 262_144 + 4096 + 4));
    assert!(matches!(Format::F32.footprint(&[usize::MAX, 2]), Err(Error::ShapeOverflow { .. })));
    assert!(matches!(Format::F32.footprint(&[usize::MAX, 2, 0]), Err(Error::ShapeOverflow { .. })));
    for size in [0, usize::MAX] {
        let result = PackedTensor::pack(&[1.0], NF4.with_grouping(Grouping::Block(size)));
        assert!(matches!(result, Err(Error::BlockSize { .. })));
    }
}

#[test]
fn the_first_value_that_cannot_be_packed_is_named() {
    let mut original = matrix(900, 500, 1);
    original[[899, 1]] = f32::NAN;
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        original[[400, 7]] = bad;
        for format in [NF4.into(), Scheme::new(Code::Int8).into(), Format::Bf16, Format::F32] {
            assert_error(PackedTensor::pack(&original, format), &["[400, 7]", &bad.to_string()]);
        }
    }
    assert_error(PackedTensor::pack(&[65519.0, 65520.0], Format::F16), &["[1]", "too large for f16"]);
}

#[test]
fn borrowed_bytes_need_no_alignment_and_are_checked() {
    let packed = PackedTensor::pack(&values(100, 1), NF4).unwrap();
    // One byte of padding comes before the eight bytes of the scales.
    let buffer = [&[0][..], packed.part(Part::Scales), packed.part(Part::Codes)].concat();
    let view = |scales, codes| PackedTensor::from_parts(&[100], NF4, [(Part::Scales, scales), (Part::Codes, codes)]);
    let borrowed = view(&buffer[1..9], &buffer[9..]).unwrap();
    assert_eq!(borrowed.part(Part::Codes).as_ptr(), buffer[9..].as_ptr());
    assert_eq!(borrowed.to_array(), packed.to_array());
    assert_error(view(&buffer[1..9], &buffer[10..]), &["49 bytes", "needs 50"]);
    assert_error(view(&[0, 0, 0, 0, 0xFF, 0xFF, 0xFF, 0xFF], &buffer[9..]), &["entry 1", "scales"]);
    assert_error(packed.decode_into(99, &mut [0.0; 2]), &["99..101"]);
}
