//! What the first release's README of `tightfit-quant-core` names.

use tightfit_quant_core::half::{bf16, f16};
use tightfit_quant_core::{
    Calibration, Code, Error, Format, Observer, PackedTensor, Part, Quantizer, Scheme, Scratch, convert,
};
use tightfit_testkit::{assert_close, matrix, naive_product};

use crate::Result;

const NF4: Scheme = Scheme::new(Code::Nf4);

pub fn measures_a_tensor() -> Result {
    let weight = matrix(32, 64, 1);
    let packed = PackedTensor::pack(&weight, NF4)?;
    assert_eq!(Format::from(NF4).footprint(&[32, 64])?, packed.bytes());
    assert_eq!(packed.bits_per_weight(), 4.5);
    assert!((packed.compression_ratio() - 32.0 / 4.5).abs() < 1e-9);
    assert!((0.01..0.15).contains(&packed.deviation(&weight)?.relative));
    Ok(())
}

pub fn packs_in_other_ways() -> Result {
    let weight = matrix(32, 64, 1);
    let values = weight.as_slice().expect("a new array is row-major");
    let read = |start: usize, buffer: &mut [f32]| {
        buffer.copy_from_slice(&values[start..start + buffer.len()]);
        Ok::<(), Error>(())
    };
    let in_pieces = Quantizer::new(NF4).pack_with(&[32, 64], read)?;
    assert_eq!(in_pieces.to_array(), PackedTensor::pack(&weight, NF4)?.to_array());

    // Both a static range and a limit on the scales clip the weights, which lie between -1 and 1, to a half.
    let clipped = weight.mapv(|value| value.clamp(-0.5, 0.5));
    let mut observer = Observer::min_max();
    observer.observe(&clipped)?;
    let range = observer.range().expect("it has seen values");
    let in_range = Quantizer::new(Scheme::new(Code::Int8)).with_ranges([range])?.pack(&weight)?;
    assert_close("with a static range", &in_range.to_array(), &clipped, 0.01);
    let limited = Quantizer::new(NF4).with_scale_limits(0.25, 0.5)?.pack(&weight)?;
    assert_close("with limited scales", &limited.to_array(), &clipped, 0.08);
    Ok(())
}

pub fn calibrates() -> Result {
    let weight = matrix(32, 64, 1);
    // Calibration gains the most where the inputs are correlated.
    let x = matrix(200, 64, 2) + matrix(200, 1, 3) * 5.0;
    let mut scratch = Scratch::default();
    let mut calibration = Calibration::new(64)?;
    calibration.observe(x.view(), &mut scratch)?;
    let calibrated = Quantizer::new(NF4).pack_calibrated(weight.view(), &calibration, None, &mut scratch)?;

    let output_error = |packed: PackedTensor<'_>| -> Result<f32> {
        let weight_error = packed.to_array().into_shape_with_order((32, 64))? - &weight;
        Ok(naive_product(x.view(), weight_error.t()).pow2().sum())
    };
    assert!(output_error(calibrated)? < output_error(PackedTensor::pack(&weight, NF4)?)?);
    Ok(())
}

pub fn borrows_and_stores_a_tensor() -> Result {
    let packed = PackedTensor::pack(&matrix(32, 64, 1), NF4)?;
    let parts = [(Part::Codes, packed.part(Part::Codes)), (Part::Scales, packed.part(Part::Scales))];
    let borrowed = PackedTensor::from_parts(packed.shape(), NF4, parts)?;
    assert_eq!(borrowed.to_array(), packed.to_array());

    let text = serde_json::to_string(&packed)?;
    let loaded: PackedTensor<'_> = serde_json::from_str(&text)?;
    assert_eq!(loaded.to_array(), packed.to_array());
    Ok(())
}

pub fn converts_floats() -> Result {
    let values = [1.0f32, 1e10, 1e-20];
    let to_f16 = convert(&values, &mut [f16::ZERO; 3])?;
    assert_eq!(to_f16.overflowed, 1);
    assert_eq!(to_f16.flushed_to_zero, 1);
    assert_eq!(convert(&values, &mut [bf16::ZERO; 3])?.bytes_saved, 6);
    Ok(())
}
