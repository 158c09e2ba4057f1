//! `export`: a merged folder, a GGUF file, or a GGUF adapter.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tightfit_lora::{PeftAdapter, PeftModule};
use tightfit_model::{GgufType, GgufWriter};
use tightfit_planner::{Ceiling, Format, Grouping, Job, Quantization, Symmetry, Task};
use tightfit_store::AtomicFile;
use tightfit_trainer::{FineTuned, GgufText, Tokenizer, write_gguf_adapter};
use tightfit_transformer::Adapters;

use crate::args::{ExportOptions, Target};
use crate::base_check::require_same_base;
use crate::inputs::is_same_file;
use crate::output::{self, OutputFolder};
use crate::process::Limits;
use crate::subject::Subject;
use crate::terminal::{self, counted, print, shell_word};
use crate::{Refusal, process, report};

/// Beside an adapter's own matrices: the code that first runs to write them, and what a reading of the memory misses.
const ADAPTER_EXPORT_BYTES: usize = 4 << 20;
/// A matrix is rounded up to whole pages.
const PAGE_BYTES: usize = 4 << 10;

pub fn run(options: &ExportOptions, json: bool) -> Result<()> {
    ensure!(
        matches!(options.target(), Target::Gguf) || !(options.no_merge || options.no_modelfile),
        Refusal::bad_usage("--no-merge and --no-modelfile are for --to gguf")
    );
    super::in_pool(options.threads.count(), || {
        let subject = Subject::open(&options.model)?;
        let job = subject.job(Task::Export, options.base.quantization(), options.threads.count())?;
        job.validate(&subject.architecture)?;
        let export = Export { options, subject, job, ceiling: super::ceiling(options.budget)?, json };
        let (lines, mut result) = match options.target() {
            Target::Merged => export.merged()?,
            Target::Gguf => export.gguf()?,
            Target::GgufAdapter => export.gguf_adapter()?,
        };
        result["peak_rss_bytes"] = process::peak_resident_bytes().into();
        print(if json { result.to_string() } else { lines.join("\n") })
    })
}

struct Export<'a> {
    options: &'a ExportOptions,
    subject: Subject,
    job: Job,
    ceiling: Ceiling,
    json: bool,
}

/// The lines to print, and the same as JSON.
type Outcome = (Vec<String>, Value);

