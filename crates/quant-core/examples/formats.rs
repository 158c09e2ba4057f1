//! Packs one matrix in several formats, and shows what each costs and loses, in the weights and in a product.

use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{
    Code, Error, Format, Output, PackedTensor, Product, Random, Scheme, Scratch, Symmetry, matmul,
};

fn normal(rows: usize, columns: usize, random: Random) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| random.normal((row * columns + column) as u64))
}

fn main() -> Result<(), Error> {
    let weight = normal(512, 1024, Random::new(1)); // [outputs, inputs]
    let x = normal(16, 1024, Random::new(2)); // [rows, inputs]
    let exact = x.dot(&weight.t()); // [rows, outputs]
    let mut scratch = Scratch::default();
    let formats = [
        Format::Bf16,
        Scheme::new(Code::Int8).into(),
        Scheme::new(Code::Int4).with_symmetry(Symmetry::Affine).into(),
        Scheme::new(Code::Nf4).with_double_quant(true).into(),
    ];
    println!("{:<36}{:>8}{:>16}{:>16}", "Format", "Bits", "Weights' error", "Product's error");
    for format in formats {
        let packed = PackedTensor::pack(&weight, format)?;
        let bits = packed.bits_per_weight();
        let weight_error = 100.0 * packed.deviation(&weight)?.relative;

        // The product is added to minus the exact one, which leaves their difference.
        let mut difference = -&exact;
        matmul(&[Product::new(x.view(), packed.matrix().t())], Output::Add(difference.view_mut()), &mut scratch)?;
        let product_error = 100.0 * (difference.pow2().sum() / exact.pow2().sum()).sqrt();
        println!("{format:<36}{bits:>8.3}{weight_error:>15.2}%{product_error:>15.2}%");
    }
    Ok(())
}
