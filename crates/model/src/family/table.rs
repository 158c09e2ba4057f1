//! The table of families. Each is written as its differences from another.

use super::When::{Always, Flag, Never};
use super::{
    Attention, Biases, Experts, Family, Mlp, Positions, QueryNorms, Rotary, SharedExperts, Style, Windows, constants,
    gemma4, parts,
};

const QUERY_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];
const ROTARY: Rotary =
    Rotary { base: 1e4, window_base: None, share: None, has_only_longrope: false, skips_layers: false };

const LLAMA: Family = Family {
    model_type: "llama",
    style: None,
    defaults: "{}",
    spellings: &[],
    prefix: "model.",
    embedding: "embed_tokens",
    positions: None,
    layers: "layers",
    norms: &["input_layernorm", "post_attention_layernorm"],
    norms_follow: false,
    final_norm: Some("norm"),
    norms_have_biases: false,
    has_head: true,
    attention: Attention::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]),
    multi_query: Never,
    query_norms: QueryNorms::None,
    has_attention_gate: false,
    rotary: ROTARY,
    biases: Biases { qkv: Flag("attention_bias"), output: Flag("attention_bias"), mlp: Flag("mlp_bias") },
    mlp: Mlp::Gated(["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]),
    experts: None,
    windows: Windows::None,
    variant: |family, _| Ok(family),
    mlp_width: |stated, _| Ok(stated),
    constants: |_, _| Ok(()),
    layer: |builder| builder.decoder_layer(),
    extra: |_| Ok(()),
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    defaults: r#"{"num_key_value_heads": 8, "sliding_window": 4096}"#,
    biases: Biases::everywhere(Never),
    windows: Windows::All,
    ..LLAMA
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    defaults: r#"{"sliding_window": 4096, "max_window_layers": 28}"#,
    biases: Biases { qkv: Always, output: Never, mlp: Never },
    windows: Windows::Later,
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    defaults: r#"{"head_dim": 128, "sliding_window": 4096, "max_window_layers": 28}"#,
    query_norms: QueryNorms::EachHead(QUERY_NORMS),
    biases: Biases { qkv: Flag("attention_bias"), output: Flag("attention_bias"), mlp: Never },
    windows: Windows::Later,
    ..LLAMA
};

const GEMMA2: Family = Family {
    model_type: "gemma2",
    style: Some(Style::Gemma),
    defaults: r#"{"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": true, "sliding_window": 4096,
        "sliding_window_pattern": 2, "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0}"#,
    spellings: &[("hidden_act", "hidden_activation")],
    biases: QWEN3.biases,
    constants: constants::gemma2,
    norms: &["input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"],
    windows: Windows::Pattern,
    ..LLAMA
};

const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    // A config that is nested in a multimodal one leaves out every field that equals its default.
    defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true,
        "sliding_window": 4096, "sliding_window_pattern": 6, "query_pre_attn_scalar": 256}"#,
    query_norms: QueryNorms::EachHead(QUERY_NORMS),
    rotary: Rotary { base: 1e6, window_base: Some(1e4), ..ROTARY },
    constants: constants::gemma3,
    ..GEMMA2
};

const GEMMA4: Family = Family {
    model_type: "gemma4_text",
    defaults: r#"{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "tie_word_embeddings": true, "sliding_window": 512, "sliding_window_pattern": 6,
        "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256, "rope_parameters":
        {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}}"#,
    constants: constants::gemma4,
    layer: gemma4::layer,
    extra: gemma4::layer_inputs,
    ..GEMMA3
};

const OLMO2: Family = Family {
    model_type: "olmo2",
    style: Some(Style::Llama),
    defaults: r#"{"rms_norm_eps": 1e-5}"#,
    norms: &["post_attention_layernorm", "post_feedforward_layernorm"],
    norms_follow: true,
    query_norms: QueryNorms::AllHeads(QUERY_NORMS),
    biases: QWEN3.biases,
    ..LLAMA
};

