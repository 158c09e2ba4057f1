//! A Llama decoder in candle, with an adapter on every projection. It uses only operations that pass gradients back.

use candle_core::{D, DType, Device, Module, Result, Tensor, bail};
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::rotary_emb::rope_slow;
use candle_nn::{Embedding, VarBuilder};
use tightfit_candle::quant::Format;
use tightfit_candle::{LoraConfig, PackedLinear, QloraLinear, pack};

/// The fields of `config.json` that the weights' shapes do not give.
#[derive(serde::Deserialize)]
pub struct Config {
    model_type: String,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f32,
    rope_theta: Option<f32>,
    rope_parameters: Option<Rope>,
    rope_scaling: Option<Rope>,
}

#[derive(serde::Deserialize)]
struct Rope {
    rope_theta: Option<f32>,
    #[serde(alias = "type")]
    rope_type: String,
}

impl Config {
    /// The `[tokens, head_size / 2]` angles by which RoPE turns each pair of a head's values at each position.
    fn rope_angles(&self, tokens: usize, head_size: usize) -> Result<Tensor> {
        let nested_theta = self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta);
        let theta = nested_theta.or(self.rope_theta).unwrap_or(1e4);
        let pairs = head_size / 2;
        let mut angles = Vec::new();
        for position in 0..tokens {
            for pair in 0..pairs {
                let frequency = theta.powf(-2.0 * pair as f32 / head_size as f32);
                angles.push(position as f32 * frequency);
            }
        }
        Tensor::from_vec(angles, (tokens, pairs), &Device::Cpu)
    }
}

/// Where a model's tensors come from, and what its projections become.
pub struct Loader<'a> {
    pub weights: VarBuilder<'a>,
    /// The format that the projections' weights are packed in.
    pub format: Format,
    pub adapters: VarBuilder<'a>,
    pub lora: LoraConfig,
}

impl Loader<'_> {
    fn weight(&self, module: &str) -> Result<Tensor> {
        self.weights.get_unchecked(&format!("{module}.weight"))
    }

    fn projection(&self, module: &str) -> Result<QloraLinear> {
        let weight = pack(&self.weight(module)?, self.format)?;
        let bias = self.weights.get_unchecked(&format!("{module}.bias")).ok();
        QloraLinear::new(PackedLinear::new(weight, bias)?, self.lora, self.adapters.pp(module))
    }
}

struct Layer {
    attention_norm: Tensor,
    query: QloraLinear,
    key: QloraLinear,
    value: QloraLinear,
    output: QloraLinear,
    mlp_norm: Tensor,
    gate: QloraLinear,
    up: QloraLinear,
    down: QloraLinear,
}

impl Layer {
    fn load(loader: &Loader<'_>, index: usize) -> Result<Self> {
        let path = |name| format!("model.layers.{index}.{name}");
        Ok(Self {
            attention_norm: loader.weight(&path("input_layernorm"))?,
            query: loader.projection(&path("self_attn.q_proj"))?,
            key: loader.projection(&path("self_attn.k_proj"))?,
            value: loader.projection(&path("self_attn.v_proj"))?,
            output: loader.projection(&path("self_attn.o_proj"))?,
            mlp_norm: loader.weight(&path("post_attention_layernorm"))?,
            gate: loader.projection(&path("mlp.gate_proj"))?,
            up: loader.projection(&path("mlp.up_proj"))?,
            down: loader.projection(&path("mlp.down_proj"))?,
        })
    }

    fn projections(&self) -> [&QloraLinear; 7] {
        [&self.query, &self.key, &self.value, &self.output, &self.gate, &self.up, &self.down]
    }

    /// Both `x` and the result are `[tokens, hidden]`.
    fn forward(&self, x: &Tensor, config: &Config) -> Result<Tensor> {
        let normed = rms_norm_slow(x, &self.attention_norm, config.rms_norm_eps)?;
        let x = (x + self.attention(&normed, config)?)?;
        let normed = rms_norm_slow(&x, &self.mlp_norm, config.rms_norm_eps)?;
        x + self.mlp(&normed)?
    }

