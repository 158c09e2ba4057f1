//! Tests of the public interface, in one program so that they link once.

mod bitsandbytes;
mod calibration;
mod conversion;
mod extremes;
mod gguf;
mod packing;
mod precision;
mod product;
mod random;
mod ranges;
mod reports;
mod tasks;
mod vectors;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tightfit_quant_core::internal::simd::Backend;
use tightfit_quant_core::{Code, Format, Grouping, Isa, Scheme, Symmetry};

const NF4: Scheme = Scheme::new(Code::Nf4);

/// Makes a property test try the same `cases` on every run.
fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// One instruction set for each kind of vector. The others differ from these only in their integer products.
fn isas_for_floats() -> Vec<Isa> {
    let mut isas: Vec<Isa> = Isa::available().collect();
    isas.dedup_by_key(|isa| Backend::of(*isa));
    isas
}

/// Every valid combination of code, symmetry and double quantization.
fn schemes() -> Vec<Scheme> {
    let mut schemes = Vec::new();
    for code in [Code::Nf4, Code::Fp4, Code::Int4, Code::Int8] {
        for symmetry in [Symmetry::Symmetric, Symmetry::ZeroPoint, Symmetry::Affine] {
            let scheme = Scheme::new(code).with_symmetry(symmetry).with_grouping(Grouping::Block(64));
            schemes.extend([scheme, scheme.with_double_quant(true)]);
        }
    }
    schemes.retain(|&scheme| Format::from(scheme).footprint(&[1]).is_ok());
    assert_eq!(schemes.len(), 14);
    schemes
}

fn any_scheme() -> impl Strategy<Value = Scheme> {
    let blocks = prop::sample::select(vec![1, 7, 16, 32, 50, 64, 128, 4096]).prop_map(Grouping::Block);
    let grouping = prop_oneof![1 => Just(Grouping::Tensor), 1 => Just(Grouping::Channel), 4 => blocks];
    (prop::sample::select(schemes()), grouping).prop_map(|(scheme, grouping)| scheme.with_grouping(grouping))
}

fn any_format() -> impl Strategy<Value = Format> {
    let floats = prop::sample::select(vec![Format::F32, Format::F16, Format::Bf16]);
    prop_oneof![1 => floats, 3 => any_scheme().prop_map(Format::from)]
}
