//! The models that whole runs are measured on, and the options that each is trained with.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tightfit_planner::{Precision, Streamed, Tactics};

use crate::synthetic::LlamaSizes;

/// One run of `tightfit train`.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub name: &'static str,
    pub flags: &'static str,
    /// Whether it starts from a copy of the model that is stored in NF4.
    pub base_is_quantized: bool,
    /// Whether it runs under the smallest budget that works, and not without one.
    pub has_smallest_budget: bool,
    /// Whether a plan has the tactics that the case is there to measure.
    has_its_tactics: fn(Tactics) -> bool,
}

const fn case(name: &'static str, flags: &'static str) -> Case {
    Case { name, flags, base_is_quantized: false, has_smallest_budget: false, has_its_tactics: |_| true }
}

impl Case {
    pub fn check_tactics(&self, tactics: Tactics) -> Result<()> {
        ensure!(
            (self.has_its_tactics)(tactics),
            "`{}` does not measure what it is for: it ran with {tactics}",
            self.name
        );
        Ok(())
    }

    const fn with_tactics(self, has_its_tactics: fn(Tactics) -> bool) -> Self {
        Self { has_its_tactics, ..self }
    }

    const fn at_smallest_budget(self) -> Self {
        Self { has_smallest_budget: true, ..self }
    }
}

/// The ways to save memory. A case whose name starts with `+` adds one to the case before it.
const TECHNIQUES: &[Case] = &[
    case("full, 32-bit moments", "--method full --optimizer adamw32 --micro-batch 4"),
    case("+ 4-bit moments", "--method full --micro-batch 4"),
    case("+ bf16 weights", "--method full --dtype bf16 --micro-batch 4"),
    case("LoRA on f32, 32-bit moments", "--method lora --dtype f32 --optimizer adamw32 --micro-batch 4"),
    case("+ bf16 base", "--method lora --optimizer adamw32 --micro-batch 4"),
    case("+ INT8 base", "--quant int8 --optimizer adamw32 --micro-batch 4"),
    case("+ NF4 base", "--quant nf4 --optimizer adamw32 --micro-batch 4"),
    case("+ 4-bit moments", "--quant nf4 --micro-batch 4"),
    case("+ streaming", "--quant nf4 --micro-batch 4 --streaming on"),
    case("+ checkpointing", "--quant nf4 --micro-batch 4 --streaming on --checkpointing"),
    case("+ micro-batch 1", "--quant nf4 --micro-batch 1 --streaming on --checkpointing"),
    case("+ the smallest budget", "--quant nf4").at_smallest_budget(),
];

/// The other methods and formats, and jobs whose peak is not in a step.
const VARIANTS: &[Case] = &[
    case("DoRA on f16, 8-bit moments", "--method dora --dtype f16 --optimizer adamw8"),
    case("DoRA on NF4, streamed", "--method dora --quant nf4 --streaming on"),
    case("FP4, f32 scales, rank 64", "--quant fp4 --no-double-quant --rank 64"),
    case("NF4 in f32", "--quant nf4 --precision f32"),
    case("NF4 in int8, evaluation too", "--quant nf4 --precision int8 --eval-precision int8"),
    case("INT4, affine", "--quant int4"),
    case("INT8, zero points, blocks", "--quant int8 --symmetry zero-point --block-size 32 --checkpointing"),
    Case { base_is_quantized: true, ..case("stored in NF4", "--method qlora") },
    case(
        "long evaluation rows",
        "--method lora --layers 1 --targets q_proj,v_proj --eval-data long.jsonl --eval-rows 1",
    ),
    case(
        "tiny rows, blocks of 4",
        "--quant nf4 --block-size 4 --layers 1 --targets o_proj --rank 1 \
         --data tiny.jsonl --eval-data tiny.jsonl --seq-len 12",
    ),
];

/// What a small budget adds, on rows and ranks that are large enough for each to matter.
const LADDER: &[Case] = &[
    case("rows of three slices", "--quant nf4 --precision int8 --data sliced.jsonl --seq-len 1300 --batch-size 1"),
    case(
        "layer by layer, some tapes kept",
        "--quant nf4 --precision int8 --data long.jsonl --batch-size 2 --streaming on",
    )
    .with_tactics(|tactics| tactics.layer_by_layer && tactics.recomputed_layers < 6 && !tactics.inputs_on_disk),
    case("inputs on disk", "--quant nf4 --precision f32 --data long.jsonl --streaming on --checkpointing")
        .with_tactics(|tactics| tactics.inputs_on_disk && !tactics.streamed_adapters),
    case("full, inputs on disk", "--method full --data sliced.jsonl --seq-len 1300 --batch-size 1")
        .at_smallest_budget()
        .with_tactics(|tactics| tactics.inputs_on_disk),
    Case { base_is_quantized: true, ..case("stored in NF4, adapters streamed", "--rank 256 --optimizer adamw32") }
        .at_smallest_budget()
        .with_tactics(|tactics| tactics.streamed_adapters),
    case("DoRA, LoftQ and dropout, adapters streamed", "--method dora --loftq --dropout 0.1 --rank 64")
        .at_smallest_budget()
        .with_tactics(|tactics| tactics.streamed_adapters),
    case("a shared prefix, layer by layer", "--quant nf4 --data shared.jsonl --batch-size 2 --streaming on")
        .with_tactics(|tactics| tactics.layer_by_layer && !tactics.repeats_prefix),
    case("the prefix given up", "--quant nf4 --data shared.jsonl --batch-size 2")
        .at_smallest_budget()
        .with_tactics(|tactics| tactics.repeats_prefix),
];

