//! An adapter beside a packed layer. The adapter's arithmetic is candle's, so that candle differentiates it.

use candle_core::{DType, Device, Module, Result, Tensor, Var, bail};
use candle_nn::{Init, VarBuilder};
use tightfit_lora::{Adapter, AdapterView, LoraLinear};
use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::{Array2, ArrayView2};

use crate::cpu::{require_cpu, with_values};
use crate::{PackedLinear, candle_error};

// These are the names that PEFT gives an adapter's tensors.
const A_NAME: &str = "lora_A.weight";
const B_NAME: &str = "lora_B.weight";
const MAGNITUDES_NAME: &str = "lora_magnitude_vector";

/// The kind and size of an adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoraConfig {
    rank: usize,
    alpha: f64,
    is_dora: bool,
    is_rank_stabilized: bool,
}

impl LoraConfig {
    /// Describes a plain LoRA adapter, whose update is `B·A` times `alpha / rank`.
    pub fn new(rank: usize, alpha: f64) -> Self {
        Self { rank, alpha, is_dora: false, is_rank_stabilized: false }
    }

    /// Turns DoRA on or off. With it, the length of each row of the weight is trained too.
    pub fn with_dora(self, is_dora: bool) -> Self {
        Self { is_dora, ..self }
    }

    /// Turns rsLoRA on or off. With it, alpha is divided by the square root of the rank, not by the rank.
    pub fn with_rank_stabilized(self, is_rank_stabilized: bool) -> Self {
        Self { is_rank_stabilized, ..self }
    }

    /// The factor that multiplies `B·A`.
    fn scale(&self) -> f64 {
        let rank = self.rank as f64;
        if self.is_rank_stabilized { self.alpha / rank.sqrt() } else { self.alpha / rank }
    }
}

/// A [`PackedLinear`] with a LoRA or DoRA adapter. The adapter computes in f32, and the layer returns the type of its
/// input.
#[derive(Clone, Debug)]
pub struct QloraLinear {
    base: PackedLinear,
    /// This matrix is `[rank, inputs]`.
    a: Tensor,
    /// This matrix is `[outputs, rank]`.
    b: Tensor,
    /// The length that DoRA gives each row of the weight.
    magnitudes: Option<Tensor>,
    config: LoraConfig,
    /// The prefix of its variables' names in their map.
    prefix: String,
}

impl QloraLinear {
    /// Puts an adapter beside `base`. It takes `lora_A.weight`, `lora_B.weight` and for DoRA `lora_magnitude_vector` from
    /// `variables`, as PEFT names them. Those that a `VarMap` lacks are started so that the adapter changes nothing yet.
    ///
    /// # Errors
    /// If the rank is zero or alpha is not finite, or if `variables` is not on the CPU or cannot supply a tensor in the
    /// shape that the layer needs.
    pub fn new(base: PackedLinear, config: LoraConfig, variables: VarBuilder<'_>) -> Result<Self> {
        require_cpu("the adapter", variables.device())?;
        let LoraConfig { rank, alpha, .. } = config;
        if rank == 0 || !alpha.is_finite() {
            bail!("the rank is {rank} and alpha {alpha}, but they must be at least 1 and finite");
        }
        let variables = variables.set_dtype(DType::F32);
        let (outputs, inputs) = base.weight().matrix().dim();
        let bound = (inputs.max(1) as f64).sqrt().recip();
        let a = variables.get_with_hints((rank, inputs), A_NAME, Init::Uniform { lo: -bound, up: bound })?;
        let b = variables.get_with_hints((outputs, rank), B_NAME, Init::Const(0.0))?;
        let mut layer = Self { base, a, b, magnitudes: None, config, prefix: variables.prefix() };
        if config.is_dora {
            let is_new = !variables.contains_tensor(MAGNITUDES_NAME);
            let magnitudes = variables.get_with_hints(outputs, MAGNITUDES_NAME, Init::Const(0.0))?;
            if is_new {
                let lengths = Tensor::new(layer.row_lengths()?, &Device::Cpu)?;
                Var::from_tensor(&magnitudes)?.set(&lengths)?;
            }
            layer.magnitudes = Some(magnitudes);
        }
        Ok(layer)
    }

