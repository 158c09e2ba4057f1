//! The ways to describe a model, and what a plan makes of each.

use serde_json::json;
use tightfit_planner::{Ceiling, Component, Job, Method, Outline, Planner};
use tightfit_testkit::{Tensors, assert_error, fixture, read_json};

use crate::plan_of;

#[test]
fn every_built_in_model_counts_as_in_transformers_and_peft() {
    let counts = read_json(fixture("parameter-counts.json"));
    for id in Outline::built_in_ids() {
        let plan = plan_of(id, &json!({}), usize::MAX).unwrap();
        assert_eq!(counts[id]["params"], plan.params, "{id}");
        if !counts[id]["lora_r16"].is_null() {
            assert_eq!(counts[id]["lora_r16"], plan.trainable_params, "{id}");
        }
    }
}

#[test]
fn an_image_encoder_has_a_pooling_head_unless_the_config_says_otherwise() {
    let mut config = Outline::built_in_config("gemma-3-27b-it").unwrap().1;
    config["vision_config"].as_object_mut().unwrap().remove("vision_use_head");
    // As transformers counts this config.
    assert_eq!(Outline::from_config(&config, "config.json".as_ref()).unwrap().parameters(), 27_447_644_992);
}

#[test]
fn a_tuned_model_has_its_bases_shapes_but_another_owners_does_not() {
    let params = |id| Outline::built_in(id).map(|model| model.parameters());
    assert_eq!(params("meta-llama/Llama-3.1-8B-Instruct"), Some(8_030_261_248));
    assert_eq!(params("someone/Llama-3.1-8B"), None);
}

#[test]
fn an_unknown_family_is_refused_with_a_pointer_to_a_size() {
    let config = json!({"model_type": "novel", "hidden_size": 64});
    assert_error(Outline::from_config(config.as_object().unwrap(), "config.json".as_ref()), &["novel", "7B"]);
}

#[test]
fn a_config_alone_knows_which_modules_were_left_in_floats() {
    let weights = |model: &Outline| {
        let plan = Planner::new(model, Ceiling::budget(usize::MAX)).plan(&Job::default()).unwrap();
        plan.components.get(Component::Weights)
    };
    let folder = fixture("llama-mixed");
    assert_eq!(
        weights(&Outline::read(&folder.join("config.json")).unwrap()),
        weights(&Outline::open(&folder).unwrap())
    );

    let floats = |id: &str, skipped: &str| {
        let mut config = Outline::built_in_config(id).unwrap().1;
        let quantization = json!({"load_in_4bit": true, "llm_int8_skip_modules": [skipped]});
        config.insert("quantization_config".into(), quantization);
        let model = Outline::from_config(&config, "config.json".as_ref()).unwrap();
        let in_layers = model.tensors().iter().filter(|spec| spec.is_projection() && spec.layer().is_some());
        in_layers.filter(|spec| spec.stored.scheme().is_none()).count()
    };
    let cases = [
        ("lm_head", 0),
        ("down_proj", 16),
        ("mlp", 3 * 16),
        ("mlp.gate", 0),
        ("model.layers.1", 7),
        ("model.layers.1.mlp", 3),
        (r"model\.layers\.1\d\.self_attn", 4 * 6),
    ];
    for (skipped, count) in cases {
        assert_eq!(floats("Llama-3.2-1B", skipped), count, "{skipped}");
    }
    assert_eq!(floats("gemma-3-27b-it", "language_model.model.layers.2.mlp"), 3);
}

#[test]
fn a_plan_for_tightfit_says_when_it_cannot_run_the_model() {
    let cannot_run = |model, runtime| plan_of(model, &json!({"runtime": runtime}), usize::MAX).unwrap().cannot_run;
    assert!(cannot_run("gpt-oss-20b", "tightfit").unwrap().contains("gpt_oss"));
    assert_eq!([cannot_run("gpt-oss-20b", "pytorch"), cannot_run("Llama-3.2-1B", "tightfit")], [None, None]);
}

#[test]
fn a_bare_size_is_met_and_marked_approximate() {
    for (size, params) in [("1M", 1e6), ("135m", 135e6), ("1.5B", 1.5e9), ("7B", 7e9), ("405B", 405e9), ("2T", 2e12)] {
        let plan = plan_of(size, &json!({}), usize::MAX).unwrap();
        assert!((plan.params as f64 / params - 1.0).abs() < 0.01 && plan.approximate, "{size}: {}", plan.params);
    }
    let inference = |model| plan_of(model, &json!({"task": "inference", "seq_len": 32768}), usize::MAX).unwrap();
    let [typical, real] =
        ["70B", "Llama-3.1-70B"].map(|model| inference(model).components.get(Component::KvCache) as f64);
    assert!((typical / real - 1.0).abs() < 0.1, "{typical} against {real}");
    for absurd in ["0B", "1e30B", "params:1e30", "params:0", "99999999x8x8", "4x0", "4294967296x4294967296"] {
        assert!(Outline::parse(absurd).is_err(), "{absurd}");
    }
}

#[test]
fn a_list_of_shapes_has_its_own_arithmetic() {
    let plan = plan_of("2x256x128,64x256", &json!({"method": "lora", "rank": 4}), usize::MAX).unwrap();
    assert_eq!(plan.params, 2 * 256 * 128 + 64 * 256);
    assert_eq!(plan.trainable_params, 4 * (2 * 384 + 320));
    assert_eq!(plan.components.get(Component::Weights), 4 * plan.params);
}

#[test]
fn other_networks_are_planned_from_a_count_or_a_header_and_say_what_is_left_out() {
    let plan = plan_of("params:1.7M", &json!({"runtime": "pytorch"}), usize::MAX).unwrap();
    assert_eq!(plan.job.method, Method::Full);
    assert_eq!(plan.components.get(Component::Optimizer), 8 * 1_700_000);
    assert!(plan.notes[0].contains("activations"));
    assert_error(plan_of("params:1.7M", &json!({"method": "lora"}), 0), &["`method`", "shapes"]);

    let path = fixture("llama/model.safetensors");
    let model = Outline::from_header(&path).unwrap();
    let file = Tensors::open(&path);
    let plan = Planner::new(&model, Ceiling::budget(1 << 30)).plan(&Job::default()).unwrap();
    assert_eq!(plan.params, file.names().iter().map(|name| file.floats(name).len()).sum::<usize>());
    assert!(plan.approximate && plan.notes[0].contains("left out"));
}

#[test]
fn the_cache_follows_grouped_sliding_and_latent_attention() {
    let cases = [
        ("Llama-2-7b", 2 * 32 * 4096 * 8192),
        ("Llama-3.1-8B", 2 * 32 * 1024 * 8192),
        ("Mistral-7B-v0.1", 2 * 32 * 1024 * 4096),
        ("gemma-3-1b-it", 2 * 256 * (4 * 8192 + 22 * 512)),
        ("DeepSeek-V2-Lite", 27 * (512 + 64) * 8192),
    ];
    for (model, values) in cases {
        for (runtime, bytes) in [("pytorch", 2), ("tightfit", 4)] {
            let job = json!({"runtime": runtime, "task": "inference", "seq_len": 8192, "batch_size": 3});
            let plan = plan_of(model, &job, usize::MAX).unwrap();
            assert_eq!(plan.components.get(Component::KvCache), 3 * bytes * values, "{model}");
            assert_eq!(plan.trainable_params, 0);
        }
    }
}
