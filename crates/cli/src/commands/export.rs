use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tightfit_model::{GgufType, GgufWriter};
use tightfit_planner::{Format, Grouping, Job, Quantization, Symmetry, Task};
use tightfit_store::AtomicFile;
use tightfit_trainer::{FineTuned, GgufText, Tokenizer, write_gguf_adapter};

use crate::args::{ExportOptions, Target};
use crate::output::{self, OutputFolder};
use crate::process::Limits;
use crate::subject::Subject;
use crate::terminal::{self, print, shell_word};
use crate::{Refusal, process, report};

pub fn run(options: &ExportOptions, json: bool) -> Result<()> {
    super::in_pool(options.threads.count(), || {
        let subject = Subject::open(&options.model)?;
        let job = subject.job(Task::Export, options.base.quantization(), options.threads.count())?;
        job.validate(&subject.architecture)?;
        let mut export = Export { options, subject, job, json, plan: Value::Null };
        let (lines, mut result) = match options.target() {
            Target::Merged => export.merged()?,
            Target::Gguf => export.gguf()?,
            Target::GgufAdapter => export.gguf_adapter()?,
        };
        result["planned_peak_bytes"] = export.plan["peak_bytes"].clone();
        result["plan"] = export.plan;
        result["peak_rss_bytes"] = process::peak_resident_bytes().into();
        print(if json { result.to_string() } else { lines.join("\n") })
    })
}

struct Export<'a> {
    options: &'a ExportOptions,
    subject: Subject,
    job: Job,
    json: bool,
    /// As JSON, once there is one.
    plan: Value,
}

/// The lines to print, and the same as JSON.
type Outcome = (Vec<String>, Value);

impl Export<'_> {
    fn tokenizer(&self) -> Result<Tokenizer> {
        let prompting = self.subject.record.as_ref().map(|record| record.prompting.clone()).unwrap_or_default();
        let ceiling = super::ceiling(self.options.budget)?;
        self.subject.tokenizer(&prompting, Limits { ceiling: &ceiling, threads: self.job.threads })
    }

    /// The system prompt of training.
    fn system(&self) -> Option<&str> {
        self.subject.record.as_ref()?.fields.system.as_deref()
    }

    /// Runs `write` on the model if that fits, with a way to report each tensor.
    fn with_model(
        &mut self,
        write: impl FnOnce(FineTuned<'_>, &mut dyn FnMut()) -> Result<(), tightfit_trainer::Error>,
    ) -> Result<()> {
        let planned = self.subject.plan(&self.job, &super::ceiling(self.options.budget)?, (None, 0), self.json)?;
        let (architecture, plan) = (planned.checkpoint.architecture(), &planned.plan);
        note!(
            "The base is in {}{}",
            plan.base_format,
            if self.subject.adapter.is_some() { ", with the adapter merged in" } else { "" }
        );
        let bar = terminal::progress_bar("Writing", architecture.tensors().len() as u64, "{pos} of {len} tensors");
        write(FineTuned::new(&planned.checkpoint, plan.job.storage(architecture)?, &planned.adapters), &mut || {
            bar.inc(1)
        })?;
        bar.finish_and_clear();
        self.plan = report::plan_json(&self.subject.name, plan);
        Ok(())
    }

    fn merged(&mut self) -> Result<Outcome> {
        let floats = match self.options.output_type(GgufType::F32) {
            GgufType::F32 => Format::F32,
            GgufType::F16 => Format::F16,
            GgufType::Bf16 => Format::Bf16,
            _ => {
                bail!(Refusal::bad_usage("--dtype q8_0 is for --to gguf. For a merged folder choose f32, f16 or bf16"))
            }
        };
        let out = OutputFolder::claim(&self.options.out, self.options.overwrite, &self.subject.inputs()?)?;
        let tokenizer = self.tokenizer()?;
        let files = tokenizer.amended_files(self.subject.is_chat(&tokenizer), self.system());
        drop(tokenizer);
        self.with_model(|model, progress| model.write_merged(out.path(), floats, &files, progress))?;
        let line = format!("{} is a model in {floats} that transformers and tightfit load", out.path().display());
        Ok((vec![line], json!({"out": out.path().to_string_lossy(), "to": "merged", "commands": []})))
    }

    /// `--out`, or `default` inside it if it is a folder.
    fn file(&self, default: &str) -> Result<PathBuf> {
        let out = &self.options.out;
        let is_folder = out.is_dir() || out.to_string_lossy().ends_with(std::path::is_separator);
        let path = if is_folder { out.join(default) } else { out.clone() };
        output::check_file(&path, self.options.overwrite, &self.subject.inputs()?).map(|()| path)
    }

    fn gguf(&mut self) -> Result<Outcome> {
        if let Some(window) = GgufWriter::check(&self.subject.architecture)? {
            note!(
                "warning: llama.cpp ignores this family's sliding window, so the file's context is that window: {window} tokens"
            );
        }
        let (path, tokenizer) = (self.file("model.gguf")?, self.tokenizer()?);
        let (name, is_chat) =
            (path.file_stem().unwrap_or_default().to_string_lossy(), self.subject.is_chat(&tokenizer));
        let (text, kind) = (GgufText::new(&name, &tokenizer, is_chat)?, self.options.output_type(GgufType::F16));
        drop(tokenizer);
        self.with_model(|model, progress| model.write_gguf(&path, kind, &text, progress))?;

        let mut commands = vec![llama_command(is_chat, &shell_word(&path))];
        let modelfile = write_modelfile(&text, &path)?;
        if let Some(modelfile) = &modelfile {
            let name: String = name
                .to_lowercase()
                .chars()
                .map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' })
                .take(60)
                .collect();
            let name = Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("model");
            commands.push(format!("ollama create {name} -f {} && ollama run {name}", shell_word(modelfile)));
        }
        let lines = [format!("{} is written. Run it with", path.display())]
            .into_iter()
            .chain(commands.iter().map(|line| format!("  {line}")));
        let modelfile = modelfile.as_ref().map(|path| path.to_string_lossy());
        Ok((
            lines.collect(),
            json!({"out": path.to_string_lossy(), "to": "gguf", "modelfile": modelfile, "commands": commands}),
        ))
    }

    fn gguf_adapter(&mut self) -> Result<Outcome> {
        let Self { options, subject, job, .. } = &*self;
        ensure!(
            subject.adapter.is_some(),
            Refusal::bad_usage("there is no adapter to write. Pass --adapter, or for a whole model use --to gguf")
        );
        let (path, kind) = (self.file("adapter.gguf")?, options.output_type(GgufType::F32));
        let is_chat = subject.is_chat(&self.tokenizer()?);
        let adapters = subject.adapters()?;
        if let Some((budget, peak)) =
            options.budget.zip(process::peak_resident_bytes()).filter(|(budget, peak)| peak > budget)
        {
            bail!(Refusal::will_not_fit(format!(
                "it needs {}, and the budget is {}",
                terminal::bytes(peak),
                terminal::bytes(budget)
            )));
        }
        write_gguf_adapter(&subject.architecture, &adapters, &path, kind)?;

        let (base, flags) = (shell_word(&path.with_file_name("base.gguf")), flags(job.quantization));
        let commands = [
            format!("tightfit export {}{flags} --to gguf --out {base}", shell_word(Path::new(&subject.source.name()))),
            llama_command(is_chat, &format!("{base} --lora {}", shell_word(&path))),
        ];
        let lines = [format!("{} is written. It belongs on the base as it was in training:", path.display())];
        let lines = lines.into_iter().chain(commands.iter().map(|line| format!("  {line}"))).collect();
        Ok((lines, json!({"out": path.to_string_lossy(), "to": "gguf-adapter", "commands": commands})))
    }
}

