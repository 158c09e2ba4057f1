//! A model's sizes and constants, as llama.cpp reads them.

use super::GgufMetadata;
use super::conversion::{Conversion, refuse};
use super::metadata::MetadataValue;
use crate::rope::{Growth, Scaling};
use crate::{Error, FeedForward, LayerSpec, Recurrence, Rope};

/// The context length to write for a model whose config gives none.
const DEFAULT_CONTEXT: usize = 2048;
/// For the Gemma 2 with this many layers, llama.cpp scales attention's scores by `hidden / heads`, not the head size.
pub(super) const LARGEST_GEMMA2_LAYERS: usize = 46;
/// llama.cpp's SmolLM3 has no rotary positions in the last of every so many layers.
const SMOLLM3_PERIOD: usize = 4;
/// What the frequency of a pair is divided by if that is not turned.
const NEVER_TURNED: f32 = 1e30;
/// A cap that changes no float, for a family that must have one.
pub(super) const NO_CAP: f32 = 1e30;

/// A number of tokens, limited to what llama.cpp can hold.
fn clamp_tokens(tokens: usize) -> u32 {
    tokens.min(i32::MAX as usize) as u32
}

/// The settings of one model, whose keys all start with its family.
struct Settings<'a> {
    conversion: Conversion<'a>,
    metadata: GgufMetadata,
}

impl Conversion<'_> {
    /// The model's sizes and constants. It fails if llama.cpp has no way to express one.
    pub fn settings(self) -> Result<GgufMetadata, Error> {
        let mut settings = Settings { conversion: self, metadata: GgufMetadata::default() };
        let maths = self.architecture.maths();
        settings.add_sizes();
        let Some(rope) = &maths.rope else {
            // The one family without rotary positions is GPT-2, which has layer norms.
            settings.add("attention.layer_norm_epsilon", maths.epsilon);
            return Ok(settings.metadata);
        };
        settings.add("attention.layer_norm_rms_epsilon", maths.epsilon);
        settings.add_rope(rope)?;
        if matches!(self.family, "gemma2" | "gemma3" | "olmo2") {
            settings.add_sliding_window(maths.window_rope.as_ref().unwrap_or(rope))?;
        }
        settings.add_recurrence()?;
        settings.add_experts();
        settings.add_constants()?;
        Ok(settings.metadata)
    }

    /// The tensors that say what each pair's frequency is divided by, if the model's scaling takes any.
    pub fn rope_factors(self) -> Vec<(&'static str, Vec<f32>)> {
        let Some(rope) = &self.architecture.maths().rope else { return Vec::new() };
        let own = (0..rope.size() / 2).map(|pair| (rope.divisor(pair) as f32).min(NEVER_TURNED)).collect();
        match &rope.scaling {
            _ if self.family == "gemma4" => vec![("rope_freqs.weight", own)],
            Scaling::Llama3 { .. } | Scaling::Long { .. } if self.family != "phi3" => vec![("rope_freqs.weight", own)],
            Scaling::Long { long, .. } => {
                let long = long.iter().map(|&factor| factor as f32).collect();
                vec![("rope_factors_long.weight", long), ("rope_factors_short.weight", own)]
            }
            _ => Vec::new(),
        }
    }
}

