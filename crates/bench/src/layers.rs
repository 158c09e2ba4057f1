//! Stacks of adapted layers on float and quantized bases.

use anyhow::Result;
use tightfit_lora::{Adapter, Gradients, LoraLinear};
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Code, Format, Output, PackedTensor, Quantizer, Random, Scheme, Scratch};

use crate::{CountingAllocator, Row, Scale, Usage};

const TOKENS: usize = 16;
/// What the thread pool may allocate for itself during a case.
pub(crate) const POOL_BYTES: usize = 8192;

#[derive(Clone, Copy)]
struct Stack {
    layers: usize,
    side: usize,
    rank: usize,
    base: Format,
}

struct Layer {
    weight: PackedTensor<'static>,
    adapter: Adapter,
    gradients: Gradients,
    saved: Vec<f32>,
    output: Array2<f32>,
}

pub(crate) fn measure(allocator: &CountingAllocator, scale: Scale) -> Result<Vec<Row>> {
    let suites = [(6, 256, 8), (12, 768, 16), (8, 4096, 64)];
    let bases = [
        Format::F32,
        Format::Bf16,
        Scheme::new(Code::Int8).into(),
        Scheme::new(Code::Nf4).with_double_quant(true).into(),
    ];
    let mut rows = Vec::new();
    for &(layers, side, rank) in &suites[..if scale == Scale::Quick { 2 } else { 3 }] {
        for base in bases {
            let stack = Stack { layers, side, rank, base };
            let (step, whole) = allocator.measure(|| stack.run(allocator));
            let (method, base) =
                base.scheme().map_or(("LoRA", base.to_string()), |scheme| ("QLoRA", scheme.code().to_string()));
            rows.push(Row::new(
                format!("{method}: {layers} layers of {side}x{side}, rank {rank}, {base}"),
                stack.estimate()?,
                whole,
                step?,
            ));
        }
    }
    Ok(rows)
}

impl Stack {
    fn estimate(self) -> Result<usize> {
        let (shape, activation) = ([self.side; 2], Format::F32.footprint(&[TOKENS, self.side])?);
        let trainable =
            2 * Adapter::footprint(self.side, self.side, self.rank)? + Format::F32.footprint(&[TOKENS, self.rank])?;
        let layer = self.base.footprint(&shape)? + trainable + activation + size_of::<Layer>();
        let running = 3 * activation + Scratch::footprint(rayon::current_num_threads());
        Ok(self.layers * layer + running.max(Quantizer::new(self.base).working_bytes(&shape)?) + POOL_BYTES)
    }

    fn layer(self, random: Random) -> Result<Layer> {
        let weight = Quantizer::new(self.base).pack_with(&[self.side; 2], |start, out| {
            out.iter_mut().zip(start as u64..).for_each(|(value, at)| *value = (random.uniform(at) - 0.5) / 16.0);
            anyhow::Ok(())
        })?;
        let adapter = Adapter::new(self.side, self.side, self.rank, 16.0, random)?;
        let (gradients, saved) = (adapter.zero_gradients(), vec![0.0; adapter.saved_len(TOKENS)]);
        Ok(Layer { weight, adapter, gradients, saved, output: Array2::zeros((TOKENS, self.side)) })
    }

    /// Builds the stack, and returns the usage of a forward and backward pass through it.
    fn run(self, allocator: &CountingAllocator) -> Result<Usage> {
        let mut layers = Vec::with_capacity(self.layers);
        for seed in 0..self.layers {
            layers.push(self.layer(Random::new(seed as u64))?);
        }
        let [input, mut dy, mut dx] = [(); 3].map(|()| Array2::ones((TOKENS, self.side)));
        let scratch = &mut Scratch::default();
        let (result, usage) = allocator.measure(|| -> Result<()> {
            let mut x = input.view();
            for Layer { weight, adapter, saved, output, .. } in &mut layers {
                LoraLinear::new(&*weight, adapter)?.forward(x, Output::Set(output.view_mut()), saved, scratch)?;
                x = output.view();
            }
            let mut rest = &mut layers[..];
            while let Some((Layer { weight, adapter, gradients, saved, .. }, below)) = rest.split_last_mut() {
                let (x, layer) =
                    (below.last().map_or(&input, |layer| &layer.output), LoraLinear::new(&*weight, adapter)?);
                layer.backward(x.view(), dy.view(), Some(Output::Set(dx.view_mut())), saved, gradients, scratch)?;
                std::mem::swap(&mut dy, &mut dx);
                rest = below;
            }
            Ok(())
        });
        result.map(|()| usage)
    }
}
