//! Integer codes, static ranges, limits on the scales, and observers.

use tightfit_quant_core::ndarray::array;
use tightfit_quant_core::{Code, Format, Grouping, Observer, Part, Quantizer, Random, Scheme, Symmetry};
use tightfit_testkit::{assert_close, assert_error};

const INT8: Scheme = Scheme::new(Code::Int8);

#[test]
fn integer_codes_are_those_of_their_definitions() {
    let codes_and_offsets = |scheme: Scheme, values: &[f32]| {
        let packed = Quantizer::new(scheme.with_grouping(Grouping::Tensor)).pack(values).unwrap();
        (packed.part(Part::Codes).to_vec(), packed.part(Part::Offsets).to_vec())
    };
    let int8_zero_point = INT8.with_symmetry(Symmetry::ZeroPoint);
    let int4 = Scheme::new(Code::Int4);
    let int4_affine = int4.with_symmetry(Symmetry::Affine);
    assert_eq!(codes_and_offsets(INT8, &[127.0, -2.5, 3.5]), (vec![127, -2i8 as u8, 4], vec![]));
    assert_eq!(codes_and_offsets(int8_zero_point, &[-55.0, 0.0, 200.0]), (vec![0, 55, 255], vec![55]));
    assert_eq!(codes_and_offsets(int4, &[-7.0, 2.2, 7.0]), (vec![0x1A, 0xF8], vec![]));
    assert_eq!(codes_and_offsets(int4_affine, &[1.0, 16.0, 4.0, 9.0]), (vec![0x0F, 0x38], vec![0x80, 0x3F]));
}

#[test]
fn static_ranges_set_the_scales_and_clip_what_lies_outside() {
    let values = array![[0.5, -3.0, 9.0], [0.5, -3.0, 9.0]];
    let decoded = |ranges: &[(f32, f32)]| {
        Quantizer::new(INT8).with_ranges(ranges.iter().copied())?.pack(&values).map(|packed| packed.to_array())
    };
    let one_for_all = decoded(&[(-1.0, 1.27)]).unwrap();
    assert_close("one for all", &one_for_all, &[0.5, -1.27, 1.27, 0.5, -1.27, 1.27], 1e-6);
    let one_for_each = decoded(&[(-1.27, 0.0), (0.0, 12.7)]).unwrap();
    assert_close("one for each", &one_for_each, &[0.5, -1.27, 1.27, 0.5, -3.0, 9.0], 1e-6);
    assert_error(decoded(&[(0.0, 1.0); 3]), &["ranges", "[3]", "[2]"]);
    assert_error(decoded(&[]), &["ranges"]);
    assert_error(decoded(&[(1.0, f32::NAN)]), &["range", "NaN"]);
    assert_error(Quantizer::new(Format::F16).with_ranges([(0.0, 1.0)]).unwrap().pack(&values), &["float format"]);
}

#[test]
fn scales_stay_within_their_limits() {
    let quantizer = Quantizer::new(INT8).with_scale_limits(0.01, 0.5).unwrap();
    let packed = quantizer.pack(&array![[0.024, 0.0], [12.7, 1.0], [1000.0, 1.0]]).unwrap();
    assert_close("values", &packed.to_array(), &[0.02, 0.0, 12.7, 1.0, 63.5, 1.0], 1e-6);
    for (min, max) in [(2.0, 1.0), (-1.0, 1.0), (f32::NAN, 1.0), (0.0, f32::NAN), (0.0, 0.0)] {
        assert_error(Quantizer::new(INT8).with_scale_limits(min, max), &["scales"]);
    }
}

#[test]
fn observers_find_the_extremes_and_the_percentiles_of_all_batches() {
    let mut samples: Vec<f32> = (0..10_000).map(|at| (Random::new(1).normal(at) * 2.0).exp() - 3.0).collect();
    let mut extremes = Observer::min_max();
    let mut most = Observer::percentile(99.9).unwrap();
    let mut all = Observer::percentile(100.0).unwrap();
    for observer in [&mut extremes, &mut most, &mut all] {
        assert_eq!(observer.range(), None);
        for batch in samples.chunks(777) {
            observer.observe(batch).unwrap();
        }
        assert_error(observer.observe(&[1e30, f32::NAN]), &["[1]", "NaN"]);
    }
    samples.sort_by(f32::total_cmp);
    assert_eq!(extremes.range(), Some((samples[0], samples[9999])));
    assert_eq!(all.range(), extremes.range());
    let (low, high) = most.range().unwrap();
    assert!((samples[10] * 1.008..=samples[10]).contains(&low));
    assert!((samples[9989]..=samples[9989] * 1.008).contains(&high));
    assert_error(Observer::percentile(0.999), &["percentile", "above 50"]);
}
