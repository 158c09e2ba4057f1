use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tightfit_planner::Task;
use tightfit_trainer::{DataFiles, Prompt, Vocabulary, prepare_for_generation};
use tightfit_transformer::{AdapterRoom, Generator, Sampling};

use crate::args::GenerateOptions;
use crate::commands::data::{explain, note_passed_over, within};
use crate::process::Limits;
use crate::row_file::{RowFile, RowFormat};
use crate::subject::{Planned, Subject};
use crate::terminal::{self, count, counted, inert, print};
use crate::{Refusal, output, process, report};

pub fn run(options: &GenerateOptions, json: bool) -> Result<()> {
    super::in_pool(options.run.resources.threads.count(), || generate(options, json))
}

struct Speaker<'a> {
    generator: Generator<'a>,
    vocabulary: Vocabulary,
    is_chat: bool,
    max_tokens: usize,
    /// The tokens after each answer's first, and their time.
    pace: (usize, Duration),
}

struct Answer {
    text: String,
    tokens: Vec<u32>,
    stopped: bool,
}

impl Answer {
    fn finish_reason(&self) -> &'static str {
        if self.stopped { "stop" } else { "length" }
    }
}

impl Speaker<'_> {
    /// `show` is given the text as it comes, in whole characters, and says whether anyone still reads it.
    fn answer(&mut self, prompt: &[u32], sampling: &Sampling, mut show: impl FnMut(&str) -> bool) -> Result<Answer> {
        let Self { generator, vocabulary, is_chat, max_tokens, pace } = self;
        let decode = |tokens: &[u32]| match prompt.last().filter(|_| !*is_chat) {
            Some(&before) => vocabulary.decode_after(before, tokens),
            None => vocabulary.decode(tokens),
        };
        let (mut tokens, mut stopped, mut shown, mut last) = (Vec::new(), false, 0, None::<Instant>);
        generator.generate(prompt, sampling, |token| {
            if let Some(before) = last.replace(Instant::now()) {
                *pace = (pace.0 + 1, pace.1 + before.elapsed());
            }
            stopped = vocabulary.is_stop(token);
            tokens.extend((!stopped).then_some(token));
            let (text, is_over) = (decode(&tokens), stopped || tokens.len() == *max_tokens);
            let fresh = text.trim_end_matches(char::REPLACEMENT_CHARACTER).get(shown..).unwrap_or_default();
            shown += fresh.len();
            if !show(fresh) || is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        let text = decode(&tokens);
        show(text.get(shown..).unwrap_or_default());
        Ok(Answer { text, tokens, stopped })
    }

    fn tokens_per_second(&self) -> Option<f64> {
        (self.pace.0 > 0).then(|| self.pace.0 as f64 / self.pace.1.as_secs_f64())
    }
}

fn generate(options: &GenerateOptions, json: bool) -> Result<()> {
    let sampling = options.sampling();
    sampling.validate().map_err(|error| Refusal::bad_usage(error.to_string()))?;
    ensure!(
        !options.reading.skips_bad_rows(),
        Refusal::bad_usage("--skip-bad-rows does not apply, as generate answers every row")
    );
    let (ceiling, subject) = (super::ceiling(options.run.resources.budget)?, Subject::open(&options.model)?);
    let files = DataFiles::find(&options.data)?;
    note_passed_over(&files, &[files.to_evaluate()]);
    if let Some(out) = &options.out {
        let inputs = subject.inputs()?.with_files(&files.training).with_files(files.to_evaluate());
        RowFormat::of(out)?;
        output::check_file(out, options.overwrite, &inputs)?;
    }
    let record = subject.record.as_ref();
    let limits = Limits { ceiling: &ceiling, threads: options.run.resources.threads.count() };
    let tokenizer = subject.tokenizer(&options.reading.prompting.prompting(record), limits)?;
    let reading = within(&options.reading.reading(None, options.reading.fields(record)), &ceiling);
    let system = reading.fields.system.as_deref();
    let is_chat = !options.raw && (options.chat || system.is_some() || subject.is_chat(&tokenizer));
    let single = options.prompt.as_ref().map(|text| tokenizer.encode_prompt(text, is_chat, system)).transpose()?;
    let rows = match single {
        Some(_) => Vec::new(),
        None => Prompt::read_all(files.to_evaluate(), &tokenizer, is_chat, &reading)
            .map_err(|error| explain(error, &reading, &ceiling))?,
    };
    let vocabulary = tokenizer.vocabulary();
    drop(tokenizer);

    let mut job = subject.running_job(Task::Inference, &options.run)?;
    let longest = single.iter().chain(rows.iter().map(|row| &row.tokens)).map(Vec::len).max().unwrap_or(0);
    job.seq_len = context(&subject, longest, options.max_tokens.into())?;
    let planned = subject.plan(&job, &ceiling, (None, 0), json)?;
    let (mut weights, Planned { checkpoint, mut adapters, plan }) = (planned.load_weights()?, planned);
    prepare_for_generation(checkpoint.architecture(), &mut weights, &mut adapters)?;
    let shape = plan.generation_shape.context("the model has no head")?;
    let capacity = shape.capacity(job.threads).with_adapters(AdapterRoom::of(&adapters));
    let generator = Generator::new(checkpoint.architecture(), &mut weights, &adapters, capacity)?;
    let mut speaker =
        Speaker { generator, vocabulary, is_chat, max_tokens: options.max_tokens.into(), pace: Default::default() };

    let mut result = match single {
        Some(prompt) => answer_one(&mut speaker, &prompt, &sampling, json)?,
        None => {
            answer_rows(&mut speaker, &rows, sampling, options.out.as_deref().context("--data needs --out")?, json)?
        }
    };
    result["tokens_per_second"] = speaker.tokens_per_second().into();
    result["planned_peak_bytes"] = plan.peak_bytes.into();
    result["peak_rss_bytes"] = process::peak_resident_bytes().into();
    result["plan"] = report::plan_json(&subject.name, &plan);
    if json { print(result) } else { Ok(()) }
}

/// Room for the longest prompt and its answer, as far as the model goes.
fn context(subject: &Subject, prompt: usize, answer: usize) -> Result<usize> {
    let (wanted, limit) = (prompt.saturating_add(answer), subject.architecture.max_positions().unwrap_or(usize::MAX));
    if prompt > limit {
        let problem =
            format!("a prompt has {} tokens, but the model was made for at most {}", count(prompt), count(limit));
        ensure!(subject.architecture.position_limit().is_none(), "{problem}. Shorten it");
        note!("warning: {problem}");
        return Ok(wanted);
    }
    Ok(wanted.min(limit).max(2))
}

fn answer_one(speaker: &mut Speaker<'_>, prompt: &[u32], sampling: &Sampling, json: bool) -> Result<Value> {
    let show = |text: &str| {
        json || write!(std::io::stdout(), "{}", inert(text)).and_then(|()| std::io::stdout().flush()).is_ok()
    };
    let answer = speaker.answer(prompt, sampling, show)?;
    if !json {
        print("")?;
        let rate = speaker.tokens_per_second().map(|rate| format!(" at {rate:.0} tokens/s")).unwrap_or_default();
        let ending = if answer.stopped { "" } else { "; cut off by --max-tokens or the model's context" };
        note!("{}{rate}{ending}", counted(answer.tokens.len(), "token"));
    }
    let finish_reason = answer.finish_reason();
    Ok(
        json!({"text": answer.text, "finish_reason": finish_reason, "token_ids": answer.tokens, "prompt_token_ids": prompt}),
    )
}

fn answer_rows(
    speaker: &mut Speaker<'_>,
    rows: &[Prompt],
    mut sampling: Sampling,
    out: &Path,
    json: bool,
) -> Result<Value> {
    let bar = terminal::progress_bar("Answering", rows.len() as u64, "{pos} of {len} rows");
    let mut file = RowFile::create(out)?;
    let mut cut_off = 0;
    for prompt in bar.wrap_iter(rows.iter()) {
        let answer = speaker.answer(&prompt.tokens, &sampling, |_| true)?;
        // Equal rows should not draw alike.
        sampling.seed = sampling.seed.wrapping_add(1);
        cut_off += usize::from(!answer.stopped);
        file.push(&prompt.row, &[("prediction", &answer.text), ("finish_reason", answer.finish_reason())])?;
    }
    bar.finish_and_clear();
    file.commit()?;
    if cut_off > 0 {
        note!("warning: --max-tokens or the model's context cut off {}", counted(cut_off, "answer"));
    }
    if !json {
        print(format!("{} has {}", out.display(), counted(rows.len(), "prediction")))?;
    }
    Ok(json!({"out": out.to_string_lossy(), "rows": rows.len(), "cut_off_rows": cut_off}))
}
