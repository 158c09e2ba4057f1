"""Tiny random models of every family that tightfit runs, with the settings that each can get wrong."""

import copy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 200.0, "factor": 4.0, "original_max_position_embeddings": 64}

# Each name's `model_type` and settings.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", SIZES | {"hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {"hidden_size": 30, "intermediate_size": 50, "num_attention_heads": 3, "num_key_value_heads": 1}
        | {"head_dim": 20, "attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    ),
    "mistral": ("mistral", SIZES | {"sliding_window": 7}),
    "qwen2": (
        "qwen2",
        SIZES
        | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "tie_word_embeddings": True}
        | {"rope_parameters": YARN, "max_position_embeddings": 256},
    ),
    "qwen3": ("qwen3", SIZES | {"head_dim": 10, "attention_bias": True, "tie_word_embeddings": True}),
    "gemma3": (
        "gemma3_text",
        SIZES
        | {"head_dim": 8, "query_pre_attn_scalar": 12, "sliding_window": 5}
        | {"layer_types": ["sliding_attention", "full_attention"]}
        | {"rope_theta": 3000.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "gpt2": ("gpt2", {"n_embd": 64, "n_inner": 64, "n_head": 4, "n_positions": 100}),
}

FOUR_LAYERS = {"num_hidden_layers": 4, "hidden_size": 16, "intermediate_size": 20, "rms_norm_eps": 1e-3}
NARROW = FOUR_LAYERS | {"num_attention_heads": 2, "num_key_value_heads": 1}
MINISTRAL3 = NARROW | {
    "head_dim": 12,
    "max_position_embeddings": 256,
    "rope_parameters": YARN
    | {"original_max_position_embeddings": 16, "factor": 16.0, "llama_4_scaling_beta": 0.4}
    | {"mscale": 1.0, "mscale_all_dim": 0.6},
}
GEMMA3 = NARROW | {"head_dim": 6, "query_pre_attn_scalar": 9, "sliding_window": 6, "sliding_window_pattern": 2}
QWEN3_5 = NARROW | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.75}
    | {"mrope_section": [2, 2, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 3,
    "linear_conv_kernel_dim": 3,
}
GEMMA4: dict[str, Any] = NARROW | {
    "head_dim": 6,
    "global_head_dim": 12,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 80.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 900.0},
    },
}
ENCODER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
IMAGES = {"image_size": 4, "patch_size": 2}

# These have four layers, and no setting that changes the maths is at its default.
FOUR_LAYER_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5 | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_5": (
        "qwen3_5",
        {
            "text_config": QWEN3_5 | {"layer_types": None, "full_attention_interval": 2, "linear_value_head_dim": 5},
            "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
            | {"out_hidden_size": 16, "num_position_embeddings": 4},
        },
    ),
    "gemma3-images": ("gemma3", {"text_config": GEMMA3, "vision_config": ENCODER | IMAGES, "mm_tokens_per_image": 4}),
    "mistral3": (
        "mistral3",
        {
            "text_config": MINISTRAL3 | {"model_type": "ministral3"},
            "vision_config": ENCODER | IMAGES | {"model_type": "pixtral", "head_dim": 8},
            "tie_word_embeddings": False,
        },
    ),
    "gemma4_text": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [*GEMMA4["layer_types"], "full_attention"], "num_kv_shared_layers": 3}
        | {"hidden_size_per_layer_input": 4, "use_double_wide_mlp": True, "final_logit_softcapping": 1.2},
    ),
    "gemma4": (
        "gemma4",
        {
            "text_config": GEMMA4
            | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
            | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
            "vision_config": ENCODER
            | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
        },
    ),
    "gemma4_unified": (
        "gemma4_unified",
        {
            "text_config": GEMMA4 | {"final_logit_softcapping": 1.4, "num_kv_shared_layers": 2},
            "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        },
    ),
    "phi3": (
        "phi3",
        NARROW
        | {"max_position_embeddings": 512, "original_max_position_embeddings": 128, "sliding_window": 11}
        | {
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 90.0, "partial_rotary_factor": 0.75}
            | {"short_factor": [1.1, 1.7, 2.5], "long_factor": [2.0, 5.0, 9.0]}
        },
    ),
    "lfm2": (
        "lfm2",
        NARROW
        | {"norm_eps": 1e-3, "full_attn_idxs": [1, 2], "conv_L_cache": 5, "rope_theta": 700.0}
        | {"intermediate_size": 25, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 6},
    ),
    "smollm3": (
        "smollm3",
        NARROW | {"no_rope_layer_interval": 3, "use_sliding_window": True, "sliding_window": 7, "rope_theta": 150.0},
    ),
    "granite": (
        "granite",
        NARROW
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.6, "residual_multiplier": 0.7, "logits_scaling": 1.6}
        | {"attention_bias": True, "mlp_bias": True, "rope_theta": 800.0},
    ),
    "gemma2": (
        "gemma2",
        NARROW
        | {"head_dim": 6, "query_pre_attn_scalar": 3, "sliding_window": 5, "rope_theta": 400.0}
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 1.2},
    ),
    "ministral3": ("ministral3", MINISTRAL3 | {"sliding_window": 19}),
    "olmo2": ("olmo2", NARROW | {"attention_bias": True, "rope_theta": 600.0}),
    "olmo3": (
        "olmo3",
        NARROW
        | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"max_position_embeddings": 256}
        | {
            "rope_parameters": {
                "full_attention": YARN | {"attention_factor": 1.3},
                "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
            }
        },
    ),
    "qwen3_moe": (
        "qwen3_moe",
        NARROW
        | {"head_dim": 6, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
        | {"mlp_only_layers": [1], "norm_topk_prob": False, "rope_theta": 250.0},
    ),
    "mixtral": (
        "mixtral",
        NARROW | {"num_local_experts": 4, "num_experts_per_tok": 3, "intermediate_size": 7, "sliding_window": 9},
    ),
}
MIXTURES = ("qwen3_moe", "mixtral")

