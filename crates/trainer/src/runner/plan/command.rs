//! The command that runs a planned job.

use std::path::{Path, PathBuf};

use tightfit_model::internal::{CONFIG_FILE, has_weights, is_gguf};
use tightfit_planner::{Outline, Quant, Verdict};

use super::Forecast;
use crate::options::flags::changed_flags;
use crate::options::{Device, GenerateOptions, PlanOptions, TrainOptions};
use crate::runner::memory::ModelPlan;
use crate::{Error, NamedOptions, SettingValue, shell_word};

/// The command with the user's own options and any that make the job fit, or `None` if no options do.
pub fn command(options: &PlanOptions, model: &Outline, planned: &ModelPlan) -> Result<Option<String>, Error> {
    let plan = &planned.plan;
    let mut options = options.clone();
    options.model = planned.model.clone();
    // Of lists, the plan is for the first values.
    for list in [&mut options.job.rank, &mut options.job.micro_batch, &mut options.job.seq_len] {
        list.truncate(1);
    }
    // `generate` has no method, so the base that a method implies must be named.
    let quant = plan.job.quantization.quant;
    if options.inference && !model.is_quantized() && quant != Some(Quant::None) {
        options.job.base.quant.quant = quant;
    }
    if plan.verdict == Verdict::WontFit {
        let Some(remedy) = planned.fitting_remedy() else { return Ok(None) };
        for setting in remedy.settings() {
            // `generate` has no flag that would keep it to a shorter context.
            if options.inference && setting.name == "seq_len" {
                return Ok(None);
            }
            let value = setting.value.map_or(SettingValue::Bool(true), |text| SettingValue::Text(text.into()));
            options.set(setting.name, &value)?;
        }
        if options.model != planned.model {
            options.revision = None;
        }
    }

    let name = shell_word(name_to_run(&options.model));
    let own_device = options.device.as_deref().and_then(|name| name.parse().ok());
    let device = own_device.unwrap_or(if plan.job.on_gpu { Device::Gpu } else { Device::Cpu });
    let (verb, flags) = if options.inference {
        ("generate", generating(options, device))
    } else {
        ("train", training(options, device))
    };
    Ok(Some(format!("tightfit {verb} {name} {}", flags.join(" "))))
}

fn training(planned: PlanOptions, device: Device) -> Vec<String> {
    let mut options = TrainOptions::new("", Forecast::DATA_FILE, unused_path("out", ""));
    options.revision = planned.revision;
    options.device = device;
    options.job = planned.job;
    changed_flags(options)
}

/// The context has no flag, as `generate` takes what its prompts and answers need.
fn generating(planned: PlanOptions, device: Device) -> Vec<String> {
    let job = planned.job;
    let batch_size = job.batch_size.or(job.micro_batch.first().copied());
    let mut options = GenerateOptions { batch_size, ..GenerateOptions::default() };
    // Only the rows of a file are answered several at a time.
    if batch_size.is_some() {
        options.data = vec![Forecast::DATA_FILE.into()];
        options.out = Some(unused_path("answers", ".jsonl"));
    } else {
        options.prompt = Some("Hello".into());
    }
    options.model.revision = planned.revision;
    options.run.device = device;
    options.run.base = job.base;
    options.run.resources = job.resources;
    changed_flags(options)
}

/// A name that nothing in the working folder has, since the command would refuse to replace it.
fn unused_path(stem: &str, ending: &str) -> PathBuf {
    let mut path = PathBuf::from(format!("{stem}{ending}"));
    let mut number = 1;
    while path.exists() {
        number += 1;
        path = format!("{stem}-{number}{ending}").into();
    }
    path
}

/// What the other commands call the model that `plan` knows as `name`.
fn name_to_run(name: &str) -> String {
    let path = Path::new(name);
    if !path.exists() {
        return hub_id(name).unwrap_or(Forecast::ANY_MODEL.into());
    }
    if is_gguf(path) {
        return if name.starts_with('-') { format!("./{name}") } else { name.into() };
    }
    let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
    let is_part_of_folder = path.is_dir() || path.ends_with(CONFIG_FILE);
    if !is_part_of_folder || !has_weights(folder) {
        return Forecast::ANY_MODEL.into();
    }
    let folder = folder.display().to_string();
    // A name that starts with a dash would be taken for a flag.
    if folder.is_empty() || folder.starts_with('-') { format!("./{folder}") } else { folder }
}

/// The hub id for an id or a built-in name. A size has none.
pub fn hub_id(name: &str) -> Option<String> {
    if name.contains(['/', ':']) {
        return Some(name.into());
    }
    let (id, _) = Outline::built_in_config(name)?;
    let (owner, repository) = id.split_once('/')?;
    let typed = name.to_lowercase();
    if id.to_lowercase().contains(&typed) {
        return Some(id.into());
    }
    // A built-in model also stands for its other versions, such as `-Instruct`. Only a whole name tells their id.
    typed.starts_with(&repository.to_lowercase()).then(|| format!("{owner}/{name}"))
}
