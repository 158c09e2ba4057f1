//! What a plan for another runtime assumes, written as the Python or the commands that make it true.

use std::fmt::Display;

use tightfit_quant_core::{Code, Scheme};

use super::setup::Setup;
use crate::job::ALL_LINEAR;
use crate::quantization::MlxFormat;
use crate::scenario::Scenario;
use crate::{Error, Format, Method, Optimizer, Sharding, Task};

/// The calls to transformers, PEFT and PyTorch that the plan is for, one a line.
pub(crate) fn pytorch_settings(scenario: &Scenario<'_>) -> Result<Vec<String>, Error> {
    let setup = &Setup::new(scenario);
    let job = setup.job;
    let dtype = torch_dtype(setup.float_format);
    let mut lines = vec![format!("from_pretrained(dtype={dtype}, attn_implementation=\"{}\")", setup.attention)];
    if let Some(scheme) = scenario.storage()?.quantization {
        lines.push(bitsandbytes_config(setup, scheme));
    }
    let has_experts = setup.model.specs().any(|spec| spec.experts().0 > 1);
    if job.is_quantized() && has_experts {
        lines.push("# The experts are quantized too, which needs them to be nn.Linear modules".into());
    }
    if job.task != Task::Train {
        lines.push(format!("torch.inference_mode()  # {} x {} tokens in all", job.batch_size(), job.seq_len));
        return Ok(lines);
    }

    if setup.upcasts() {
        let checkpointing = python_bool(job.checkpointing);
        lines.push(format!("prepare_model_for_kbit_training(model, use_gradient_checkpointing={checkpointing})"));
    }
    if job.has_adapters() {
        lines.push(lora_config(setup));
    }
    lines.push(training_arguments(setup));
    if job.gpus > 1 {
        lines.push(format!("{}  # {} GPUs, synced after every pass", model_wrapper(job.sharding), job.gpus));
    }
    if setup.fsdp_keeps_inputs() {
        lines.push("gradient_checkpointing_kwargs={\"use_reentrant\": True}  # False needs less".into());
    }
    Ok(lines)
}

fn bitsandbytes_config(setup: &Setup<'_>, scheme: Scheme) -> String {
    if scheme.code() == Code::Int8 {
        return "BitsAndBytesConfig(load_in_8bit=True)".into();
    }
    let mut arguments = vec![
        "load_in_4bit=True".into(),
        format!("bnb_4bit_quant_type=\"{}\"", scheme.code()),
        format!("bnb_4bit_use_double_quant={}", python_bool(scheme.double_quant())),
        format!("bnb_4bit_compute_dtype={}", torch_dtype(setup.float_format)),
    ];
    if setup.uses_fsdp() {
        // FSDP flattens a layer's frozen weights into one tensor, so the codes must claim the type of the others.
        let others = if setup.upcasts() { Format::F32 } else { setup.float_format };
        arguments.push(format!("bnb_4bit_quant_storage={}", torch_dtype(others)));
    }
    format!("BitsAndBytesConfig({})", arguments.join(", "))
}

fn lora_config(setup: &Setup<'_>) -> String {
    let job = setup.job;
    // PEFT takes `all-linear` as a string, and anything else as a list.
    let targets = if job.targets == [ALL_LINEAR] { format!("{ALL_LINEAR:?}") } else { format!("{:?}", job.targets) };
    let mut arguments = vec![
        format!("r={}", job.rank),
        format!("lora_alpha={}", job.alpha()),
        format!("target_modules={targets}"),
        "lora_dropout=0".into(),
        format!("use_dora={}", python_bool(job.method == Method::Dora)),
    ];
    if let Some(adapted_layers) = job.layers {
        let all_layers = setup.model.outline.layers().len();
        arguments.push(format!("layers_to_transform=list(range({}, {all_layers}))", all_layers - adapted_layers));
    }
    if job.rslora {
        arguments.push("use_rslora=True".into());
    }
    if !job.rank_pattern.is_empty() {
        arguments.push(format!("rank_pattern={}", python_dict(&job.rank_pattern)));
    }
    if !job.alpha_pattern.is_empty() {
        arguments.push(format!("alpha_pattern={}", python_dict(&job.alpha_pattern)));
    }
    format!("LoraConfig({})  # f32", arguments.join(", "))
}

fn training_arguments(setup: &Setup<'_>) -> String {
    let job = setup.job;
    let micro_batch = job.micro_batch.unwrap_or(1);
    let optimizer = match job.optimizer() {
        Optimizer::Adamw32 => "adamw_torch",
        Optimizer::Adamw8 => "adamw_bnb_8bit",
        Optimizer::Adamw4 => "adamw_torch_4bit",
    };
    let mixed_precision = match setup.float_format {
        // Gradients underflow in f16 unless the loss is scaled, which this turns on.
        Format::F16 if job.has_adapters() => "fp16=True",
        Format::Bf16 if job.is_quantized() => "bf16=True",
        _ => "bf16=False",
    };
    let arguments = [
        format!("per_device_train_batch_size={micro_batch}"),
        format!("gradient_accumulation_steps={}", job.batch_size().div_ceil(micro_batch)),
        format!("optim=\"{optimizer}\""),
        format!("gradient_checkpointing={}", python_bool(job.checkpointing)),
        mixed_precision.into(),
    ];
    format!("TrainingArguments({})  # rows of {} tokens", arguments.join(", "), job.seq_len)
}

fn model_wrapper(sharding: Sharding) -> &'static str {
    match sharding {
        Sharding::Ddp => "DistributedDataParallel(model)",
        Sharding::Zero1 => "DistributedDataParallel(model), ZeroRedundancyOptimizer(...)",
        Sharding::Zero2 => "FullyShardedDataParallel(sharding_strategy=SHARD_GRAD_OP), wrapping each layer",
        Sharding::Zero3 | Sharding::Fsdp => {
            "FullyShardedDataParallel(sharding_strategy=FULL_SHARD), wrapping each layer"
        }
    }
}

fn torch_dtype(format: Format) -> &'static str {
    match format {
        Format::F32 => "torch.float32",
        Format::F16 => "torch.float16",
        _ => "torch.bfloat16",
    }
}

fn python_bool(value: bool) -> &'static str {
    if value { "True" } else { "False" }
}

fn python_dict(entries: &[(String, impl Display)]) -> String {
    let entries: Vec<_> = entries.iter().map(|(key, value)| format!("{key:?}: {value}")).collect();
    format!("{{{}}}", entries.join(", "))
}

/// The commands of mlx-lm that the plan is for, one a line.
pub(crate) fn mlx_settings(scenario: &Scenario<'_>) -> Vec<String> {
    let job = scenario.job;
    let mut lines = Vec::new();
    if job.is_quantized() {
        let MlxFormat { bits, group_size } = job.quantization.mlx_format();
        lines.push(format!("mlx_lm.convert -q --q-bits {bits} --q-group-size {group_size}"));
    }
    if job.task == Task::Train {
        // mlx-lm calls it LoRA on any base.
        let method = if job.method == Method::Qlora { Method::Lora } else { job.method };
        let layers = job.layers.unwrap_or(scenario.model.outline.layers().len());
        let mut command = format!("mlx_lm.lora --fine-tune-type {method} --optimizer adamw --num-layers {layers}");
        command += &format!(" --batch-size {} --max-seq-length {}", job.micro_batch.unwrap_or(1), job.seq_len);
        if job.checkpointing {
            command += " --grad-checkpoint";
        }
        lines.push(command);
    }
    lines
}
