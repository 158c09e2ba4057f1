//! This test has a process to itself, because every allocation is counted.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use tightfit_bench::CountingAllocator;
use tightfit_candle::quant::{Code, Scheme, Scratch};
use tightfit_candle::{AdamW4bit, LoraConfig, PackedLinear, QloraLinear, pack};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

const SIDE: usize = 4096;
const DENSE_BYTES: usize = 4 * SIDE * SIDE;

#[test]
fn no_dense_copy_of_the_weight_is_kept_or_made() -> Result<()> {
    let ones = |rows| Tensor::ones((rows, SIDE), DType::F32, &Device::Cpu);
    let (base, built) = ALLOCATOR.measure(|| PackedLinear::new(pack(&ones(SIDE)?, Scheme::new(Code::Nf4))?, None));
    let base = base?;
    let map = VarMap::new();
    let x = Var::from_tensor(&ones(4)?)?;
    let (result, step) = ALLOCATOR.measure(|| {
        let variables = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
        let layer = QloraLinear::new(base, LoraConfig::new(4, 8.0).with_dora(true), variables)?;
        let mut optimizer = AdamW4bit::new(map.all_vars(), Default::default())?;
        optimizer.backward_step(&layer.forward(&x)?.sum_all()?)
    });
    result?;
    println!("dense {DENSE_BYTES}, kept {}, a step {}", built.retained_bytes, step.peak_bytes);
    let threads = std::thread::available_parallelism()?.get();
    assert!(built.retained_bytes < DENSE_BYTES / 6);
    assert!(step.peak_bytes < DENSE_BYTES / 8 + Scratch::footprint(threads));
    Ok(())
}
