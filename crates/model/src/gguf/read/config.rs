//! From a GGUF file's metadata to the config that describes the same model. `settings.rs` goes the other way.

use serde_json::{Map, Value, json};
use tightfit_quant_core::Format;
use tightfit_store::internal::Dtype;

use super::{GgufModel, tensor_error};
use crate::Error;
use crate::config::Fields;
use crate::gguf::settings::{LARGEST_GEMMA2_LAYERS, NO_CAP};
use crate::gguf::tensors::LARGEST_GEMMA3_LAYERS;
use crate::gguf::types::type_id;
use crate::outline::{MAX_COUNT, MAX_WIDTH};
use crate::rope::yarn_gain;

/// llama.cpp's name for each family, with transformers' and with its class there.
const FAMILIES: [(&str, &str, &str); 16] = [
    ("llama", "llama", "LlamaForCausalLM"),
    ("qwen2", "qwen2", "Qwen2ForCausalLM"),
    ("qwen3", "qwen3", "Qwen3ForCausalLM"),
    ("qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"),
    ("qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"),
    ("gemma2", "gemma2", "Gemma2ForCausalLM"),
    ("gemma3", "gemma3_text", "Gemma3ForCausalLM"),
    ("gemma4", "gemma4_text", "Gemma4ForCausalLM"),
    ("mistral3", "ministral3", "Ministral3ForCausalLM"),
    ("phi3", "phi3", "Phi3ForCausalLM"),
    ("lfm2", "lfm2", "Lfm2ForCausalLM"),
    ("smollm3", "smollm3", "SmolLM3ForCausalLM"),
    ("granite", "granite", "GraniteForCausalLM"),
    ("olmo2", "olmo2", "Olmo2ForCausalLM"),
    ("olmo3", "olmo3", "Olmo3ForCausalLM"),
    ("gpt2", "gpt2", "GPT2LMHeadModel"),
];

/// The keys under `attention.` and `rope.` that are honoured, or change nothing. Any other is refused.
const KNOWN_KEYS: &str = "head_count head_count_kv key_length value_length key_length_swa value_length_swa \
    layer_norm_epsilon layer_norm_rms_epsilon sliding_window sliding_window_pattern scale causal temperature_scale \
    shared_kv_layers dimension_count dimension_count_swa dimension_sections mrope_section mrope_interleaved freq_base \
    freq_base_swa global.freq_base local.freq_base scaling.type scaling.factor scaling.attn_factor scaling.finetuned \
    scaling.original_context_length scaling.yarn_attn_factor scaling.yarn_beta_fast scaling.yarn_beta_slow \
    scaling.yarn_log_multiplier scaling.mscale recurrent_layers";
/// Keys that Ollama's files have, each with llama.cpp's name for it.
const OLLAMAS_KEYS: [(&str, &str); 4] = [
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
];

/// Gemma 3 has an image encoder from the size with this many layers on.
const LEAST_LAYERS_WITH_IMAGES: u64 = 34;
/// The Gemma 3 models that were made for this many tokens slow their full layers' positions eightfold.
const LONG_GEMMA3_CONTEXT: usize = 131_072;

struct Reader<'a> {
    model: &'a GgufModel,
    family: &'a str,
    /// The metadata that start with the family's name, without that.
    keys: Fields<'a>,
    config: Map<String, Value>,
    layers: usize,
    head_size: usize,
}

/// The config of the text model.
pub(super) fn read(model: &GgufModel) -> Result<Map<String, Value>, Error> {
    const FAMILY_KEY: &str = "general.architecture";
    let metadata = model.fields();
    if let Some(kind) = metadata.text("general.type")?.filter(|&kind| kind != "model") {
        return Err(metadata.error("general.type", format!("is {kind:?}. Name the file of the language model itself")));
    }
    let family = metadata.required(FAMILY_KEY, Fields::text)?;
    let Some((_, model_type, class)) = FAMILIES.iter().find(|(name, ..)| *name == family) else {
        let known = FAMILIES.map(|(name, ..)| name).join(", ");
        return Err(metadata.error(FAMILY_KEY, format!("is {family:?}, but tightfit runs only {known}")));
    };
    let own =
        |(key, value): (&String, &Value)| Some((key.strip_prefix(family)?.strip_prefix('.')?.into(), value.clone()));
    let mut own: Map<String, Value> = model.metadata.iter().filter_map(own).collect();
    for (ollamas, usual) in OLLAMAS_KEYS {
        if let Some(value) = own.remove(ollamas) {
            own.entry(usual).or_insert(value);
        }
    }
    let keys = Fields { parent: Some(family), map: &own, ..metadata };
    refuse_unknown_keys(keys)?;

    let mut reader = Reader { model, family, keys, config: Map::new(), layers: 0, head_size: 0 };
    reader.name_family(model_type, class);
    reader.read_sizes()?;
    if family != "gpt2" {
        reader.read_rope()?;
    }
    reader.read_family()?;
    for name in ["bos", "eos"] {
        reader.set(&format!("{name}_token_id"), metadata.get(&format!("tokenizer.ggml.{name}_token_id")).cloned());
    }
    Ok(reader.config)
}