impl Export<'_> {
    /// The system prompt that is given, or else that of training.
    fn system(&self) -> Option<&str> {
        self.options.system.as_deref().or_else(|| self.subject.record.as_ref()?.fields.system.as_deref())
    }

    /// The tokenizer with the prompt of training, and whether that is a conversation.
    fn tokenizer(&self) -> Result<(Tokenizer, bool)> {
        let prompting = self.options.prompting.prompting(self.subject.record.as_ref());
        let limits = Limits { ceiling: &self.ceiling, threads: self.job.threads };
        let tokenizer = self.subject.tokenizer(&prompting, limits)?.for_export(self.system())?;
        let is_chat = self.system().is_some() || self.subject.is_chat(&tokenizer);
        Ok((tokenizer, is_chat))
    }

    /// Runs `write` on the model if that fits, with a way to report each tensor. Returns the plan as JSON.
    fn with_model(
        &self,
        write: impl FnOnce(
            FineTuned<'_>,
            &mut dyn FnMut() -> Result<(), tightfit_trainer::Error>,
        ) -> Result<(), tightfit_trainer::Error>,
    ) -> Result<Value> {
        let mut planned = self.subject.plan(&self.job, &self.ceiling, (None, 0), self.json)?;
        let architecture = planned.checkpoint.architecture();
        let merges = self.subject.adapter.is_some() && !self.options.no_merge;
        if !merges {
            planned.adapters = Adapters::new(architecture);
        }
        note!(
            "The base is in {}{}",
            planned.plan.base_format,
            if merges { ", with the adapter merged in" } else { "" }
        );
        let bar = terminal::progress_bar("Writing", architecture.tensors().len() as u64, "{pos} of {len} tensors");
        let storage = planned.plan.job.storage(architecture)?;
        write(FineTuned::new(&planned.checkpoint, storage, &planned.adapters), &mut || {
            bar.inc(1);
            Ok(())
        })?;
        bar.finish_and_clear();
        Ok(report::plan_json(&self.subject.name, &planned.plan))
    }

    fn merged(&self) -> Result<Outcome> {
        let floats = match self.options.output_type(GgufType::F32) {
            GgufType::F32 => Format::F32,
            GgufType::F16 => Format::F16,
            GgufType::Bf16 => Format::Bf16,
            _ => {
                bail!(Refusal::bad_usage("--dtype q8_0 is for --to gguf. For a merged folder choose f32, f16 or bf16"))
            }
        };
        let out = OutputFolder::claim(&self.options.out, self.options.overwrite, &self.subject.inputs()?)?;
        let (tokenizer, is_chat) = self.tokenizer()?;
        let files = tokenizer.amended_files(is_chat, self.system());
        drop(tokenizer);
        let plan = self.with_model(|model, progress| model.write_merged(out.path(), floats, &files, progress))?;
        let line = format!("{} is a model in {floats} that transformers and tightfit load", out.path().display());
        let result = json!({
            "out": out.path().to_string_lossy(), "to": "merged", "commands": [],
            "planned_peak_bytes": plan["peak_bytes"], "plan": plan,
        });
        Ok((vec![line], result))
    }

    /// `--out`, or `default` inside it if it is a folder.
    fn file(&self, default: &str) -> Result<PathBuf> {
        let out = &self.options.out;
        let is_folder = out.is_dir() || out.to_string_lossy().ends_with(std::path::is_separator);
        let path = if is_folder { out.join(default) } else { out.clone() };
        output::check_file(&path, self.options.overwrite, &self.subject.inputs()?).map(|()| path)
    }

    fn gguf(&self) -> Result<Outcome> {
        let architecture = &self.subject.architecture;
        if let Some(window) = GgufWriter::check(architecture)? {
            note!(
                "llama.cpp ignores this family's sliding window, so the file's context is that window: {}",
                counted(window, "token")
            );
        }
        let path = self.file("model.gguf")?;
        let (tokenizer, is_chat) = self.tokenizer()?;
        // llama.cpp changes its tokenizer if it finds a family such as `phi3` in this name, so the user has no say.
        let text = GgufText::new(&format!("{} from tightfit", architecture.family()), &tokenizer, is_chat)?;
        let mut commands = vec![self.llama_command(&tokenizer, is_chat, &shell_word(&path))];
        drop(tokenizer);

        // Ollama could not add the adapter to an unmerged base.
        let wants_modelfile = !self.options.no_modelfile && !self.options.no_merge;
        let modelfile = wants_modelfile.then(|| self.modelfile(&text, &path)).transpose()?;
        let kind = self.options.output_type(GgufType::F16);
        let plan = self.with_model(|model, progress| model.write_gguf(&path, kind, &text, progress))?;
        if let Some((modelfile, contents)) = &modelfile {
            AtomicFile::with_text(modelfile, contents)?.commit()?;
            let name = ollama_name(&path);
            commands.push(format!("ollama create {name} -f {} && ollama run {name}", shell_word(modelfile)));
        }

        let result = json!({
            "out": path.to_string_lossy(), "to": "gguf",
            "modelfile": modelfile.as_ref().map(|(path, _)| path.to_string_lossy()), "commands": commands,
            "planned_peak_bytes": plan["peak_bytes"], "plan": plan,
        });
        Ok((with_commands(format!("{} is written. Run it with", path.display()), &commands), result))
    }

    /// Where the Modelfile may go, and its text. It is `Modelfile` beside the model or, if that is another's, a file
    /// named after the model.
    fn modelfile(&self, text: &GgufText, model: &Path) -> Result<(PathBuf, String)> {
        let modelfile = match text.modelfile(&model.file_name().unwrap_or_default().to_string_lossy()) {
            Ok(modelfile) => modelfile,
            Err(problem) => bail!(
                "no Modelfile could run this model in Ollama as it was trained: {problem}. \
                 Pass --no-modelfile to export it for llama.cpp alone"
            ),
        };
        if let Some(reason) = &modelfile.lacks_tools {
            note!("Ollama will refuse requests with tools for this model, as {reason}. llama.cpp takes them");
        }
        let is_ours = |path: &Path| {
            let old = if path.is_file() { std::fs::read_to_string(path).unwrap_or_default() } else { String::new() };
            old == modelfile.text || self.options.overwrite && modelfile.succeeds(&old)
        };
        let mut path = model.with_file_name("Modelfile");
        if is_same_file(&path, model) || path.symlink_metadata().is_ok() && !is_ours(&path) {
            path = model.with_added_extension("Modelfile");
        }
        output::check_file(&path, self.options.overwrite || is_ours(&path), &self.subject.inputs()?)?;
        Ok((path, modelfile.text))
    }

    fn gguf_adapter(&self) -> Result<Outcome> {
        let Self { options, subject, job, .. } = self;
        let Some(adapter) = &subject.adapter else {
            bail!(Refusal::bad_usage(
                "there is no adapter to write. Pass --adapter, or for a whole model use --to gguf"
            ))
        };
        ensure!(
            options.system.is_none() && !options.prompting.is_given(),
            Refusal::bad_usage("a GGUF adapter holds no prompt. Give the prompt's options to the export of its base")
        );
        let path = self.file("adapter.gguf")?;
        let base = shell_word(&path.with_file_name("base.gguf"));
        let (tokenizer, is_chat) = self.tokenizer()?;
        let commands = [
            format!(
                "tightfit export {}{} --adapter {} --no-merge --to gguf --out {base}",
                shell_word(Path::new(&subject.source.name())),
                flags(job.quantization),
                shell_word(adapter)
            ),
            self.llama_command(&tokenizer, is_chat, &format!("{base} --lora {}", shell_word(&path))),
        ];
        drop(tokenizer);

        let planned = self.require_room_for_adapter(adapter)?;
        // Weights that take a download, or the memory of a packed tensor, are checked when the base is exported.
        if let Some(checkpoint) = subject.source.checkpoint_at_hand()?
            && checkpoint.architecture().quantization().is_none()
        {
            require_same_base(subject, &checkpoint)?;
        }
        write_gguf_adapter(&subject.architecture, &subject.adapters()?, &path, options.output_type(GgufType::F32))?;
        let line = format!("{} is written. It belongs on the base as it was in training:", path.display());
        let result = json!({
            "out": path.to_string_lossy(), "to": "gguf-adapter", "commands": commands,
            "planned_peak_bytes": planned, "plan": null,
        });
        Ok((with_commands(line, &commands), result))
    }

    /// The peak of writing the adapter in `folder`, from its file's header.
    fn require_room_for_adapter(&self, folder: &Path) -> Result<usize> {
        let bytes = |module: &PeftModule| {
            size_of::<f32>() * (module.rank * (module.inputs + module.outputs) + module.outputs) + 2 * PAGE_BYTES
        };
        let sizes = Vec::from_iter(PeftAdapter::open(folder)?.modules().iter().map(bytes));
        // One module at a time is copied in llama.cpp's order, and then packed.
        let in_progress = 2 * sizes.iter().max().unwrap_or(&0);
        let writing = process::resident_bytes().unwrap_or(0) + sizes.iter().sum::<usize>() + in_progress;
        let needed = writing.max(process::peak_resident_bytes().unwrap_or(0)) + ADAPTER_EXPORT_BYTES;
        ensure!(
            needed <= self.ceiling.bytes,
            Refusal::will_not_fit(format!(
                "writing the adapter needs {}, but the run may use {} ({})",
                terminal::bytes(needed),
                terminal::bytes(self.ceiling.bytes),
                self.ceiling.source
            ))
        );
        Ok(needed)
    }

    fn llama_command(&self, tokenizer: &Tokenizer, is_chat: bool, files: &str) -> String {
        if !is_chat {
            return format!("llama-completion -m {files} --temp 0 -p 'Once upon a time'");
        }
        let mut command = format!("llama-cli -m {files} --jinja --temp 0");
        if tokenizer.prompt_opens_thoughts() {
            // Otherwise an answer that was trained without thoughts would be shown as thoughts.
            command += " --reasoning-format none";
        }
        if let Some(system) = self.system().filter(|system| !system.is_empty()) {
            if system.contains('\\') {
                command += " --no-escape";
            }
            command += &format!(" --system-prompt {}", shell_word(Path::new(system)));
        }
        command
    }
}

fn with_commands(line: String, commands: &[String]) -> Vec<String> {
    [line].into_iter().chain(commands.iter().map(|command| format!("  {command}"))).collect()
}

/// The file's name, in the characters that Ollama allows.
fn ollama_name(model: &Path) -> String {
    let stem = model.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let name: String =
        stem.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' }).take(60).collect();
    match name.trim_matches('-') {
        "" => "model".into(),
        name => name.into(),
    }
}

/// The options that ask for this base, each after a space.
fn flags(quantization: Quantization) -> String {
    let quant = quantization.quant.map(|quant| format!(" --quant {quant}"));
    let block_size = quantization.block_size.map(|grouping| match grouping {
        Grouping::Block(size) => format!(" --block-size {size}"),
        named => format!(" --block-size {named:?}").to_lowercase(),
    });
    let symmetry = quantization.symmetry.map(|symmetry| match symmetry {
        Symmetry::ZeroPoint => " --symmetry zero-point".into(),
        named => format!(" --symmetry {named:?}").to_lowercase(),
    });
    let single = quantization.no_double_quant.then(|| " --no-double-quant".into());
    [quant, block_size, symmetry, single].into_iter().flatten().collect()
}