/// The options that ask for this base, each after a space.
fn flags(quantization: Quantization) -> String {
    let block_size = quantization.block_size.map(|grouping| match grouping {
        Grouping::Block(size) => format!(" --block-size {size}"),
        named => format!(" --block-size {named:?}").to_lowercase(),
    });
    let symmetry = quantization.symmetry.map(|symmetry| match symmetry {
        Symmetry::ZeroPoint => " --symmetry zero-point".into(),
        named => format!(" --symmetry {named:?}").to_lowercase(),
    });
    let (quant, plain) = (quantization.quant.map(|quant| format!(" --quant {quant}")), quantization.no_double_quant);
    [quant, block_size, symmetry, plain.then(|| " --no-double-quant".into())].into_iter().flatten().collect()
}

fn llama_command(is_chat: bool, files: &str) -> String {
    match is_chat {
        true => format!("llama-cli -m {files} --jinja --temp 0"),
        false => format!("llama-completion -m {files} --temp 0 -p 'Once upon a time'"),
    }
}

/// Writes `Modelfile` beside the model or, if that is another model's, one named after this one.
fn write_modelfile(text: &GgufText, model: &Path) -> Result<Option<PathBuf>> {
    let (contents, warning) = match text.modelfile(&model.file_name().unwrap_or_default().to_string_lossy()) {
        Ok(made) => made,
        Err(problem) => {
            note!("warning: no Modelfile was written, as {problem}");
            return Ok(None);
        }
    };
    warning.into_iter().for_each(|warning| note!("warning: {warning}"));
    let is_free = |path: &PathBuf| !path.exists() || std::fs::read_to_string(path).is_ok_and(|old| old == contents);
    let mut named = model.as_os_str().to_owned();
    named.push(".Modelfile");
    let path = Some(model.with_file_name("Modelfile")).filter(is_free).unwrap_or(named.into());
    AtomicFile::with_text(&path, &contents)?.commit()?;
    Ok(Some(path))
}
