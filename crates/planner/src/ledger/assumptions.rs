//! What a plan takes for granted, as the settings that make it true.

use tightfit_quant_core::Code;

use super::Case;
use crate::job::ALL_LINEAR;
use crate::{Error, Format, Method, Optimizer, Runtime, Sharding, Task};

fn python(flag: bool) -> &'static str {
    if flag { "True" } else { "False" }
}

impl Case<'_> {
    /// The format of the layers' matrices, in words.
    pub fn base_format(&self) -> Result<String, Error> {
        let (storage, kinds) = (self.job.storage(self.census.outline)?, &self.census.kinds);
        // A model that is stored quantized may have left its first layers in floats.
        let quantized = kinds.iter().find(|kind| kind.spec.stored.scheme().is_some());
        let typical = quantized.or_else(|| kinds.iter().find(|kind| kind.spec.is_projection())).unwrap_or(&kinds[0]);
        let format = storage.format_of(typical.spec);
        Ok(match self.job.runtime {
            Runtime::Mlx if storage.quantization.is_some() => {
                let (bits, group) = self.job.quantization.affine();
                format!("{bits} bits, affine, in groups of {group}")
            }
            _ => format.to_string(),
        })
    }

    pub fn assumptions(&self) -> Result<Vec<String>, Error> {
        Ok(match self.job.runtime {
            Runtime::Pytorch => self.python_settings()?,
            Runtime::Mlx => self.mlx_settings(),
            Runtime::Tightfit if self.job.task == Task::Inference => {
                vec![
                    "The cache is f32, like all of tightfit's arithmetic, and a prompt goes in 256 tokens at a time"
                        .into(),
                ]
            }
            Runtime::Tightfit => Vec::new(),
        })
    }

    fn python_settings(&self) -> Result<Vec<String>, Error> {
        let (job, outline) = (self.job, self.census.outline);
        let dtype = match self.float_format() {
            Format::F32 => "torch.float32",
            Format::F16 => "torch.float16",
            _ => "torch.bfloat16",
        };
        let attention = self.attention().name();
        let mut lines = vec![format!("from_pretrained(dtype={dtype}, attn_implementation=\"{attention}\")")];
        // FSDP flattens a layer's frozen weights into one tensor, so the codes must claim the type of the others.
        let storage = match (self.uses_fsdp(), self.upcasts()) {
            (false, _) => String::new(),
            (true, false) => format!(", bnb_4bit_quant_storage={dtype}"),
            (true, true) => ", bnb_4bit_quant_storage=torch.float32".into(),
        };
        lines.extend(job.storage(outline)?.quantization.map(|scheme| match scheme.code() {
            Code::Int8 => "BitsAndBytesConfig(load_in_8bit=True)".into(),
            code => format!(
                "BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=\"{code}\", bnb_4bit_use_double_quant={}, \
                 bnb_4bit_compute_dtype={dtype}{storage})",
                python(scheme.double_quant())
            ),
        }));
        if job.is_quantized() && self.census.kinds.iter().any(|kind| kind.spec.experts().0 > 1) {
            lines.push("# The experts are quantized too, which needs them to be nn.Linear modules".into());
        }
        if job.task != Task::Train {
            lines.push(format!("torch.inference_mode()  # {} x {} tokens in all", job.batch_size(), job.seq_len));
            return Ok(lines);
        }
        if self.upcasts() {
            let checkpointing = python(job.checkpointing);
            lines.push(format!("prepare_model_for_kbit_training(model, use_gradient_checkpointing={checkpointing})"));
        }
        if job.has_adapters() {
            let targets =
                if job.targets == [ALL_LINEAR] { format!("{ALL_LINEAR:?}") } else { format!("{:?}", job.targets) };
            let all = outline.layers().len();
            let layers = job.layers.map(|last| format!(", layers_to_transform=list(range({}, {all}))", all - last));
            lines.push(format!(
                "LoraConfig(r={}, lora_alpha={}, target_modules={targets}, lora_dropout=0, use_dora={}{}{}{}{})  # f32",
                job.rank,
                job.alpha(),
                python(job.method == Method::Dora),
                layers.unwrap_or_default(),
                if job.rslora { ", use_rslora=True" } else { "" },
                pattern_argument("rank_pattern", &job.rank_pattern),
                pattern_argument("alpha_pattern", &job.alpha_pattern),
            ));
        }
        let rows = job.micro_batch.unwrap_or(1);
        let optimizer = match job.optimizer() {
            Optimizer::Adamw32 => "adamw_torch",
            Optimizer::Adamw8 => "adamw_bnb_8bit",
            Optimizer::Adamw4 => "adamw_torch_4bit",
        };
        let mixed_precision = match self.float_format() {
            // Gradients underflow in f16 unless the loss is scaled, which this turns on.
            Format::F16 if job.has_adapters() => "fp16=True",
            Format::Bf16 if job.is_quantized() => "bf16=True",
            _ => "bf16=False",
        };
        lines.push(format!(
            "TrainingArguments(per_device_train_batch_size={rows}, gradient_accumulation_steps={}, optim=\"{optimizer}\", \
             gradient_checkpointing={}, {mixed_precision})  # rows of {} tokens",
            job.batch_size().div_ceil(rows),
            python(job.checkpointing),
            job.seq_len
        ));
        let wrapper = match job.sharding {
            Sharding::Ddp => "DistributedDataParallel(model)",
            Sharding::Zero1 => "DistributedDataParallel(model), ZeroRedundancyOptimizer(...)",
            Sharding::Zero2 => "FullyShardedDataParallel(sharding_strategy=SHARD_GRAD_OP), wrapping each layer",
            Sharding::Zero3 | Sharding::Fsdp => {
                "FullyShardedDataParallel(sharding_strategy=FULL_SHARD), wrapping each layer"
            }
        };
        lines.extend((job.gpus > 1).then(|| format!("{wrapper}  # {} GPUs, synced after every pass", job.gpus)));
        if self.fsdp_keeps_inputs() {
            lines.push("gradient_checkpointing_kwargs={\"use_reentrant\": True}  # False needs less".into());
        }
        Ok(lines)
    }

    fn mlx_settings(&self) -> Vec<String> {
        let (job, (bits, group)) = (self.job, self.job.quantization.affine());
        let mut lines = Vec::from_iter(
            job.is_quantized().then(|| format!("mlx_lm.convert -q --q-bits {bits} --q-group-size {group}")),
        );
        if job.task == Task::Train {
            lines.push(format!(
                "mlx_lm.lora --fine-tune-type {} --optimizer adamw --num-layers {} --batch-size {} --max-seq-length {}{}",
                if job.method == Method::Qlora { Method::Lora } else { job.method },
                job.layers.unwrap_or(self.census.outline.layers().len()),
                job.micro_batch.unwrap_or(1),
                job.seq_len,
                if job.checkpointing { " --grad-checkpoint" } else { "" }
            ));
        }
        lines
    }
}

fn pattern_argument(name: &str, entries: &[(String, impl std::fmt::Display)]) -> String {
    let entries: Vec<_> = entries.iter().map(|(pattern, value)| format!("{pattern:?}: {value}")).collect();
    if entries.is_empty() { String::new() } else { format!(", {name}={{{}}}", entries.join(", ")) }
}