/// Each way to train the embedding and the head beside adapters.
const TABLES: &[Case] = &[
    case("LoRA on both tables", "--quant nf4 --targets q_proj,embed_tokens,lm_head"),
    case("both tables whole, streamed", "--quant nf4 --modules-to-save embed_tokens,lm_head --streaming on"),
    case("the rows of two tokens", "--quant nf4 --new-tokens w1,w2").at_smallest_budget(),
];

/// Each way in which ranked rows go through the model.
const RANKED: &[Case] = &[
    case("DPO", "--quant nf4 --data pairs.jsonl --eval-data pairs.jsonl"),
    case(
        "ORPO, layer by layer",
        "--objective orpo --data pairs.jsonl --eval-data pairs.jsonl --micro-batch 1 --streaming on",
    )
    .with_tactics(|tactics| tactics.layer_by_layer),
    case("KTO against the bare base", "--objective kto --reference base --data pairs.jsonl --eval-data pairs.jsonl"),
    case("DPO, each side apart", "--quant nf4 --data long-pairs.jsonl --eval-data pairs.jsonl --batch-size 2")
        .at_smallest_budget()
        .with_tactics(|tactics| tactics.repeats_prefix),
];

/// The cases that run only on a CPU that has bf16.
const IN_BF16: &[Case] =
    &[case("NF4 in bf16", "--quant nf4 --precision bf16"), case("full in bf16", "--method full --precision bf16")];

/// The cases that every family runs: each kind of adapter, and full fine-tuning.
const FOR_EVERY_FAMILY: &[Case] = &[
    case(
        "rsLoRA, dropout, ranks by module",
        "--method lora --rslora --dropout 0.1 --rank-pattern (mlp|feed_forward|block_sparse_moe).*=40 --lora-plus 4",
    ),
    case("DoRA with LoftQ and dropout, streamed", "--method dora --loftq --dropout 0.1 --streaming on --checkpointing"),
    case("the smallest budget", "--method qlora --rank 256 --data long.jsonl --batch-size 2")
        .at_smallest_budget()
        .with_tactics(|tactics| tactics.streamed_adapters),
    case("full", "--method full"),
];

/// Each method on a GPU, and each step of its ladder.
const ON_A_GPU: &[Case] = &[
    case("NF4", "--quant nf4 --batch-size 2"),
    case(
        "DoRA on f16 with dropout, 8-bit moments",
        "--method dora --dtype f16 --dropout 0.1 --optimizer adamw8 --batch-size 1",
    ),
    case("LoRA on both tables", "--quant nf4 --targets q_proj,embed_tokens,lm_head --batch-size 1"),
    case("full in bf16 weights", "--method full --dtype bf16 --batch-size 1"),
    case("INT8, streamed and recomputed", "--quant int8 --streaming on --checkpointing --batch-size 1")
        .with_tactics(|tactics| tactics.streamed_to_gpu == Some(Streamed::Everything)),
    Case { base_is_quantized: true, ..case("stored in NF4, the smallest budget", "--data long.jsonl --batch-size 1") }
        .at_smallest_budget()
        .with_tactics(|tactics| tactics.inputs_in_ram),
];

/// A model with random weights, and the cases to run on it.
pub(super) struct Model {
    pub name: String,
    pub config: Value,
    pub cases: Vec<Case>,
    /// Whether to also generate with each adapter, merge each into the model, and quantize the model.
    pub runs_other_commands: bool,
}

impl Model {
    fn new(name: &str, config: Value, cases: &[Case]) -> Self {
        Self { name: name.into(), config, cases: cases.into(), runs_other_commands: false }
    }

    /// Keeps only two cases of a family whose layers are made of the same parts as another's.
    fn abridged(self) -> Self {
        const WITH_OWN_PARTS: [&str; 7] =
            ["llama", "gemma3_text", "gpt2", "qwen3_5_text", "gemma4_text", "lfm2", "qwen3_moe"];
        if WITH_OWN_PARTS.iter().any(|family| self.config["model_type"] == *family) {
            return self;
        }
        let cases = vec![case("NF4", "--quant nf4"), case("streamed", "--streaming on --checkpointing")];
        Self { cases, runs_other_commands: false, ..self }
    }
}

