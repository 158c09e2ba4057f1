//! Packed tensors on their own: copies, conversions and both products.

use tightfit_gpu::Gpu;
use tightfit_gpu::internal::Tile;
use tightfit_quant_core::ndarray::{Array2, Ix2, s};
use tightfit_quant_core::{BlockType, Code, Format, Grouping, PackedTensor, Part, Precision, Scheme, Symmetry};
use tightfit_testkit::{Tensors, assert_close, assert_relative, fixture, matrix, naive_product};

use crate::Rig;

const NF4: Scheme = Scheme::new(Code::Nf4).with_double_quant(true);

/// Every valid format with these groups.
fn formats(groupings: &[Grouping]) -> Vec<Format> {
    let mut formats = vec![Format::F32, Format::F16, Format::Bf16];
    for code in [Code::Nf4, Code::Fp4, Code::Int4, Code::Int8] {
        for symmetry in [Symmetry::Symmetric, Symmetry::ZeroPoint, Symmetry::Affine] {
            for &grouping in groupings {
                let scheme = Scheme::new(code).with_symmetry(symmetry).with_grouping(grouping);
                formats.extend([false, true].map(|nests| Format::from(scheme.with_double_quant(nests))));
            }
        }
    }
    formats.retain(|format| format.footprint(&[8, 8]).is_ok());
    formats
}

/// `x · Wᵀ` and `dy · W`.
fn products(
    gpu: &mut Gpu,
    weight: &PackedTensor<'_>,
    [x, dy]: [&Array2<f32>; 2],
    precision: Precision,
) -> [Array2<f32>; 2] {
    let weight = gpu.upload(weight).unwrap();
    let [mut y, mut dx] = [dy, x].map(|like| gpu.upload_array(like).unwrap());
    let [x, dy] = [x, dy].map(|values| gpu.upload_array(values).unwrap());
    gpu.forward(&x, &weight, &mut y, precision).unwrap();
    gpu.backward(&dy, &weight, &mut dx, precision).unwrap();
    [y, dx].map(|result| gpu.download_array(&result).unwrap().into_dimensionality().unwrap())
}

/// Compares both products with their definition, and returns them.
fn check_products(
    gpu: &mut Gpu,
    format: Format,
    [rows, inputs, outputs]: [usize; 3],
    precision: Precision,
) -> [Array2<f32>; 2] {
    check_products_with(gpu, &PackedTensor::pack(&matrix(outputs, inputs, 1), format).unwrap(), rows, precision)
}

fn check_products_with(
    gpu: &mut Gpu,
    weight: &PackedTensor<'_>,
    rows: usize,
    precision: Precision,
) -> [Array2<f32>; 2] {
    let (format, outputs, inputs) = (weight.format(), weight.shape()[0], weight.shape()[1]);
    let dense = weight.to_array().into_dimensionality::<Ix2>().unwrap();
    let (x, dy) = (matrix(rows, inputs, 2), matrix(rows, outputs, 3));
    let [y, dx] = products(gpu, weight, [&x, &dy], precision);
    let what = format!("{format} in {precision}, {rows} x {inputs} x {outputs}");
    let tolerance = if precision == Precision::F16 { 2e-3 } else { 1e-5 };
    assert_relative(&what, &y, &naive_product(x.view(), dense.t()), tolerance);
    assert_relative(&what, &dx, &naive_product(dy.view(), dense.view()), tolerance);
    [y, dx]
}

#[test]
fn every_format_goes_up_decodes_and_comes_back_as_it_is() {
    let Some(rig) = Rig::find() else { return };
    let mut gpu = rig.open();
    for format in formats(&[Grouping::Tensor, Grouping::Channel, Grouping::Block(6), Grouping::Block(64)]) {
        for (rows, columns) in [(1, 1), (37, 53), (300, 64)] {
            let packed = PackedTensor::pack(&matrix(rows, columns, 0), format).unwrap();
            let uploaded = gpu.upload(&packed).unwrap();
            assert_eq!(uploaded.bytes(), packed.bytes());
            assert_eq!(gpu.download(&uploaded).unwrap(), packed, "{format}");
            let decoded = gpu.convert(&uploaded, Format::F32).unwrap();
            assert_close(&format.to_string(), &gpu.download_array(&decoded).unwrap(), &packed.to_array(), 2e-7);
        }
    }
}

#[test]
fn quantizing_gives_what_the_host_does() {
    let Some(rig) = Rig::find() else { return };
    let mut gpu = rig.open();
    for format in formats(&[Grouping::Tensor, Grouping::Channel, Grouping::Block(6), Grouping::Block(64)]) {
        for (rows, columns) in [(1, 1), (37, 53), (300, 64)] {
            let mut values = matrix(rows, columns, 0) + 0.3;
            values.slice_mut(s![1..rows.min(3), ..]).fill(0.0);
            let floats = gpu.upload_array(&values).unwrap();
            let packed = gpu.convert(&floats, format).unwrap();
            let ours = gpu.download_array(&packed).unwrap();
            let theirs = PackedTensor::pack(&values, format).unwrap().to_array();
            for ((ours, theirs), value) in ours.iter().zip(&theirs).zip(&values) {
                // Only a value that lies halfway between two levels may take the other.
                let is_halfway = (ours.midpoint(*theirs) - value).abs() < 1e-6 && format.scheme().is_some();
                assert!(ours == theirs || is_halfway, "{format}: {value} became {ours}, not {theirs}");
            }
        }
    }
}