impl Settings<'_> {
    fn add(&mut self, field: &str, value: impl MetadataValue) {
        self.metadata.add(&format!("{}.{field}", self.conversion.family), value);
    }

    /// Adds one count if all layers have the same, and otherwise a list.
    fn add_for_each_layer(&mut self, field: &str, count: impl Fn(&LayerSpec) -> u32) {
        let counts: Vec<u32> = self.conversion.architecture.layers().iter().map(count).collect();
        if counts.iter().all(|&count| count == counts[0]) {
            self.add(field, counts[0])
        } else {
            self.add(field, counts)
        }
    }

    fn add_experts(&mut self) {
        let Some(experts) = self.conversion.architecture.dimensions().experts else { return };
        self.add("expert_count", experts.count as u32);
        self.add("expert_used_count", experts.active as u32);
        self.add("expert_feed_forward_length", experts.width as u32);
    }

    fn add_gemma4(&mut self) -> Result<(), Error> {
        let architecture = self.conversion.architecture;
        let (sizes, maths) = (architecture.dimensions(), architecture.maths());
        let variety = sizes.variety.expect("Gemma 4 has it");
        let rope = maths.window_rope.as_ref().filter(|rope| rope.scaling == Scaling::None);
        let Some((window, rope)) = sizes.window.zip(rope) else {
            return refuse("no sliding layers, or scaled positions in them");
        };
        // llama.cpp takes the last two layers that have keys for the lenders.
        let lends_elsewhere = |layer| {
            let back = if sizes.layers_with_windows.contains(layer) { 2 } else { 1 };
            sizes.lender_of(layer) != variety.first_borrower.checked_sub(back)
        };
        if (variety.first_borrower..sizes.layers).any(lends_elsewhere) {
            return refuse("an unusual `num_kv_shared_layers`");
        }
        self.add("attention.sliding_window", clamp_tokens(window));
        self.add(
            "attention.sliding_window_pattern",
            Vec::from_iter((0..sizes.layers).map(|layer| sizes.layers_with_windows.contains(layer))),
        );
        self.add("rope.freq_base_swa", rope.theta as f32);
        for field in ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"] {
            self.add(field, variety.window_head_size as u32);
        }
        self.add("attention.shared_kv_layers", (sizes.layers - variety.first_borrower) as u32);
        self.add("embedding_length_per_layer_input", variety.layer_input as u32);
        self.add("final_logit_softcapping", maths.logit_cap.unwrap_or(0.0));
        Ok(())
    }

    fn add_sizes(&mut self) {
        let architecture = self.conversion.architecture;
        let sizes = architecture.dimensions();
        let context =
            self.conversion.ignored_window().or(architecture.position_limit()).or(architecture.max_positions());
        self.add("vocab_size", sizes.vocabulary as u32);
        self.add("context_length", clamp_tokens(context.unwrap_or(DEFAULT_CONTEXT)));
        self.add("embedding_length", sizes.hidden as u32);
        let width = |layer: &LayerSpec| match layer.feed_forward {
            FeedForward::Dense(mlp) => mlp.width as u32,
            FeedForward::Experts(experts) => experts.sizes.width as u32,
        };
        self.add_for_each_layer("feed_forward_length", width);
        self.add("block_count", sizes.layers as u32);
        self.add("attention.head_count", sizes.heads as u32);
        if !matches!(sizes.recurrence, Some(Recurrence::DeltaNet(_))) {
            // A layer with no key heads has the convolution.
            let kv_heads = |layer: &LayerSpec| layer.mixer.attention().map_or(0, |attention| attention.kv_heads as u32);
            self.add_for_each_layer("attention.head_count_kv", kv_heads);
        } else {
            self.add("attention.head_count_kv", sizes.kv_heads as u32);
        }
        self.add("attention.key_length", sizes.head_size as u32);
        self.add("attention.value_length", sizes.head_size as u32);
    }

    fn add_rope(&mut self, rope: &Rope) -> Result<(), Error> {
        let family = self.conversion.family;
        self.add("rope.dimension_count", rope.size() as u32);
        self.add("rope.freq_base", rope.theta as f32);
        match rope.scaling {
            // A long Gemma 3 that states no factor is read as having the usual one.
            Scaling::None if family == "gemma3" => self.add("rope.scaling.factor", 1.0f32),
            Scaling::None => {}
            // This scaling is stored as the tensor of `rope_factors`.
            Scaling::Llama3 { .. } if family == "llama" => {}
            Scaling::Proportional { factor: 1.0, .. } if family == "gemma4" => {}
            Scaling::Long { gain: 1.0, .. } if family == "llama" && rope.position_limit().is_none() => {}
            Scaling::Long { original_positions, gain, .. } if family == "phi3" => {
                self.add("rope.scaling.original_context_length", clamp_tokens(original_positions));
                self.add("rope.scaling.attn_factor", gain as f32);
            }
            _ if family == "gemma4" => return refuse("unusual `rope_parameters`"),
            Scaling::Linear { factor } => {
                self.add("rope.scaling.type", "linear");
                self.add("rope.scaling.factor", factor as f32);
            }
            Scaling::Yarn { factor, beta_fast: 32.0, beta_slow: 1.0, original_positions, gain } => {
                self.add("rope.scaling.original_context_length", original_positions as u32);
                self.add("rope.scaling.type", "yarn");
                self.add("rope.scaling.factor", factor as f32);
                // llama.cpp multiplies the usual gain by this.
                if let Some(gain) = gain {
                    self.add("rope.scaling.attn_factor", (gain / crate::rope::yarn_gain(factor, 1.0)) as f32);
                }
            }
            _ => return refuse("unusual `rope_scaling` settings"),
        }
        Ok(())
    }

    fn add_sliding_window(&mut self, rope: &Rope) -> Result<(), Error> {
        let Some(window) = self.conversion.architecture.dimensions().window else {
            return if self.conversion.family == "gemma2" { refuse("no sliding window") } else { Ok(()) };
        };
        let has_no_window =
            |layer: &LayerSpec| layer.mixer.attention().is_some_and(|attention| attention.window.is_none());
        let Some(period) = self.period(has_no_window).filter(|_| rope.scaling == Scaling::None) else {
            return refuse("`layer_types` that do not repeat, or scaled positions in its sliding layers");
        };
        let theta_of_full_layers = self.conversion.architecture.maths().rope.as_ref().map(|full| full.theta);
        if self.conversion.family == "olmo2" && theta_of_full_layers != Some(rope.theta) {
            return refuse("another `rope_theta` in its sliding layers");
        }
        self.add("attention.sliding_window", clamp_tokens(window));
        self.add("attention.sliding_window_pattern", period as u32);
        self.add("rope.freq_base_swa", rope.theta as f32);
        Ok(())
    }

    /// llama.cpp can express only a fixed period, in which the last layer is the one that `is_last` accepts.
    fn period(&self, is_last: impl Fn(&LayerSpec) -> bool) -> Option<usize> {
        let layers = self.conversion.architecture.layers();
        let period = layers.iter().position(&is_last).unwrap_or(layers.len()) + 1;
        layers
            .iter()
            .zip(1usize..)
            .all(|(layer, number)| is_last(layer) == number.is_multiple_of(period))
            .then_some(period)
    }

    fn add_recurrence(&mut self) -> Result<(), Error> {
        let sizes = self.conversion.architecture.dimensions();
        match sizes.recurrence {
            None if matches!(self.conversion.family, "lfm2" | "qwen35") => return refuse("attention in every layer"),
            None => {}
            Some(Recurrence::ShortConvolution { taps }) => self.add("shortconv.l_cache", taps as u32),
            Some(Recurrence::DeltaNet(delta)) => {
                let Some(period) = self.period(|layer| layer.mixer.attention().is_some()) else {
                    return refuse("`layer_types` that do not repeat");
                };
                self.add("full_attention_interval", period as u32);
                self.add("ssm.conv_kernel", delta.taps as u32);
                self.add("ssm.state_size", delta.key_size as u32);
                self.add("ssm.group_count", delta.key_heads as u32);
                self.add("ssm.time_step_rank", delta.value_heads as u32);
                self.add("ssm.inner_size", delta.value_width() as u32);
                // An image has three positions, which take the pairs in turn. In text they are all the same.
                let pairs = sizes.rotated_size as i32 / 2;
                self.add("rope.dimension_sections", vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]);
            }
        }
        Ok(())
    }

    /// Adds what only one family has.
    fn add_constants(&mut self) -> Result<(), Error> {
        let architecture = self.conversion.architecture;
        let (sizes, maths) = (architecture.dimensions(), architecture.maths());
        match self.conversion.family {
            "gemma2" => {
                let assumed =
                    if sizes.layers == LARGEST_GEMMA2_LAYERS { sizes.hidden / sizes.heads } else { sizes.head_size };
                if (maths.attention_scale * (assumed as f32).sqrt() - 1.0).abs() > 1e-6 {
                    return refuse("an unusual `query_pre_attn_scalar`");
                }
                self.add("attn_logit_softcapping", maths.attention_cap.unwrap_or(NO_CAP));
                self.add("final_logit_softcapping", maths.logit_cap.unwrap_or(NO_CAP));
            }
            "gemma3" => maths.logit_cap.into_iter().for_each(|cap| self.add("final_logit_softcapping", cap)),
            "gemma4" => self.add_gemma4()?,
            "granite" => {
                self.add("attention.scale", maths.attention_scale);
                self.add("embedding_scale", maths.embedding_scale);
                self.add("residual_scale", maths.residual_scale);
                self.add("logit_scale", maths.logit_scale.recip());
            }
            "mistral3" => {
                let Some(Growth { beta, period }) = maths.query_rope.as_ref().and_then(|rope| rope.growth) else {
                    return Ok(());
                };
                if !matches!(maths.rope, Some(Rope { scaling: Scaling::Yarn { original_positions, .. }, .. }) if original_positions == period as f64)
                {
                    return refuse("`llama_4_scaling_beta` without YaRN");
                }
                self.add("attention.temperature_scale", beta as f32);
            }
            "smollm3" => {
                let period =
                    self.period(|layer| layer.mixer.attention().is_some_and(|attention| attention.rope.is_none()));
                if period != Some(SMOLLM3_PERIOD.min(sizes.layers + 1)) {
                    return refuse("unusual `no_rope_layers`");
                }
            }
            _ => {}
        }
        Ok(())
    }
}
