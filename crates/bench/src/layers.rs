//! Adapted layers on float and quantized bases.

use anyhow::{Result, ensure};
use serde::Serialize;
use tightfit_lora::internal::STAMP_LEN;
use tightfit_lora::{Adapter, Gradients, LoraLinear};
use tightfit_planner::{Ceiling, Outline};
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Code, Format, Output, PackedTensor, Quantizer, Random, Scheme, Scratch};

use crate::{CountingAllocator, POOL_BYTES, Row, Usage, fill_random};

/// The number of tokens in a pass.
const TOKENS: usize = 16;
const ALPHA: f64 = 16.0;
const NF4: Scheme = Scheme::new(Code::Nf4).with_double_quant(true);

/// A list of linear layers to measure. Each gets an adapter of the same rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Suite {
    name: String,
    /// The shape of each weight, [outputs, inputs].
    shapes: Vec<[usize; 2]>,
    rank: usize,
}

/// LoRA on f32 against QLoRA on NF4, in bytes that the allocator counted.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The name of the suite.
    pub suite: String,
    /// The shape of one layer, or `total` for the whole suite.
    pub layer: String,
    /// The bytes of the weights in f32.
    pub base_bytes: usize,
    /// The bytes of the weights in NF4, with double quantization.
    pub quantized_bytes: usize,
    /// The bytes of the adapters.
    pub adapter_bytes: usize,
    /// How many times smaller the weights are in NF4.
    pub compression: f64,
    /// The share of the weights and adapters together that quantizing saves.
    pub saving: f64,
}

/// The sizes from which a [`Comparison`] is made.
#[derive(Default)]
struct Sizes {
    base_bytes: usize,
    quantized_bytes: usize,
    adapter_bytes: usize,
}

/// A layer, with all that its two passes need.
struct Layer {
    weight: PackedTensor<'static>,
    adapter: Adapter,
    gradients: Gradients,
    /// What the forward pass saves for the backward pass.
    saved: Vec<f32>,
    /// The input, [tokens, inputs].
    x: Array2<f32>,
    /// The output, [tokens, outputs]. The backward pass takes it as the output's gradient.
    y: Array2<f32>,
    /// The input's gradient, [tokens, inputs].
    dx: Array2<f32>,
}

fn random_matrix(shape: [usize; 2], format: Format, random: Random) -> Result<PackedTensor<'static>> {
    Quantizer::new(format).pack_with(&shape, |start, out| fill_random(random, start, out))
}

impl Suite {
    /// Reads a list of layers. Each is `OUTPUTSxINPUTS` or `COUNTxOUTPUTSxINPUTS`, and commas separate them.
    ///
    /// # Errors
    ///
    /// Fails if the list cannot be read, the rank is not from 1 to 65536, or the layers would not fit in the machine's
    /// free memory in f32.
    pub fn new(shapes: &str, rank: usize) -> Result<Self> {
        let outline = Outline::from_shapes(&Outline::parse_shapes(shapes)?)?;
        ensure!((1..=1 << 16).contains(&rank), "the rank is {rank}, but must be from 1 to 65536");
        let suite = Self {
            name: format!("{shapes}, rank {rank}"),
            shapes: outline.tensors().iter().map(|spec| spec.matrix_shape().into()).collect(),
            rank,
        };
        let needed = suite.estimate(Format::F32)?;
        let free = Ceiling::this_machine().map_or(usize::MAX, |ceiling| ceiling.bytes);
        ensure!(
            needed <= free,
            "the layers need {needed} bytes in f32, but {free} are free. Plan them with `tightfit plan`"
        );
        Ok(suite)
    }

    /// The suites that are measured unless the options give one.
    pub(crate) fn standard(quick: bool) -> Vec<Self> {
        let square = |layers: usize, side: usize, rank: usize| Self {
            name: format!("{layers}x{side}x{side}, rank {rank}"),
            shapes: vec![[side, side]; layers],
            rank,
        };
        let mut suites = vec![square(6, 256, 8), square(12, 768, 16)];
        if !quick {
            suites.push(square(8, 4096, 64));
        }
        suites
    }