#[test]
fn one_packed_format_converts_to_another() {
    let Some(rig) = Rig::find() else { return };
    let mut gpu = rig.open();
    let bytes = PackedTensor::pack(&matrix(9, 70, 0), Scheme::new(Code::Int8)).unwrap();
    let uploaded = gpu.upload(&bytes).unwrap();
    let halves = gpu.convert(&uploaded, Format::Bf16).unwrap();
    assert_eq!(gpu.download(&halves).unwrap(), PackedTensor::pack(&bytes.to_array(), Format::Bf16).unwrap());
}

#[test]
fn both_products_are_right_in_every_format() {
    let Some(rig) = Rig::find() else { return };
    let mut gpu = rig.open();
    for format in formats(&[Grouping::Block(16)]) {
        check_products(&mut gpu, format, [35, 72, 41], Precision::F32);
    }
    for grouping in [Grouping::Tensor, Grouping::Channel, Grouping::Block(6)] {
        for scheme in [NF4, Scheme::new(Code::Int8).with_symmetry(Symmetry::ZeroPoint)] {
            check_products(&mut gpu, scheme.with_grouping(grouping).into(), [35, 67, 41], Precision::F32);
        }
    }
}

#[test]
fn every_tile_gives_the_same_bits_on_awkward_sizes() {
    let Some(rig) = Rig::find() else { return };
    let sizes = [[1, 1, 1], [1, 304, 7], [7, 259, 9], [9, 1, 130], [131, 200, 133], [257, 17, 65]];
    let results = Tile::ALL.map(|tile| {
        let mut gpu = rig.with_tile(tile).open();
        sizes.map(|size| check_products(&mut gpu, NF4.into(), size, Precision::F32))
    });
    assert!(results.iter().all(|of_tile| *of_tile == results[0]));
}

#[test]
fn the_longest_sum_of_any_known_model_is_whole() {
    // A driver in software may end a kernel's loops after 65,535 rounds in all.
    let Some(rig) = Rig::find() else { return };
    for size in [[9, 53248, 8], [9, 8, 53248], [1, 53248, 8]] {
        check_products(&mut rig.open(), NF4.into(), size, Precision::F32);
    }
}

#[test]
fn a_weight_that_is_larger_than_a_binding_is_cut_by_rows() {
    let Some(rig) = Rig::find() else { return };
    // It has 136 MB.
    check_products(&mut rig.open(), Format::F32, [1, 2048, 16_600], Precision::F32);
}

#[test]
fn f16_keeps_its_precision_for_tiny_and_huge_rows() {
    let Some(rig) = Rig::find().and_then(Rig::with_f16) else { return };
    let mut gpu = rig.open();
    let size = [131, 200, 133];
    let exact = check_products(&mut gpu, NF4.into(), size, Precision::F32);
    assert_ne!(check_products(&mut gpu, NF4.into(), size, Precision::F16), exact);
    check_products(&mut gpu, Format::Bf16, [9, 67, 3], Precision::F16);
    assert_eq!(gpu.take_notes(), [""; 0]);

    let weight = PackedTensor::pack(&matrix(40, 40, 0), NF4).unwrap();
    let mut rows = matrix(12, 40, 1);
    for (mut row, exponent) in rows.rows_mut().into_iter().zip((-20..).step_by(3)) {
        row *= 10f32.powi(exponent);
    }
    let [exact, rounded] =
        [Precision::F32, Precision::F16].map(|precision| products(&mut gpu, &weight, [&rows; 2], precision));
    for (rounded, exact) in rounded.iter().zip(&exact) {
        for (rounded, exact) in rounded.rows().into_iter().zip(exact.rows()) {
            assert_relative("a row", rounded, exact, 2e-3);
        }
    }
}

#[test]
fn the_choice_of_tiles_is_kept_and_a_damaged_one_is_made_again() {
    let Some(mut rig) = Rig::find() else { return };
    let folder = tempfile::tempdir().unwrap();
    rig.options.tile = None;
    rig.options.cache_folder = Some(folder.path().into());
    let mut first = rig.open();
    assert_eq!(first.take_notes(), [""; 0]);
    let second = rig.open();
    assert_eq!((second.counters().dispatches, second.product_rate()), (0, first.product_rate()));

    let file = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    std::fs::write(file, "{").unwrap();
    assert!(rig.open().counters().dispatches > 0);
}

#[test]
fn every_gguf_block_decodes_as_the_gguf_package_has_it_and_multiplies() {
    let Some(rig) = Rig::find() else { return };
    let mut gpu = rig.open();
    let tensors = Tensors::open(fixture("gguf-blocks.safetensors"));
    for &block_type in BlockType::ALL {
        let bytes = tensors.bytes(&format!("{block_type}.bytes"));
        let packed = PackedTensor::from_parts(&[3, 512], block_type, [(Part::Codes, bytes)]).unwrap();
        let uploaded = gpu.upload(&packed).unwrap();
        let expected = tensors.floats(&format!("{block_type}.values"));
        assert_close(&block_type.to_string(), &gpu.download_array(&uploaded).unwrap(), &expected, 0.0);
        check_products_with(&mut gpu, &packed, 21, Precision::F32);
    }
}
