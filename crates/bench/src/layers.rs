//! Adapted layers on float and quantized bases.

use anyhow::{Result, ensure};
use serde::Serialize;
use tightfit_lora::{Adapter, Gradients, LoraLinear, STAMP_LEN};
use tightfit_planner::{Ceiling, Outline};
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Code, Format, Output, PackedTensor, Quantizer, Random, Scheme, Scratch};

use crate::{CountingAllocator, POOL_BYTES, Row, Usage, fill_random};

const TOKENS: usize = 16;
const NF4: Scheme = Scheme::new(Code::Nf4).with_double_quant(true);

/// Linear layers, each with an adapter of one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Suite {
    name: String,
    shapes: Vec<[usize; 2]>,
    rank: usize,
}

/// LoRA on f32 against QLoRA on NF4, in bytes that the allocator counted.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The suite.
    pub suite: String,
    /// One layer's shape, or `total`.
    pub layer: String,
    /// The f32 weights.
    pub base_bytes: usize,
    /// The same in NF4, with double quantization.
    pub quantized_bytes: usize,
    /// The adapters.
    pub adapter_bytes: usize,
    /// The base over the quantized base.
    pub compression: f64,
    /// The share of base and adapters that quantizing saves.
    pub saving: f64,
}

struct Layer {
    weight: PackedTensor<'static>,
    adapter: Adapter,
    gradients: Gradients,
    saved: Vec<f32>,
    x: Array2<f32>,
    y: Array2<f32>,
    dx: Array2<f32>,
}

fn weight(shape: [usize; 2], format: Format, random: Random) -> Result<PackedTensor<'static>> {
    Quantizer::new(format).pack_with(&shape, |start, out| fill_random(random, start, out))
}

impl Suite {
    /// Layers given as `OUTPUTSxINPUTS` or `COUNTxOUTPUTSxINPUTS`, separated by commas.
    pub fn new(shapes: &str, rank: usize) -> Result<Self> {
        let outline = Outline::from_shapes(&Outline::parse_shapes(shapes)?)?;
        ensure!((1..=1 << 16).contains(&rank), "the rank is {rank}, but must be from 1 to 65536");
        let suite = Self {
            name: format!("{shapes}, rank {rank}"),
            shapes: outline.tensors().iter().map(|spec| spec.matrix_shape().into()).collect(),
            rank,
        };
        let (needed, free) =
            (suite.estimate(Format::F32)?, Ceiling::this_machine().map_or(usize::MAX, |free| free.bytes));
        ensure!(
            needed <= free,
            "the layers need {needed} bytes in f32, but {free} are free. Plan them with `tightfit plan`"
        );
        Ok(suite)
    }

    pub(crate) fn standard(quick: bool) -> Vec<Self> {
        let suite = |(layers, side, rank)| Self {
            name: format!("{layers}x{side}x{side}, rank {rank}"),
            shapes: vec![[side; 2]; layers],
            rank,
        };
        [(6, 256, 8), (12, 768, 16), (8, 4096, 64)].into_iter().take(if quick { 2 } else { 3 }).map(suite).collect()
    }

    /// A row for each run of equal layers, and their total.
    pub(crate) fn compare(&self, allocator: &CountingAllocator) -> Result<Vec<Comparison>> {
        let row = |layer, [base_bytes, quantized_bytes, adapter_bytes]: [usize; 3]| Comparison {
            suite: self.name.clone(),
            layer,
            base_bytes,
            quantized_bytes,
            adapter_bytes,
            compression: base_bytes as f64 / quantized_bytes as f64,
            saving: 1.0 - (quantized_bytes + adapter_bytes) as f64 / (base_bytes + adapter_bytes) as f64,
        };
        let (mut rows, mut total) = (Vec::new(), [0; 3]);
        for (index, &shape) in self.shapes.iter().enumerate() {
            let random = Random::new(index as u64);
            let (base, float) = allocator.measure(|| weight(shape, Format::F32, random));
            let (packed, quantized) = allocator.measure(|| weight(shape, NF4.into(), random));
            let (adapter, trained) = allocator.measure(|| Adapter::new(shape[1], shape[0], self.rank, 16.0, random));
            drop((base?, packed?, adapter?));
            let bytes = [float, quantized, trained].map(|usage| usage.retained_bytes);
            total.iter_mut().zip(bytes).for_each(|(sum, bytes)| *sum += bytes);
            if self.shapes[..index].last() != Some(&shape) {
                rows.push(row(format!("{}x{}", shape[0], shape[1]), bytes));
            }
        }
        rows.push(row("total".into(), total));
        Ok(rows)
    }

    pub(crate) fn measure(&self, allocator: &CountingAllocator) -> Result<Vec<Row>> {
        let row = |base: Format| {
            let (step, whole) = allocator.measure(|| self.run(base, allocator));
            let case = base.scheme().map_or(format!("LoRA on {base}"), |scheme| format!("QLoRA on {}", scheme.code()));
            Ok(Row::new(&format!("Layers {}", self.name), &case, self.estimate(base)?, whole, step?))
        };
        [Format::F32, Format::Bf16, Scheme::new(Code::Int8).into(), NF4.into()].into_iter().map(row).collect()
    }

    fn estimate(&self, base: Format) -> Result<usize> {
        let (mut held, mut passing) = (POOL_BYTES, Scratch::footprint(rayon::current_num_threads()));
        for &[outputs, inputs] in &self.shapes {
            let activations = Format::F32.footprint(&[TOKENS, 2 * inputs + outputs + self.rank])?;
            let stamp = STAMP_LEN * size_of::<f32>();
            let trainable = Adapter::footprint(inputs, outputs, self.rank)?;
            let parts =
                [base.footprint(&[outputs, inputs])?, trainable, trainable, activations, stamp, size_of::<Layer>()];
            held = parts.into_iter().fold(held, usize::saturating_add);
            passing = passing.max(Quantizer::new(base).working_bytes(&[outputs, inputs])?);
        }
        Ok(held.saturating_add(passing))
    }

    /// Builds the layers, and returns the usage of a forward and a backward pass through each.
    fn run(&self, base: Format, allocator: &CountingAllocator) -> Result<Usage> {
        let mut layers = Vec::with_capacity(self.shapes.len());
        for (seed, &[outputs, inputs]) in (0..).zip(&self.shapes) {
            let weight = weight([outputs, inputs], base, Random::new(seed))?;
            let adapter = Adapter::new(inputs, outputs, self.rank, 16.0, Random::new(seed))?;
            let (gradients, saved) = (adapter.zero_gradients(), vec![0.0; adapter.saved_len(TOKENS)]);
            let [x, y, dx] = [inputs, outputs, inputs].map(|width| Array2::ones((TOKENS, width)));
            layers.push(Layer { weight, adapter, gradients, saved, x, y, dx });
        }
        let scratch = &mut Scratch::default();
        let (result, usage) = allocator.measure(|| -> Result<()> {
            for Layer { weight, adapter, saved, x, y, .. } in &mut layers {
                LoraLinear::new(&*weight, &*adapter)?.forward(x.view(), Output::Set(y.view_mut()), saved, scratch)?;
            }
            for Layer { weight, adapter, gradients, saved, x, y, dx } in layers.iter_mut().rev() {
                let dx = Some(Output::Set(dx.view_mut()));
                LoraLinear::new(&*weight, &*adapter)?.backward(x.view(), y.view(), dx, saved, gradients, scratch)?;
            }
            Ok(())
        });
        result.map(|()| usage)
    }
}