    fn attention(&self, x: &Tensor, config: &Config) -> Result<Tensor> {
        let heads = config.num_attention_heads;
        let query = self.query.forward(x)?; // [tokens, heads · head_size]
        let tokens = query.dim(0)?;
        let head_size = query.dim(1)? / heads;

        // This repeats each of `count` heads for the query heads that share it, and gives [1, heads, tokens, head_size].
        let split_heads = |x: Tensor, count: usize| {
            let x = x.reshape((tokens, count, 1, head_size))?;
            let repeated = x.broadcast_as((tokens, count, heads / count, head_size))?;
            repeated.reshape((1, tokens, heads, head_size))?.transpose(1, 2)?.contiguous()
        };
        let angles = config.rope_angles(tokens, head_size)?;
        let rotate = |x: Tensor| rope_slow(&x, &angles.cos()?, &angles.sin()?);
        let query = rotate(split_heads(query, heads)?)?;
        let key = rotate(split_heads(self.key.forward(x)?, config.num_key_value_heads)?)?;
        let value = split_heads(self.value.forward(x)?, config.num_key_value_heads)?;

        let scores = (query.matmul(&key.t()?)? / (head_size as f64).sqrt())?; // [1, heads, tokens, tokens]
        let causal_mask = ((Tensor::tril2(tokens, DType::F32, &Device::Cpu)? - 1.0)? * 1e30)?;
        let probabilities = softmax(&scores.broadcast_add(&causal_mask)?, D::Minus1)?;
        let attended = probabilities.matmul(&value)?; // [1, heads, tokens, head_size]
        self.output.forward(&attended.transpose(1, 2)?.reshape((tokens, heads * head_size))?)
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let gate = self.gate.forward(x)?.silu()?; // [tokens, intermediate]
        let up = self.up.forward(x)?; // [tokens, intermediate]
        self.down.forward(&(gate * up)?)
    }
}

pub struct Llama {
    config: Config,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: Tensor,
    head: PackedLinear,
}

impl Llama {
    /// It uses up `loader`, so that the dense weights are freed.
    pub fn load(config: Config, loader: Loader<'_>) -> Result<Self> {
        let mut ropes = config.rope_parameters.iter().chain(&config.rope_scaling);
        if config.model_type != "llama" || ropes.any(|rope| rope.rope_type != "default") {
            bail!("this example has only Llama's layers, with no scaling of RoPE");
        }
        let table = loader.weight("model.embed_tokens")?; // [vocabulary, hidden]
        let hidden = table.dim(1)?;
        let is_tied = !loader.weights.contains_tensor("lm_head.weight");
        let head = if is_tied { table.clone() } else { loader.weight("lm_head")? };
        Ok(Self {
            layers: (0..config.num_hidden_layers).map(|index| Layer::load(&loader, index)).collect::<Result<_>>()?,
            norm: loader.weight("model.norm")?,
            // candle would work out a gradient for a dense head, frozen or not.
            head: PackedLinear::new(pack(&head, Format::F32)?, None)?,
            embedding: Embedding::new(table, hidden),
            config,
        })
    }

    pub fn projections(&self) -> impl Iterator<Item = &QloraLinear> {
        self.layers.iter().flat_map(Layer::projections)
    }

    /// Computes the logits of the token that follows each of `tokens`, from position `first` on.
    pub fn logits(&self, tokens: &[u32], first: usize) -> Result<Tensor> {
        let mut x = self.embedding.forward(&Tensor::new(tokens, &Device::Cpu)?)?; // [tokens, hidden]
        for layer in &self.layers {
            x = layer.forward(&x, &self.config)?;
        }
        let x = x.narrow(0, first, tokens.len() - first)?;
        self.head.forward(&rms_norm_slow(&x, &self.norm, self.config.rms_norm_eps)?)
    }
}
