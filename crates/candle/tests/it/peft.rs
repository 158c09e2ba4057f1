//! The example's model against PEFT, and the folders that are saved for PEFT.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap, ops};
use tightfit_candle::quant::{Code, Scheme};
use tightfit_candle::{LoraConfig, save_adapter};
use tightfit_lora::PeftAdapter;
use tightfit_testkit::{Tensors, assert_close, assert_error, assert_relative, fixture, read_json};

use crate::model::{Llama, Loader};
use crate::{builder, flat};

/// Loads the tiny Llama with one of PEFT's adapters, and that adapter's variables.
fn with_adapter(adapter: &str, scheme: Scheme) -> Result<(Llama, VarMap)> {
    let map = VarMap::new();
    let cpu = &Device::Cpu;
    for (name, tensor) in candle_core::safetensors::load(fixture(adapter).join("adapter_model.safetensors"), cpu)? {
        map.data().lock().unwrap().insert(name, Var::from_tensor(&tensor)?);
    }
    let weights = std::fs::read(fixture("llama/model.safetensors"))?;
    let loader = Loader {
        weights: VarBuilder::from_buffered_safetensors(weights, DType::F32, cpu)?,
        format: scheme.into(),
        adapters: builder(&map).pp("base_model.model"),
        lora: LoraConfig::new(3, 5.0).with_dora(adapter == "llama-dora"),
    };
    let config = serde_json::from_value(read_json(fixture("llama/config.json"))).unwrap();
    let model = Llama::load(config, loader)?;
    Ok((model, map))
}

/// The mean loss over the targets of the fixtures' chats.
fn loss(model: &Llama) -> Result<Tensor> {
    let mut terms = Vec::new();
    for row in read_json(fixture("chats-tokens.json")).as_array().unwrap() {
        let ids: Vec<u32> = serde_json::from_value(row["ids"].clone()).unwrap();
        let log_probabilities = ops::log_softmax(&model.logits(&ids, 0)?, 1)?; // [tokens, vocabulary]
        for (position, &id) in ids.iter().enumerate().skip(1) {
            if row["targets"][position] == true {
                terms.push(log_probabilities.get(position - 1)?.get(id as usize)?);
            }
        }
    }
    Tensor::stack(&terms, 0)?.mean_all()?.neg()
}

#[test]
fn the_examples_model_has_pefts_loss_and_every_gradient() -> Result<()> {
    for (run, adapter) in [("qlora", "llama-adapter"), ("qdora", "llama-dora")] {
        let (model, map) = with_adapter(adapter, Scheme::new(Code::Nf4))?;
        let loss = loss(&model)?;
        let expected = Tensors::open(fixture("llama-expected.safetensors"));
        assert_close("the loss", &flat(&loss), &expected.floats(&format!("{run}.loss")), 1e-5);
        let gradients = loss.backward()?;
        let variables = map.data().lock().unwrap();
        assert_eq!(variables.len(), if run == "qdora" { 42 } else { 28 });
        for (name, variable) in variables.iter() {
            let tensor = name.trim_start_matches("base_model.model.").trim_end_matches(".weight");
            let key = format!("{run}.{tensor}.weight");
            assert_relative(name, &flat(gradients.get(variable).unwrap()), &expected.floats(&key), 1e-4);
        }
    }
    Ok(())
}

#[test]
fn a_saved_folder_has_the_adapters_and_says_how_the_base_was_quantized() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (model, map) = with_adapter("llama-dora", Scheme::new(Code::Nf4).with_double_quant(true))?;
    save_adapter(&folder, "org/tiny", &map, model.projections(), &[])?;
    let saved = PeftAdapter::open(folder.path()).unwrap();
    let original = PeftAdapter::open(&fixture("llama-dora")).unwrap();
    assert_eq!(saved.modules().len(), original.modules().len());
    for module in original.modules() {
        assert_eq!(saved.read(&module.name).unwrap(), original.read(&module.name).unwrap());
    }
    // The Python package's tests export an adapter with this record.
    assert_eq!(read_json(folder.path().join("tightfit.json")), read_json(fixture("stored/candle-record-v2.json")));

    let adapter = folder.path().join("out/adapter");
    std::fs::create_dir(folder.path().join("base"))?;
    save_adapter(&adapter, folder.path().join("base").to_str().unwrap(), &map, model.projections(), &[])?;
    assert_eq!(read_json(adapter.join("tightfit.json"))["base_model"], "./../../base");
    Ok(())
}

#[test]
fn saving_refuses_to_leave_out_a_trained_variable() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (model, map) = with_adapter("llama-adapter", Scheme::new(Code::Nf4))?;
    assert_error(save_adapter(&folder, "", &map, model.projections().skip(1), &[]), &["0.self_attn.q_proj.lora_A"]);
    builder(&map).get(4, "score.weight")?;
    assert_error(save_adapter(&folder, "", &map, model.projections(), &[]), &["`score.weight` is trained"]);
    assert_eq!(folder.path().read_dir()?.count(), 0);
    Ok(())
}