/// The config of the checkpoint that the file was made from. If that has an image encoder, its text model's modules have
/// longer names, which an adapter must have for PEFT to put it there.
pub(super) fn as_published(text: &Map<String, Value>) -> Map<String, Value> {
    let wrapper = match text["model_type"].as_str() {
        Some("gemma3_text") if text["num_hidden_layers"].as_u64() >= Some(LEAST_LAYERS_WITH_IMAGES) => "gemma3",
        Some("gemma4_text") => "gemma4",
        Some("ministral3") => "mistral3",
        _ => return text.clone(),
    };
    Map::from_iter([("model_type".into(), wrapper.into()), ("text_config".into(), text.clone().into())])
}

fn refuse_unknown_keys(keys: Fields<'_>) -> Result<(), Error> {
    keys.only("attention.causal", json!(true))?;
    keys.only("ssm.v_head_reordered", json!(true))?;
    keys.only("rope.scaling.mscale", json!(1.0))?;
    keys.only("expert_shared_count", json!(0))?;
    for (key, value) in keys.map {
        let name = key.strip_prefix("attention.").or(key.strip_prefix("rope."));
        if name.is_some_and(|name| !KNOWN_KEYS.split(' ').any(|known| known == name)) && value.as_f64() != Some(0.0) {
            return Err(keys.error(&key.escape_debug().to_string(), "is a setting that tightfit does not have"));
        }
    }
    Ok(())
}

