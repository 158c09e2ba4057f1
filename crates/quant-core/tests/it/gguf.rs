//! llama.cpp's blocks, against the `gguf` Python package.

use tightfit_quant_core::ndarray::{Array2, Ix2};
use tightfit_quant_core::{BlockType, PackedTensor, Part, Precision, Scratch};
use tightfit_testkit::{Tensors, assert_error, assert_relative, fixture, matrix, naive_product};

use crate::precision::multiply;

/// Three rows of random blocks, and their values.
fn random_blocks(block_type: BlockType) -> (PackedTensor<'static>, Array2<f32>) {
    let tensors = Tensors::open(fixture("gguf-blocks.safetensors"));
    let bytes = tensors.bytes(&format!("{block_type}.bytes")).to_vec();
    let values = tensors.floats(&format!("{block_type}.values")).into_dimensionality::<Ix2>().unwrap();
    (PackedTensor::from_parts(values.shape(), block_type, [(Part::Codes, bytes)]).unwrap(), values)
}

#[test]
fn every_type_decodes_to_the_bit_from_any_position() {
    for &block_type in BlockType::ALL {
        let (packed, values) = random_blocks(block_type);
        let expected = Vec::from_iter(values.iter().map(|value| value.to_bits()));
        for range in [0..expected.len(), 5..6, 31..300, 500..1111] {
            let mut decoded = vec![0.0; range.len()];
            packed.decode_into(range.start, &mut decoded).unwrap();
            assert_eq!(Vec::from_iter(decoded.into_iter().map(f32::to_bits)), expected[range], "{block_type}");
        }
    }
}

#[test]
fn every_type_multiplies_as_its_values_do() {
    for &block_type in BlockType::ALL {
        let (packed, values) = random_blocks(block_type);
        for (rows, precision, tolerance) in
            [(1, Precision::F32, 1e-5), (37, Precision::F32, 1e-5), (37, Precision::Int8, 0.03)]
        {
            let mut scratch = Scratch::new(2);
            let (x, dy) = (matrix(rows, 512, 1), matrix(rows, 3, 2));
            let y = multiply(x.view(), packed.matrix().t(), precision, &mut scratch);
            let dx = multiply(dy.view(), packed.matrix(), precision, &mut scratch);
            let what = format!("{block_type} in {precision}");
            assert_relative(&what, &y, &naive_product(x.view(), values.t()), tolerance);
            assert_relative(&what, &dx, &naive_product(dy.view(), values.view()), tolerance);
        }
    }
}

#[test]
fn rounding_to_a_type_loses_no_more_than_even_levels_would() {
    // Uniform values between -1 and 1, rounded to n even levels, have an error of 1 / (n - 1) of their own size.
    let values = matrix(8, 512, 3);
    for (block_type, levels) in [
        (BlockType::Q4_0, 15.0),
        (BlockType::Q5_0, 31.0),
        (BlockType::Q8_0, 255.0),
        (BlockType::Q4_K, 16.0),
        (BlockType::Q5_K, 32.0),
        (BlockType::Q6_K, 64.0),
    ] {
        let rounded = PackedTensor::pack(&values, block_type).unwrap().to_array();
        let error = ((&rounded - &values).pow2().sum() / values.pow2().sum()).sqrt();
        assert!(error < 1.0 / (levels - 1.0), "{block_type}: {error}");
    }
}

#[test]
fn rows_that_are_not_whole_blocks_are_refused() {
    assert_error(PackedTensor::pack(&matrix(8, 96, 0), BlockType::Q4_K), &["whole blocks"]);
}
