"""Tiny random models of every family that tightfit runs, with the settings that each can get wrong."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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

# The models above have two layers, which both fit in the buffers that streaming holds. This one's do not. Its head is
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


def make(model_type: str, settings: dict[str, Any]) -> Any:
    """A model whose norms and biases are away from their starting values."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{"num_hidden_layers": 2, "initializer_range": 0.15} | settings)
    model = AutoModelForCausalLM.from_config(config)
    norm_name = "ln_" if model_type == "gpt2" else "norm"
    # Gemma's norms multiply by one plus their weight.
    norm_mean = 0.0 if model_type == "gemma3_text" else 1.0
    randomize(model, norm_name, norm_mean, 0.2)
    randomize(model, "bias", 0.0, 0.2)
    return model