    /// Compares LoRA with QLoRA for each layer, and for all together. Equal layers that follow each other are
    /// listed once.
    pub(crate) fn compare(&self, allocator: &CountingAllocator) -> Result<Vec<Comparison>> {
        let mut comparisons = Vec::new();
        let mut total = Sizes::default();
        let mut previous_shape = None;
        for (seed, &shape) in (0..).zip(&self.shapes) {
            let [outputs, inputs] = shape;
            let random = Random::new(seed);
            let sizes = Sizes {
                base_bytes: bytes_of(allocator, || random_matrix(shape, Format::F32, random))?,
                quantized_bytes: bytes_of(allocator, || random_matrix(shape, NF4.into(), random))?,
                adapter_bytes: bytes_of(allocator, || Ok(Adapter::new(inputs, outputs, self.rank, ALPHA, random)?))?,
            };
            total.base_bytes += sizes.base_bytes;
            total.quantized_bytes += sizes.quantized_bytes;
            total.adapter_bytes += sizes.adapter_bytes;
            if previous_shape != Some(shape) {
                comparisons.push(self.comparison(format!("{outputs}x{inputs}"), sizes));
            }
            previous_shape = Some(shape);
        }
        comparisons.push(self.comparison("total".into(), total));
        Ok(comparisons)
    }

    fn comparison(&self, layer: String, sizes: Sizes) -> Comparison {
        let Sizes { base_bytes, quantized_bytes, adapter_bytes } = sizes;
        Comparison {
            suite: self.name.clone(),
            layer,
            base_bytes,
            quantized_bytes,
            adapter_bytes,
            compression: base_bytes as f64 / quantized_bytes as f64,
            saving: 1.0 - (quantized_bytes + adapter_bytes) as f64 / (base_bytes + adapter_bytes) as f64,
        }
    }

    /// Measures a forward and a backward pass through the layers, on a base of each format.
    pub(crate) fn measure(&self, allocator: &CountingAllocator) -> Result<Vec<Row>> {
        let section = format!("Layers {}", self.name);
        let mut rows = Vec::new();
        for base in [Format::F32, Format::Bf16, Scheme::new(Code::Int8).into(), NF4.into()] {
            let (step, whole) = allocator.measure(|| self.run(base, allocator));
            let case = match base.scheme() {
                Some(scheme) => format!("QLoRA on {}", scheme.code()),
                None => format!("LoRA on {base}"),
            };
            rows.push(Row::new(&section, &case, self.estimate(base)?, whole, step?));
        }
        Ok(rows)
    }

    /// The peak of [`run`](Self::run), from the shapes alone. The sums saturate, as the shapes may be absurdly large.
    fn estimate(&self, base: Format) -> Result<usize> {
        let mut held = POOL_BYTES;
        let mut temporary = Scratch::footprint(rayon::current_num_threads());
        for &[outputs, inputs] in &self.shapes {
            let weight = base.footprint(&[outputs, inputs])?;
            let adapter = Adapter::footprint(inputs, outputs, self.rank)?;
            let gradients = adapter;
            // These are `x`, `dx`, `y` and the adapter's saved values, which come with a stamp.
            let activations = Format::F32.footprint(&[TOKENS, 2 * inputs + outputs + self.rank])?;
            let stamp = STAMP_LEN * size_of::<f32>();
            for bytes in [weight, adapter, gradients, activations, stamp, size_of::<Layer>()] {
                held = held.saturating_add(bytes);
            }
            temporary = temporary.max(Quantizer::new(base).working_bytes(&[outputs, inputs])?);
        }
        Ok(held.saturating_add(temporary))
    }

    /// Builds the layers, and returns the usage of a forward and a backward pass through each.
    fn run(&self, base: Format, allocator: &CountingAllocator) -> Result<Usage> {
        let mut layers = Vec::with_capacity(self.shapes.len());
        for (seed, &[outputs, inputs]) in (0..).zip(&self.shapes) {
            let weight = random_matrix([outputs, inputs], base, Random::new(seed))?;
            let adapter = Adapter::new(inputs, outputs, self.rank, ALPHA, Random::new(seed))?;
            let gradients = adapter.zero_gradients();
            let saved = vec![0.0; adapter.saved_len(TOKENS)];
            let x = Array2::ones((TOKENS, inputs));
            let y = Array2::ones((TOKENS, outputs));
            let dx = Array2::ones((TOKENS, inputs));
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
        result?;
        Ok(usage)
    }
}

/// The bytes that the value which `make` returns holds on the heap.
fn bytes_of<T>(allocator: &CountingAllocator, make: impl FnOnce() -> Result<T>) -> Result<usize> {
    let (value, usage) = allocator.measure(make);
    value?;
    Ok(usage.retained_bytes)
}