/// The models in the order in which they run. The report's chart is of the last.
pub(super) fn models(quick: bool) -> Vec<Model> {
    let in_bf16 = if Precision::Bf16.is_available() { IN_BF16 } else { &[] };
    let all_cases = [TECHNIQUES, VARIANTS, TABLES, in_bf16].concat();
    let small = LlamaSizes { vocabulary: 4000, hidden: 256, intermediate: 680, layers: 6, heads: 8, kv_heads: 2 };
    let narrow = LlamaSizes { vocabulary: 32000, hidden: 64, intermediate: 170, layers: 1, heads: 2, kv_heads: 2 };
    let mut mostly_embeddings = narrow.untied_config();
    mostly_embeddings["attention_bias"] = true.into();
    let mut models = vec![
        Model::new("a small model", small.tied_config(), &[&all_cases, LADDER, RANKED].concat()),
        Model::new("a model that is mostly embeddings", mostly_embeddings, &all_cases),
    ];
    if quick {
        let tiny = LlamaSizes { vocabulary: 2000, hidden: 128, intermediate: 320, layers: 2, heads: 2, kv_heads: 1 };
        models.extend(families(tiny).into_iter().map(Model::abridged));
        return models;
    }

    let medium = LlamaSizes { vocabulary: 32000, hidden: 768, intermediate: 2048, layers: 4, heads: 6, kv_heads: 2 };
    let wide = LlamaSizes { vocabulary: 32000, hidden: 2048, intermediate: 5632, layers: 6, heads: 32, kv_heads: 4 };
    let smollm2 = LlamaSizes { vocabulary: 49152, hidden: 576, intermediate: 1536, layers: 30, heads: 9, kv_heads: 3 };
    models.extend(families(medium));
    models.extend([
        Model::new("a wide model", wide.tied_config(), VARIANTS),
        Model::new("SmolLM2-135M's shapes, other jobs", smollm2.tied_config(), VARIANTS),
        Model::new("SmolLM2-135M's shapes", smollm2.tied_config(), TECHNIQUES),
    ]);
    models
}

/// The models that run on a GPU. They are small enough for one in software.
pub(super) fn models_for_gpu(quick: bool) -> Vec<Model> {
    let small = LlamaSizes { vocabulary: 4000, hidden: 128, intermediate: 340, layers: 6, heads: 4, kv_heads: 2 };
    let mut models = vec![Model::new("a small model", small.tied_config(), ON_A_GPU)];
    if !quick {
        let medium =
            LlamaSizes { vocabulary: 32000, hidden: 768, intermediate: 2048, layers: 6, heads: 6, kv_heads: 2 };
        models.push(Model::new("a model of width 768", medium.untied_config(), ON_A_GPU));
        let of_families = families(LlamaSizes { hidden: 256, ..small });
        models.extend(of_families.into_iter().map(|model| Model { cases: ON_A_GPU.into(), ..model }));
    }
    models
}

/// A model of each family, all in the same sizes.
fn families(sizes: LlamaSizes) -> Vec<Model> {
    let LlamaSizes { hidden, layers, heads, .. } = sizes;
    let head_size = hidden / heads;
    let in_turn = |layers| Vec::from_iter(["sliding_attention", "full_attention"].into_iter().cycle().take(layers));
    let differences_from_llama = [
        ("llama", json!({})),
        ("mistral", json!({"sliding_window": 48, "tie_word_embeddings": false})),
        ("qwen2", json!({})),
        ("qwen3", json!({})),
        ("gemma3_text", json!({"sliding_window": 48, "sliding_window_pattern": 2})),
        ("gpt2", json!({"n_embd": hidden, "n_layer": layers, "n_head": heads, "num_key_value_heads": null})),
        (
            "qwen3_5_text",
            json!({
                "full_attention_interval": 2, "head_dim": head_size, "linear_num_key_heads": heads, "linear_num_value_heads": 2 * heads,
                "linear_key_head_dim": head_size, "linear_value_head_dim": head_size,
            }),
        ),
        (
            "gemma4_text",
            json!({
                "num_hidden_layers": 4, "layer_types": in_turn(4), "num_kv_shared_layers": 2, "sliding_window": 48, "head_dim": head_size,
                "global_head_dim": 2 * head_size, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": sizes.vocabulary,
            }),
        ),
        ("lfm2", json!({"full_attn_idxs": [1]})),
        ("qwen3_moe", json!({"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": hidden / 2})),
        ("mixtral", json!({"num_local_experts": 3, "num_experts_per_tok": 2})),
        ("phi3", json!({})),
        ("smollm3", json!({"no_rope_layer_interval": 2})),
        ("granite", json!({"residual_multiplier": 0.5, "logits_scaling": 4.0})),
        ("gemma2", json!({"sliding_window": 48, "head_dim": head_size})),
        ("ministral3", json!({"head_dim": head_size})),
        ("olmo2", json!({})),
        ("olmo3", json!({"sliding_window": 48, "layer_types": in_turn(layers)})),
    ];
    let mut models = Vec::new();
    for (family, fields) in differences_from_llama {
        let mut config = sizes.tied_config();
        config["model_type"] = family.into();
        for (field, value) in fields.as_object().expect("the differences are an object") {
            config[field] = value.clone();
        }
        let name = format!("a {family} model of width {hidden}");
        models.push(Model { name, config, cases: FOR_EVERY_FAMILY.into(), runs_other_commands: true });
    }
    models
}