    /// The frozen layer.
    pub fn base(&self) -> &PackedLinear {
        &self.base
    }

    /// Does what [`forward`](Module::forward) does, with a share `rate` of the adapter's inputs dropped as PEFT drops
    /// them in training.
    ///
    /// # Errors
    /// Unless `x` is floats of `[.., inputs]` on the CPU, and `rate` is from 0 to below 1.
    pub fn forward_with_dropout(&self, x: &Tensor, rate: f32) -> Result<Tensor> {
        self.base.forward_with(x, |rows| self.product(rows, rate))
    }

    /// Computes the `[rows, outputs]` output, without the bias, for an `x` of `[rows, inputs]`.
    fn product(&self, x: &Tensor, dropout: f32) -> Result<Tensor> {
        let has_dropout = dropout != 0.0;
        let kept = if has_dropout { candle_nn::ops::dropout(x, dropout)? } else { x.clone() };
        let hidden = (kept.matmul(&self.a.t()?)? * self.config.scale())?; // [rows, rank]
        let update = hidden.matmul(&self.b.t()?)?; // [rows, outputs]
        let Some(magnitudes) = &self.magnitudes else { return self.base.product(x)? + update };

        // DoRA rescales what the adapter sees. The rest of `x` passes through the weight unscaled.
        let factors = (magnitudes * self.inverse_lengths()?)?; // [outputs]
        let rescaled = (self.base.product(&kept)? + update)?.broadcast_mul(&factors)?;
        if !has_dropout {
            return Ok(rescaled);
        }
        rescaled + self.base.product(&(x - &kept)?)?
    }

    /// The layer's path in the model, as PEFT's config names it.
    pub(crate) fn path(&self) -> &str {
        self.prefix.strip_prefix("base_model.model.").unwrap_or(&self.prefix)
    }

    /// The trained tensors: `A`, `B`, and any magnitudes.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.a, &self.b].into_iter().chain(&self.magnitudes)
    }

    /// Copies the adapter as it now is.
    pub(crate) fn to_adapter(&self) -> Result<Adapter> {
        let a = to_matrix(&self.a)?;
        let b = to_matrix(&self.b)?;
        let adapter = Adapter::from_matrices(a, b, self.config.alpha).map_err(candle_error)?;
        let adapter = adapter.with_rank_stabilized(self.config.is_rank_stabilized);
        match &self.magnitudes {
            Some(magnitudes) => adapter.with_magnitudes(magnitudes.to_vec1()?).map_err(candle_error),
            None => Ok(adapter),
        }
    }

    /// The reciprocals of the [rows' lengths](Self::row_lengths). As in PEFT, they count as constants in the backward pass.
    fn inverse_lengths(&self) -> Result<Tensor> {
        // A row of zeros has no direction, and stays zero.
        let invert = |length: f32| if length == 0.0 { 0.0 } else { length.recip() };
        Tensor::from_iter(self.row_lengths()?.into_iter().map(invert), &Device::Cpu)
    }

    /// The length of each row of `W + scale·B·A`, computed without forming that matrix.
    fn row_lengths(&self) -> Result<Vec<f32>> {
        with_values(&self.a, |a| {
            with_values(&self.b, |b| {
                let a = ArrayView2::from_shape(self.a.dims2()?, a).map_err(candle_error)?;
                let b = ArrayView2::from_shape(self.b.dims2()?, b).map_err(candle_error)?;
                let adapter = AdapterView::new(a, b, self.config.scale() as f32).map_err(candle_error)?;
                let layer = LoraLinear::new(self.base.weight(), adapter).map_err(candle_error)?;
                let mut lengths = vec![0.0; b.nrows()];
                layer.row_lengths(&mut lengths, &mut Scratch::default()).map_err(candle_error)?;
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

fn to_matrix(tensor: &Tensor) -> Result<Array2<f32>> {
    let values = tensor.flatten_all()?.to_vec1()?;
    Array2::from_shape_vec(tensor.dims2()?, values).map_err(candle_error)
}