# One DeltaNet layer whose states fill more than one of the CPU's strips, and none of them evenly.
WIDE_DELTA_NET = QWEN3_5 | {
    "num_hidden_layers": 1,
    "layer_types": ["linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 70,
    "linear_value_head_dim": 131,
    "use_cache": False,
    "tie_word_embeddings": True,
}

# `MODELS` have two layers, which both fit in the buffers that streaming holds. This one's do not. Its head is
# not tied, so that both tables are streamed.
DEEP_MODEL_TYPE = "gemma3_text"
DEEP_SETTINGS = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "query_pre_attn_scalar": 10,
    "rope_theta": 2000.0,
    "rope_local_base_freq": 40.0,
    "tie_word_embeddings": False,
}


def randomize(model: Any, part: str, mean: float, deviation: float) -> None:
    """Draws new values for the parameters that have `part` in their names."""
    for name, weights in model.named_parameters():
        if part in name:
            weights.data.normal_(mean, deviation)


def model_class(model_type: str) -> Any:
    """The class that loads a family's checkpoints for text. Mistral 3 has none that is only for text."""
    return AutoModelForImageTextToText if model_type == "mistral3" else AutoModelForCausalLM


def exact_kernels(model_type: str) -> dict[str, str]:
    """The options for loading a family whose default kernels will not do."""
    if model_type == "gemma2":
        # The default leaves out the cap on attention's scores.
        return {"attn_implementation": "eager"}
    # The default cannot take experts of odd sizes.
    return {"experts_implementation": "eager"} if model_type in MIXTURES else {}


def make(model_type: str, settings: dict[str, Any], tokens: dict[str, Any]) -> Any:
    """A model whose norms and biases are away from their starting values. `tokens` are the vocabulary's settings."""
    torch.manual_seed(0)
    common = {"num_hidden_layers": 2, "initializer_range": 0.15}
    settings = copy.deepcopy(settings)
    if model_type.startswith("gemma4"):
        tokens = tokens | {"pad_token_id": 2}
    if model_type in ("gemma4", "gemma4_text"):
        tokens = tokens | {"vocab_size_per_layer_input": tokens["vocab_size"]}
    has_encoder = "text_config" in settings
    if has_encoder:
        settings["text_config"] = common | settings["text_config"] | tokens
        config = AutoConfig.for_model(model_type, initializer_range=0.15, **settings)
    else:
        config = AutoConfig.for_model(model_type, **common | settings | tokens)
    model = (AutoModelForImageTextToText if has_encoder else AutoModelForCausalLM).from_config(config)
    norm_name = "ln_" if model_type == "gpt2" else "norm"
    # These families' norms multiply by one plus their weight.
    norm_mean = 0.0 if model_type.startswith(("gemma2", "gemma3", "qwen3_5")) else 1.0
    randomize(model, norm_name, norm_mean, 0.2)
    randomize(model, "bias", 0.0, 0.2)
    randomize(model, "linear_attn.norm", 1.0, 0.2)
    # Some heads then remember for many tokens, and others for hardly one.
    randomize(model, "A_log", -1.0, 1.5)
    randomize(model, ".conv", 0.0, 0.4)
    for name, scalar in model.named_buffers():
        if name.endswith("layer_scalar"):
            scalar.uniform_(0.6, 1.3)
    return model
