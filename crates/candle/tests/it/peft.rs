use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap, ops};
use tightfit_candle::LoraConfig;
use tightfit_candle::quant::{Code, Scheme};
use tightfit_testkit::{Tensors, assert_close, assert_relative, fixture, read_json};

use crate::flat;
use crate::model::Llama;

/// The mean loss over the targets of the fixtures' chats.
fn loss(model: &Llama) -> Result<Tensor> {
    let mut terms = Vec::new();
    for row in read_json(fixture("chats-tokens.json")).as_array().unwrap() {
        let ids: Vec<u32> = serde_json::from_value(row["ids"].clone()).unwrap();
        let scores = ops::log_softmax(&model.logits(&ids, 0)?, 1)?;
        for at in (1..ids.len()).filter(|&at| row["targets"][at] == true) {
            terms.push(scores.get(at - 1)?.get(ids[at] as usize)?);
        }
    }
    Tensor::stack(&terms, 0)?.mean_all()?.neg()
}

#[test]
fn the_examples_model_has_pefts_loss_and_every_gradient() -> Result<()> {
    for (run, adapter) in [("qlora", "llama-adapter"), ("qdora", "llama-dora")] {
        let (map, cpu) = (VarMap::new(), &Device::Cpu);
        for (name, tensor) in candle_core::safetensors::load(fixture(adapter).join("adapter_model.safetensors"), cpu)? {
            map.data().lock().unwrap().insert(name, Var::from_tensor(&tensor)?);
        }
        let weights = std::fs::read(fixture("llama/model.safetensors"))?;
        let weights = VarBuilder::from_buffered_safetensors(weights, DType::F32, cpu)?;
        let model = Llama::load(
            serde_json::from_value(read_json(fixture("llama/config.json"))).unwrap(),
            (weights, Scheme::new(Code::Nf4).into()),
            (
                VarBuilder::from_varmap(&map, DType::F32, cpu).pp("base_model.model"),
                LoraConfig::new(3, 5.0).with_dora(run == "qdora"),
            ),
        )?;
        let (loss, expected) = (loss(&model)?, Tensors::open(fixture("llama-expected.safetensors")));
        assert_close("the loss", &flat(&loss), &expected.floats(&format!("{run}.loss")), 1e-5);
        let (gradients, variables) = (loss.backward()?, map.data().lock().unwrap());
        assert_eq!(variables.len(), if run == "qdora" { 42 } else { 28 });
        for (name, variable) in variables.iter() {
            let key =
                format!("{run}.{}.weight", name.trim_start_matches("base_model.model.").trim_end_matches(".weight"));
            assert_relative(name, &flat(gradients.get(variable).unwrap()), &expected.floats(&key), 1e-4);
        }
    }
    Ok(())
}