impl Reader<'_> {
    fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.config.insert(field.into(), value.into());
    }

    fn name_family(&mut self, model_type: &str, class: &str) {
        self.set("architectures", [class]);
        self.set("model_type", model_type);
    }

    /// Gives the config's `field` the value of `key`, if the file has that.
    fn copy(&mut self, key: &str, field: &str) {
        if let Some(value) = self.keys.get(key) {
            self.set(field, value.clone());
        }
    }

    /// Like [`copy`](Self::copy), for counts that the file must have.
    fn copy_counts<const N: usize>(&mut self, names: [(&str, &str); N]) -> Result<(), Error> {
        for (key, field) in names {
            self.set(field, self.keys.required_count(key, MAX_WIDTH)?);
        }
        Ok(())
    }

    /// A count for each layer, which the file may give once for all.
    fn for_each_layer(&self, key: &str) -> Result<Option<Vec<u64>>, Error> {
        let count = |value: &Value| value.as_u64().or(value.as_bool().map(u64::from));
        let counts: Option<Vec<u64>> = match self.keys.get(key) {
            None => return Ok(None),
            Some(Value::Array(list)) => list.get(..self.layers).and_then(|list| list.iter().map(count).collect()),
            Some(one) => count(one).map(|count| vec![count; self.layers]),
        };
        counts.map(Some).ok_or_else(|| self.keys.error(key, "must be a whole number, or have one for every layer"))
    }

    fn largest(&self, key: &str) -> Result<Option<u64>, Error> {
        Ok(self.for_each_layer(key)?.and_then(|counts| counts.into_iter().max()))
    }

    fn read_sizes(&mut self) -> Result<(), Error> {
        let keys = self.keys;
        let blocks = keys.required_count("block_count", MAX_COUNT)?;
        self.layers = blocks.saturating_sub(keys.count_or_zero("nextn_predict_layers")?);
        let hidden = keys.required_count("embedding_length", MAX_WIDTH)?;
        let heads = self.largest("attention.head_count")?.filter(|&heads| heads > 0);
        let heads = heads.ok_or_else(|| keys.error("attention.head_count", "is missing"))?;
        let intermediate = self.largest("feed_forward_length")?;
        let context = keys.required_count("context_length", usize::MAX)?;
        self.set("vocab_size", self.model.embedding_rows()?);
        self.set("tie_word_embeddings", !self.model.has("output.weight"));
        if self.family == "gpt2" {
            let sizes = json!({"n_embd": hidden, "n_head": heads, "n_layer": self.layers, "n_inner": intermediate,
                "n_positions": context, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0});
            self.config.extend(sizes.as_object().cloned().unwrap_or_default());
            self.copy("attention.layer_norm_epsilon", "layer_norm_epsilon");
            return Ok(());
        }
        self.head_size = keys.count("attention.key_length", MAX_COUNT)?.unwrap_or(hidden / heads as usize);
        keys.only("attention.value_length", json!(self.head_size))?;
        self.set("num_hidden_layers", self.layers);
        self.set("hidden_size", hidden);
        self.set("intermediate_size", intermediate);
        self.set("num_attention_heads", heads);
        self.set("num_key_value_heads", self.largest("attention.head_count_kv")?.unwrap_or(heads));
        self.set("head_dim", self.head_size);
        self.set("max_position_embeddings", context);
        self.set("pad_token_id", Value::Null);
        self.copy("attention.layer_norm_rms_epsilon", if self.family == "lfm2" { "norm_eps" } else { "rms_norm_eps" });
        for (tensor, field) in [("blk.0.attn_q.bias", "attention_bias"), ("blk.0.ffn_up.bias", "mlp_bias")] {
            if self.model.has(tensor) {
                self.set(field, true);
            }
        }
        Ok(())
    }

    /// The values of a tensor that has a factor for each rotated pair. They are ones if only the header is at hand.
    fn pair_factors(&self, name: &str) -> Result<Option<Vec<f32>>, Error> {
        let Some((file, entry)) = self.model.tensors.get(name) else { return Ok(None) };
        let file = &self.model.files[*file];
        let len = match entry.shape[..] {
            [len @ ..=MAX_COUNT] if entry.type_id == type_id(Format::F32) => len,
            _ => return Err(tensor_error(file.path(), name, "must have an F32 for each pair of a head")),
        };
        let mut factors = vec![1.0; len];
        if entry.end().is_some_and(|end| end <= file.bytes()) {
            file.read_floats(Dtype::F32, entry.offset, &mut factors)?;
        }
        Ok(Some(factors))
    }

    fn read_rope(&mut self) -> Result<(), Error> {
        let keys = self.keys;
        let usual_base = if matches!(self.family, "gemma3" | "gemma4") { 1e6 } else { 1e4 };
        let base = keys.positive("rope.freq_base")?.or(keys.positive("rope.global.freq_base")?).unwrap_or(usual_base);
        let mut rope = self.scaling()?;
        rope["rope_theta"] = base.into();
        if let Some(turned) =
            keys.count("rope.dimension_count", self.head_size)?.filter(|&turned| turned < self.head_size)
        {
            // A config's share is multiplied by the head's size and rounded down, which must not lose a value.
            let share = turned as f64 / self.head_size as f64;
            rope["partial_rotary_factor"] =
                (if share * (self.head_size as f64) < turned as f64 { share.next_up() } else { share }).into();
        }

        let has_windows = keys.positive("attention.sliding_window").is_ok_and(|window| window.is_some());
        if matches!(self.family, "gemma3" | "gemma4" | "olmo3") || self.family == "olmo2" && has_windows {
            let usual_base = if self.family.starts_with("olmo") { base } else { 1e4 };
            let base =
                keys.positive("rope.freq_base_swa")?.or(keys.positive("rope.local.freq_base")?).unwrap_or(usual_base);
            rope = json!({"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": base}});
        }
        self.set("rope_parameters", rope);
        Ok(())
    }

    /// The config's `rope_parameters`, without the base.
    fn scaling(&mut self) -> Result<Value, Error> {
        let keys = self.keys;
        let context = keys.required_count("context_length", usize::MAX)?;
        let original = keys.count("rope.scaling.original_context_length", usize::MAX)?.unwrap_or(context);
        let gain = keys.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let for_all_lengths = self.pair_factors("rope_freqs.weight")?;
        if self.family == "gemma4" {
            // The pairs that it does not turn have a huge factor.
            let turned = for_all_lengths.map(|factors| factors.iter().filter(|&&factor| factor == 1.0).count() as f64);
            let share = turned.map_or(0.25, |pairs| (2.0 * pairs / self.head_size as f64).next_up().min(1.0));
            return Ok(json!({"rope_type": "proportional", "partial_rotary_factor": share}));
        }
        let short = self.pair_factors("rope_factors_short.weight")?.or(for_all_lengths.clone());
        let long = self.pair_factors("rope_factors_long.weight")?.or(for_all_lengths);
        if self.family == "phi3" {
            self.set("original_max_position_embeddings", original);
        }
        if short.is_some() || long.is_some() {
            return Ok(
                json!({"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain,
                "factor": context as f64 / original as f64, "original_max_position_embeddings": original}),
            );
        }

        let is_long_gemma3 = self.family == "gemma3" && context >= LONG_GEMMA3_CONTEXT;
        let stated = keys.get("rope.scaling.factor").filter(|factor| factor.as_f64() != Some(0.0));
        // Ollama's files of those leave the factor out.
        let factor =
            if stated.is_some() { keys.positive("rope.scaling.factor")? } else { is_long_gemma3.then_some(8.0) };
        let mut rope = match (keys.text("rope.scaling.type")?.unwrap_or("linear"), factor) {
            ("none", _) | (_, None | Some(1.0)) => json!({"rope_type": "default"}),
            ("linear", Some(factor)) => json!({"rope_type": "linear", "factor": factor}),
            ("yarn", Some(factor)) => {
                let of_all = keys.get("rope.scaling.yarn_log_multiplier").and_then(Value::as_f64).unwrap_or(0.0);
                let usual = yarn_gain(factor, 1.0) / yarn_gain(factor, of_all);
                json!({"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original,
                    "beta_fast": keys.positive("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                    "beta_slow": keys.positive("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
                    "attention_factor": gain * keys.positive("rope.scaling.yarn_attn_factor")?.unwrap_or(usual)})
            }
            (other, _) => {
                return Err(keys.error("rope.scaling.type", format!("is {other:?}; supported are linear and yarn")));
            }
        };
        if self.family == "mistral3" {
            rope["llama_4_scaling_beta"] = keys.get("attention.temperature_scale").cloned().unwrap_or(json!(0.0));
            rope["original_max_position_embeddings"] = original.into();
        }
        Ok(rope)
    }

    /// Sets the sliding window, and which layers have it. By default, the last of every `period` has none.
    fn read_windows(&mut self, period: u64) -> Result<(), Error> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = self.keys.get("attention.sliding_window").filter(|window| window.as_u64() != Some(0));
        let is_list = self.keys.get(PATTERN).is_some_and(Value::is_array);
        let pattern = self.for_each_layer(PATTERN)?.unwrap_or(vec![period; self.layers]);
        let slides = |(number, entry): (u64, u64)| {
            window.is_some() && if is_list { entry != 0 } else { !number.is_multiple_of(entry) }
        };
        let types = (1..).zip(pattern).map(|layer| if slides(layer) { "sliding_attention" } else { "full_attention" });
        self.set("layer_types", Vec::from_iter(types));
        self.set("sliding_window", window.cloned());
        Ok(())
    }

    fn read_cap(&mut self, key: &str, usual: Option<f64>) {
        let cap = self.keys.get(key).map_or(usual, Value::as_f64);
        self.set(key, cap.filter(|&cap| cap > 0.0 && (cap as f32) < NO_CAP));
    }

    /// Adds what only one family has.
    fn read_family(&mut self) -> Result<(), Error> {
        let keys = self.keys;
        let window = keys.get("attention.sliding_window").filter(|window| window.as_u64() != Some(0)).cloned();
        match self.family {
            "llama" if keys.count_or_zero("expert_count")? > 0 => {
                self.name_family("mixtral", "MixtralForCausalLM");
                self.copy_counts([
                    ("expert_count", "num_local_experts"),
                    ("expert_used_count", "num_experts_per_tok"),
                ])?;
            }
            "qwen3moe" => {
                self.copy_counts([("expert_count", "num_experts"), ("expert_used_count", "num_experts_per_tok")])?;
                self.copy_counts([("expert_feed_forward_length", "moe_intermediate_size")])?;
                self.set("norm_topk_prob", true);
            }
            "gemma2" | "gemma3" => {
                let is_gemma2 = self.family == "gemma2";
                self.read_windows(if is_gemma2 { 2 } else { 6 })?;
                let is_largest = self.layers == if is_gemma2 { LARGEST_GEMMA2_LAYERS } else { LARGEST_GEMMA3_LAYERS };
                let [hidden, heads] =
                    ["hidden_size", "num_attention_heads"].map(|field| self.config[field].as_u64().unwrap_or(1));
                self.set("query_pre_attn_scalar", if is_largest { hidden / heads } else { self.head_size as u64 });
                if is_gemma2 {
                    self.read_cap("attn_logit_softcapping", Some(50.0));
                }
                self.read_cap("final_logit_softcapping", is_gemma2.then_some(30.0));
            }
            "gemma4" => self.read_gemma4()?,
            "olmo2" | "olmo3" if window.is_some() => {
                self.name_family("olmo3", "Olmo3ForCausalLM");
                self.read_windows(4)?;
            }
            "phi3" | "mistral3" => self.set("sliding_window", window),
            "granite" => {
                self.copy("embedding_scale", "embedding_multiplier");
                self.copy("residual_scale", "residual_multiplier");
                self.copy("logit_scale", "logits_scaling");
                let scale = keys.get("attention.scale").and_then(Value::as_f64).filter(|&scale| scale != 0.0);
                self.set("attention_multiplier", scale.unwrap_or((self.head_size as f64).sqrt().recip()));
            }
            "lfm2" => {
                let kv_heads = self.for_each_layer("attention.head_count_kv")?.unwrap_or_default();
                self.set(
                    "layer_types",
                    Vec::from_iter(kv_heads.iter().map(|&heads| if heads == 0 { "conv" } else { "full_attention" })),
                );
                self.copy_counts([("shortconv.l_cache", "conv_L_cache")])?;
                self.set("block_auto_adjust_ff_dim", false);
                // Ollama's first files state the width from before that adjustment.
                if let Some((_, up)) = self.model.tensors.get("blk.0.ffn_up.weight") {
                    self.set("intermediate_size", up.shape.first().copied());
                }
            }
            "qwen35" => {
                self.copy("full_attention_interval", "full_attention_interval");
                if let Some(flags) = self.for_each_layer("attention.recurrent_layers")? {
                    let layer_type =
                        |is_recurrent| if is_recurrent == 0 { "full_attention" } else { "linear_attention" };
                    self.set("layer_types", Vec::from_iter(flags.into_iter().map(layer_type)));
                }
                self.copy_counts([
                    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
                    ("ssm.state_size", "linear_key_head_dim"),
                    ("ssm.state_size", "linear_value_head_dim"),
                    ("ssm.group_count", "linear_num_key_heads"),
                    ("ssm.time_step_rank", "linear_num_value_heads"),
                ])?;
                let rope = &mut self.config["rope_parameters"];
                rope["partial_rotary_factor"] = rope["partial_rotary_factor"].as_f64().unwrap_or(1.0).into();
            }
            _ => {}
        }
        Ok(())
    }

    fn read_gemma4(&mut self) -> Result<(), Error> {
        let keys = self.keys;
        keys.only("expert_count", json!(0))?;
        self.read_windows(6)?;
        self.read_cap("final_logit_softcapping", None);
        self.set("global_head_dim", self.head_size);
        self.copy_counts([("attention.key_length_swa", "head_dim")])?;
        self.set("vocab_size_per_layer_input", self.config["vocab_size"].clone());
        self.set("hidden_size_per_layer_input", keys.count_or_zero("embedding_length_per_layer_input")?);
        self.set("num_kv_shared_layers", keys.count_or_zero("attention.shared_kv_layers")?);
        let widths = self.for_each_layer("feed_forward_length")?.unwrap_or_default();
        self.set("intermediate_size", widths.first().copied());
        self.set("use_double_wide_mlp", widths.first() != widths.last());

        let kv_heads = self.for_each_layer("attention.head_count_kv")?.unwrap_or_default();
        let types = self.config["layer_types"].as_array().cloned().unwrap_or_default();
        let first = |layer_type: &str| types.iter().position(|own| own == layer_type).unwrap_or(0);
        let (sliding, full) = (first("sliding_attention"), first("full_attention"));
        self.set("num_key_value_heads", kv_heads.get(sliding).copied());
        self.set("num_global_key_value_heads", kv_heads.get(full).copied());
        self.set("attention_k_eq_v", !self.model.has(&format!("blk.{full}.attn_v.weight")));
        Ok(())
    }
}