const GPT2: Family = Family {
    model_type: "gpt2",
    defaults: r#"{"tie_word_embeddings": true, "n_positions": 1024, "layer_norm_epsilon": 1e-5}"#,
    spellings: &[
        ("hidden_size", "n_embd"),
        ("intermediate_size", "n_inner"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
        ("hidden_act", "activation_function"),
        ("rms_norm_eps", "layer_norm_epsilon"),
    ],
    prefix: "transformer.",
    embedding: "wte",
    positions: Some(Positions { module: "wpe", spare_rows: 0 }),
    layers: "h",
    norms: &["ln_1", "ln_2"],
    final_norm: Some("ln_f"),
    norms_have_biases: true,
    attention: Attention::Fused(["attn.c_attn", "attn.c_proj"]),
    biases: Biases::everywhere(Always),
    mlp: Mlp::Plain(["mlp.c_fc", "mlp.c_proj"]),
    ..LLAMA
};

const NEOX: Family = Family {
    model_type: "gpt_neox",
    defaults: r#"{"attention_bias": true}"#,
    prefix: "gpt_neox.",
    embedding: "embed_in",
    final_norm: Some("final_layer_norm"),
    norms_have_biases: true,
    attention: Attention::Fused(["attention.query_key_value", "attention.dense"]),
    biases: Biases { qkv: Flag("attention_bias"), output: Flag("attention_bias"), mlp: Always },
    mlp: Mlp::Plain(["mlp.dense_h_to_4h", "mlp.dense_4h_to_h"]),
    ..LLAMA
};

const MIXTRAL_EXPERTS: Experts = Experts {
    count: "num_local_experts",
    width: "intermediate_size",
    module: "block_sparse_moe",
    projections: ["w1", "w3", "w2"],
    shared: SharedExperts::None,
    has_biases: false,
    is_adapted: true,
};
const QWEN_EXPERTS: Experts = Experts {
    count: "num_experts",
    width: "moe_intermediate_size",
    module: "mlp",
    projections: ["gate_proj", "up_proj", "down_proj"],
    ..MIXTRAL_EXPERTS
};

const DEEPSEEK: Family = Family {
    model_type: "deepseek_v2",
    defaults: r#"{"q_lora_rank": 1536}"#,
    attention: Attention::Latent,
    experts: Some(Experts {
        count: "n_routed_experts",
        shared: SharedExperts::Count("n_shared_experts"),
        ..QWEN_EXPERTS
    }),
    ..LLAMA
};

/// Every known family. Those with a `style` can be run, and the others only planned.
pub(crate) const FAMILIES: &[Family] = &[
    Family { style: Some(Style::Llama), ..LLAMA },
    Family { model_type: "granite", style: Some(Style::Llama), constants: constants::granite, ..LLAMA },
    Family {
        model_type: "smollm3",
        style: Some(Style::Llama),
        defaults: r#"{"tie_word_embeddings": true, "num_key_value_heads": 4, "no_rope_layer_interval": 4}"#,
        rotary: Rotary { base: 2e6, skips_layers: true, ..ROTARY },
        windows: Windows::Unrotated,
        ..LLAMA
    },
    Family {
        model_type: "ministral3",
        style: Some(Style::Llama),
        defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "rope_parameters": {"type": "yarn",
            "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384, "mscale": 1.0,
            "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}}"#,
        constants: constants::ministral3,
        ..MISTRAL
    },
    Family { style: Some(Style::Llama), ..MISTRAL },
    Family {
        model_type: "mixtral",
        style: Some(Style::Llama),
        defaults: r#"{"num_key_value_heads": 8, "rms_norm_eps": 1e-5}"#,
        rotary: Rotary { base: 1e6, ..ROTARY },
        constants: constants::mixtral,
        experts: Some(MIXTRAL_EXPERTS),
        ..MISTRAL
    },
    Family { style: Some(Style::Llama), ..QWEN2 },
    Family {
        model_type: "qwen2_moe",
        experts: Some(Experts { shared: SharedExperts::GatedWidth("shared_expert_intermediate_size"), ..QWEN_EXPERTS }),
        ..QWEN2
    },
    Family { style: Some(Style::Llama), ..QWEN3 },
    Family {
        model_type: "qwen3_moe",
        style: Some(Style::Llama),
        defaults: r#"{"num_key_value_heads": 4, "sliding_window": 4096}"#,
        experts: Some(QWEN_EXPERTS),
        windows: Windows::IfAsked,
        constants: constants::qwen3_moe,
        ..QWEN3
    },
    Family { model_type: "gemma", defaults: r#"{"head_dim": 256, "tie_word_embeddings": true}"#, ..LLAMA },
    GEMMA2,
    GEMMA3,
    GEMMA4,
    Family {
        model_type: "gemma4_unified_text",
        defaults: r#"{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
            "tie_word_embeddings": true, "sliding_window": 1024, "sliding_window_pattern": 6,
            "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}}"#,
        ..GEMMA4
    },
    OLMO2,
    Family {
        model_type: "olmo3",
        defaults: r#"{"rms_norm_eps": 1e-5, "sliding_window": 4096, "sliding_window_pattern": 4}"#,
        rotary: Rotary { base: 5e5, window_base: Some(5e5), ..ROTARY },
        windows: Windows::Pattern,
        ..OLMO2
    },
    Family {
        model_type: "qwen3_5_text",
        style: Some(Style::Llama),
        defaults: r#"{"num_key_value_heads": 4, "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32}"#,
        has_attention_gate: true,
        rotary: Rotary { share: Some(0.25), ..ROTARY },
        windows: Windows::None,
        constants: constants::qwen3_5,
        layer: parts::qwen3_5_layer,
        ..QWEN3
    },
    Family {
        model_type: "lfm2",
        style: Some(Style::Llama),
        defaults: r#"{"intermediate_size": 12288, "num_key_value_heads": 8, "norm_eps": 1e-5, "tie_word_embeddings": true,
            "conv_L_cache": 3, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}"#,
        spellings: &[("rms_norm_eps", "norm_eps"), ("tie_word_embeddings", "tie_embedding")],
        norms: &["operator_norm", "ffn_norm"],
        final_norm: Some("embedding_norm"),
        attention: Attention::Separate(parts::OPT_ATTENTION),
        query_norms: QueryNorms::EachHead(["self_attn.q_layernorm", "self_attn.k_layernorm"]),
        rotary: Rotary { base: 1e6, ..ROTARY },
        biases: Biases::everywhere(Never),
        mlp: Mlp::Gated(["feed_forward.w1", "feed_forward.w3", "feed_forward.w2"]),
        mlp_width: parts::lfm2_mlp_width,
        layer: parts::lfm2_layer,
        ..LLAMA
    },
    Family {
        model_type: "phi",
        norms: &["input_layernorm"],
        final_norm: Some("final_layernorm"),
        norms_have_biases: true,
        attention: Attention::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.dense"]),
        biases: Biases::everywhere(Always),
        mlp: Mlp::Plain(["mlp.fc1", "mlp.fc2"]),
        extra: parts::head_bias,
        ..LLAMA
    },
    Family {
        model_type: "phi3",
        style: Some(Style::Llama),
        defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}"#,
        rotary: Rotary { share: Some(1.0), has_only_longrope: true, ..ROTARY },
        attention: Attention::Fused(["self_attn.qkv_proj", "self_attn.o_proj"]),
        mlp: Mlp::FusedGate(["mlp.gate_up_proj", "mlp.down_proj"]),
        ..MISTRAL
    },
    Family {
        model_type: "starcoder2",
        defaults: r#"{"tie_word_embeddings": true, "use_bias": true, "num_key_value_heads": 2}"#,
        norms_have_biases: true,
        biases: Biases::everywhere(Flag("use_bias")),
        mlp: GPT2.mlp,
        ..MISTRAL
    },
    Family { style: Some(Style::Gpt2), ..GPT2 },
    Family {
        model_type: "gpt_bigcode",
        defaults: r#"{"tie_word_embeddings": true, "n_positions": 1024, "multi_query": true}"#,
        multi_query: Flag("multi_query"),
        ..GPT2
    },
    NEOX,
    Family {
        model_type: "falcon",
        defaults: r#"{"tie_word_embeddings": true, "multi_query": true, "parallel_attn": true}"#,
        spellings: &[("intermediate_size", "ffn_hidden_size"), ("num_key_value_heads", "num_kv_heads")],
        prefix: "transformer.",
        embedding: "word_embeddings",
        layers: "h",
        final_norm: Some("ln_f"),
        attention: Attention::Fused(["self_attention.query_key_value", "self_attention.dense"]),
        biases: Biases::everywhere(Flag("bias")),
        variant: parts::falcon,
        ..NEOX
    },
    Family {
        model_type: "opt",
        defaults: r#"{"tie_word_embeddings": true, "enable_bias": true, "do_layer_norm_before": true}"#,
        spellings: &[("intermediate_size", "ffn_dim"), ("embedding_size", "word_embed_proj_dim")],
        prefix: "model.decoder.",
        positions: Some(Positions { module: "embed_positions", spare_rows: 2 }),
        norms: &["self_attn_layer_norm", "final_layer_norm"],
        final_norm: Some("final_layer_norm"),
        norms_have_biases: true,
        attention: Attention::Separate(parts::OPT_ATTENTION),
        biases: Biases::everywhere(Flag("enable_bias")),
        mlp: Mlp::Plain(["fc1", "fc2"]),
        variant: parts::opt,
        extra: parts::embedding_projections,
        ..LLAMA
    },
    Family {
        model_type: "bert",
        defaults: r#"{"type_vocab_size": 2}"#,
        spellings: &[],
        prefix: "",
        embedding: "embeddings.word_embeddings",
        positions: Some(Positions { module: "embeddings.position_embeddings", spare_rows: 0 }),
        layers: "encoder.layer",
        norms: &["attention.output.LayerNorm", "output.LayerNorm"],
        final_norm: Some("embeddings.LayerNorm"),
        has_head: false,
        attention: Attention::Separate([
            "attention.self.query",
            "attention.self.key",
            "attention.self.value",
            "attention.output.dense",
        ]),
        mlp: Mlp::Plain(["intermediate.dense", "output.dense"]),
        extra: parts::bert_pooler,
        ..GPT2
    },
    DEEPSEEK,
    Family { model_type: "deepseek_v3", ..DEEPSEEK },
    Family {
        model_type: "gpt_oss",
        defaults: r#"{"head_dim": 64, "num_key_value_heads": 8, "attention_bias": true, "sliding_window": 128,
            "sliding_window_pattern": 2}"#,
        experts: Some(Experts { has_biases: true, is_adapted: false, ..MIXTRAL_EXPERTS }),
        windows: Windows::Pattern,
        layer: parts::layer_with_sinks,
        ..LLAMA
    },
    Family {
        model_type: "nemotron_h",
        defaults: r#"{"head_dim": 128, "use_conv_bias": true}"#,
        embedding: "embeddings",
        norms: &["norm"],
        final_norm: Some("norm_f"),
        attention: Attention::Separate(["mixer.q_proj", "mixer.k_proj", "mixer.v_proj", "mixer.o_proj"]),
        mlp: Mlp::Plain(["mixer.up_proj", "mixer.down_proj"]),
        layer: parts::hybrid_layer,
        ..LLAMA
    },
];
