//! An adapter beside a packed layer. Its own arithmetic is candle's, so that candle differentiates it.

use candle_core::{DType, Device, Module, Result, Tensor, Var, bail};
use candle_nn::{Init, VarBuilder};
use tightfit_lora::{Adapter, AdapterView, LoraLinear};
use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::{Array2, ArrayView2};

use crate::packed::with_values;
use crate::{PackedLinear, failure, require_cpu};

const MAGNITUDES: &str = "lora_magnitude_vector";

/// The kind and size of an adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoraConfig {
    rank: usize,
    alpha: f64,
    is_dora: bool,
    is_rank_stabilized: bool,
}

impl LoraConfig {
    /// The update is `B·A` times `alpha / rank`.
    pub fn new(rank: usize, alpha: f64) -> Self {
        Self { rank, alpha, is_dora: false, is_rank_stabilized: false }
    }

    /// DoRA: whether the length of each row of the weight is trained too.
    pub fn with_dora(self, is_dora: bool) -> Self {
        Self { is_dora, ..self }
    }

    /// rsLoRA: whether alpha is divided by the square root of the rank.
    pub fn with_rank_stabilized(self, is_rank_stabilized: bool) -> Self {
        Self { is_rank_stabilized, ..self }
    }
}

/// A [`PackedLinear`] with a LoRA or DoRA adapter. It computes in f32, and returns the type of its input.
#[derive(Clone, Debug)]
pub struct QloraLinear {
    base: PackedLinear,
    a: Tensor,
    b: Tensor,
    magnitudes: Option<Tensor>,
    scale: f64,
    config: LoraConfig,
    /// Where its variables are in their map.
    prefix: String,
}

impl QloraLinear {
    /// Takes `lora_A.weight`, `lora_B.weight` and for DoRA `lora_magnitude_vector` from `variables`, as PEFT names
    /// them. Those that a `VarMap` lacks are started so that the adapter changes nothing yet.
    pub fn new(base: PackedLinear, config: LoraConfig, variables: VarBuilder<'_>) -> Result<Self> {
        require_cpu("the adapter", variables.device())?;
        let LoraConfig { rank, alpha, is_dora, is_rank_stabilized } = config;
        if rank == 0 || !alpha.is_finite() {
            bail!("the rank is {rank} and alpha {alpha}, but they must be at least 1 and finite");
        }
        let (variables, (outputs, inputs)) = (variables.set_dtype(DType::F32), base.weight().matrix().dim());
        let bound = (inputs.max(1) as f64).sqrt().recip();
        let mut layer = Self {
            base,
            a: variables.get_with_hints((rank, inputs), "lora_A.weight", Init::Uniform { lo: -bound, up: bound })?,
            b: variables.get_with_hints((outputs, rank), "lora_B.weight", Init::Const(0.0))?,
            magnitudes: None,
            scale: alpha / if is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 },
            config,
            prefix: variables.prefix(),
        };
        if is_dora {
            let is_new = !variables.contains_tensor(MAGNITUDES);
            let magnitudes = variables.get_with_hints(outputs, MAGNITUDES, Init::Const(0.0))?;
            if is_new {
                Var::from_tensor(&magnitudes)?.set(&Tensor::new(layer.row_lengths()?, &Device::Cpu)?)?;
            }
            layer.magnitudes = Some(magnitudes);
        }
        Ok(layer)
    }

    /// The frozen layer.
    pub fn base(&self) -> &PackedLinear {
        &self.base
    }

    /// [`forward`](Module::forward) for training, with this share of the adapter's inputs dropped as PEFT drops them.
    pub fn forward_with_dropout(&self, x: &Tensor, rate: f32) -> Result<Tensor> {
        self.base.on_rows(x, |x| {
            let dropped = (rate != 0.0).then(|| candle_nn::ops::dropout(x, rate)).transpose()?;
            let seen = dropped.as_ref().unwrap_or(x);
            let update = (seen.matmul(&self.a.t()?)? * self.scale)?.matmul(&self.b.t()?)?;
            let Some(magnitudes) = &self.magnitudes else { return self.base.product(x)? + update };
            // As in PEFT, the lengths count as constants. A row of zeros has no direction, and stays zero.
            let inverses =
                self.row_lengths()?.into_iter().map(|length| if length == 0.0 { 0.0 } else { length.recip() });
            let factors = (magnitudes * Tensor::from_iter(inverses, &Device::Cpu)?)?;
            let y = (self.base.product(seen)? + update)?.broadcast_mul(&factors)?;
            // What the adapter does not see passes through the weight unscaled.
            dropped.iter().try_fold(y, |y, seen| y + self.base.product(&(x - seen)?)?)
        })
    }

    /// Its path in the model, as PEFT's config names it.
    pub(crate) fn path(&self) -> &str {
        self.prefix.strip_prefix("base_model.model.").unwrap_or(&self.prefix)
    }

    /// All that is trained.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.a, &self.b].into_iter().chain(&self.magnitudes)
    }

    /// A copy of the adapter as it now is.
    pub(crate) fn to_adapter(&self) -> Result<Adapter> {
        let matrix = |tensor: &Tensor| {
            Array2::from_shape_vec(tensor.dims2()?, tensor.flatten_all()?.to_vec1()?).map_err(failure)
        };
        let adapter = Adapter::from_matrices(matrix(&self.a)?, matrix(&self.b)?, self.config.alpha).map_err(failure)?;
        let adapter = adapter.with_rank_stabilized(self.config.is_rank_stabilized);
        match &self.magnitudes {
            Some(magnitudes) => adapter.with_magnitudes(magnitudes.to_vec1()?).map_err(failure),
            None => Ok(adapter),
        }
    }

    /// The length of each row of the weight with its update.
    fn row_lengths(&self) -> Result<Vec<f32>> {
        with_values(&self.a, |a| {
            with_values(&self.b, |b| {
                let a = ArrayView2::from_shape(self.a.dims2()?, a).map_err(failure)?;
                let b = ArrayView2::from_shape(self.b.dims2()?, b).map_err(failure)?;
                let mut lengths = vec![0.0; b.nrows()];
                AdapterView::new(a, b, self.scale as f32)
                    .and_then(|adapter| LoraLinear::new(self.base.weight(), adapter))
                    .and_then(|layer| layer.row_lengths(&mut lengths, &mut Scratch::default()))
                    .map_err(failure)?;
                Ok(lengths)
            })
        })
    }
}

impl Module for QloraLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_with_dropout(x, 0.0)
    }
}
