mod card;
mod curve;
mod estimate;
mod folder;
mod journal;
mod prepare;
mod run;
mod signals;
mod team;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;
use serde_json::json;
use tightfit_model::{Architecture, CheckpointWriter};
use tightfit_planner::{Ceiling, Job, Method, Plan, Planner, Verdict};
use tightfit_quant_core::Isa;
use tightfit_store::AtomicFile;
use tightfit_trainer::{Curriculum, DataReport, Quiz, Record, SavedRun, Settings, Trainer};

use crate::args::{TrainOptions, config};
use crate::terminal::{self, bytes, count, duration, print};
use crate::{Refusal, process, report, subject};
use journal::Journal;
use prepare::Prepared;
use run::{Marks, Notes, Run};
pub use team::Team;
use team::Word;

pub fn run(options: &TrainOptions, given: &ArgMatches, team: Team<'_>, json: bool) -> Result<()> {
    let mut jobs = options.job.jobs();
    let (Some(mut job), None) = (jobs.next(), jobs.next()) else {
        bail!(Refusal::bad_usage(
            "train takes one --rank, --seq-len and --micro-batch. Compare lists with tightfit plan"
        ));
    };
    if !options.job.resources.threads.is_given() {
        job.threads = team.share_of(job.threads);
    }
    terminal::set_quiet(!team.leads());
    // They meet before anything can fail, so that the others learn of a failure and do not wait.
    team.exchange(Word::Wait)?;
    super::in_pool(job.threads, || train(options, given, job, team, json))
}

fn train(options: &TrainOptions, given: &ArgMatches, job: Job, team: Team<'_>, json: bool) -> Result<()> {
    let (started, ceiling) = (Instant::now(), team.ceiling(options.job.resources.budget)?);
    let out = folder::claim(options, job.method == Method::Full, team)?;
    let resumes = options.saving.resume || !team.leads();
    out.iter().try_for_each(|out| team.copy_from_leader(&out.path().join(SavedRun::FILE), resumes))?;
    let saved = out.as_ref().filter(|_| resumes).map(|out| SavedRun::open(out.path())).transpose()?.flatten();
    let (source, start) =
        subject::base_and_adapter(options.model(), options.adapter.as_deref(), options.hub.revision.as_deref())?;
    let architecture = source.architecture()?;
    let job = start.iter().try_fold(job, |job, adapter| prepare::continuing(options, job, adapter, &architecture))?;
    let job = saved.iter().fold(job, |job, saved| prepare::resuming(job, saved.job()));
    let settings = options.settings.settings(&architecture, job.method);
    job.validate(&architecture)?;
    settings.validate()?;
    let is_full = job.method == Method::Full;
    ensure!(
        !is_full || settings.lora_plus == 1.0,
        Refusal::bad_usage("--lora-plus applies to adapters, and --method full has none")
    );

    let record = start.as_deref().map(Record::read).transpose()?.flatten();
    let fields = options.reading.fields(record.as_ref());
    let prompting = options.reading.prompting.prompting(record.as_ref());
    let limits = process::Limits { ceiling: &ceiling, threads: job.threads };
    let Prepared { data, data_report, held_out, vocabulary, prompting, files } = prepare::prepare(
        options,
        (&source, &architecture),
        &fields,
        job.seq_len,
        settings.seed,
        (start.as_deref(), &prompting, limits),
    )?;
    let quiz = held_out
        .as_ref()
        .zip(vocabulary.as_ref())
        .map(|(held_out, words)| Quiz::new(held_out, Some(&data), words))
        .transpose()?
        .flatten();
    let curriculum = Curriculum::new(&data, held_out.as_ref(), settings, job.batch_size())?
        .with_quiz(quiz.as_ref())
        .with_fields(&fields)
        .with_prompting(&prompting);
    let curriculum = team.peers.into_iter().try_fold(curriculum, Curriculum::with_peers)?;
    let plan_for = |architecture: &Architecture| {
        let plan = make_plan(architecture, (&job, saved.as_ref()), &curriculum, (&ceiling, team))?;
        super::fitting(options.model(), architecture, plan, json)
    };
    let describe = |architecture: &Architecture, plan: &Plan| {
        format!(
            "{}\n\n{}",
            report::plan_text(options.model(), architecture.as_ref(), plan),
            run_text(&curriculum, &settings, &job, team)
        )
    };
    // Once so that nothing is downloaded in vain, and again for the weights as they turn out to be stored.
    let plan = plan_for(&architecture)?;
    let Some(out) = out else {
        if !team.leads() {
            return Ok(());
        }
        let time = estimate::time(&architecture, &plan, &curriculum, &data)? / team.count() as u32;
        let result = json!({"steps": curriculum.steps(), "estimated_seconds": time.as_secs_f64(), "planned_peak_bytes": plan.peak_bytes, "settings": settings, "plan": report::plan_json(options.model(), &plan)});
        return print(if json {
            result.to_string()
        } else {
            format!("{}\nTime       about {} for the steps", describe(&architecture, &plan), duration(time))
        });
    };
    let checkpoint = source.whole_checkpoint()?;
    if is_full {
        CheckpointWriter::check_destination(&checkpoint, out.path())?;
    }
    let (plan, folder) = (plan_for(checkpoint.architecture())?, out.path());
    saved
        .iter()
        .try_for_each(|saved| saved.check(&plan.job, &settings, checkpoint.fingerprint()?, data.fingerprint()))?;
    note!("\n{}", describe(checkpoint.architecture(), &plan));

    let (mut trainer, mut notes) =
        (Trainer::starting_from(&checkpoint, &plan, curriculum, folder, start.as_deref())?, Notes::default());
    if let Some(saved) = &saved {
        trainer.resume(saved)?;
        notes = serde_json::from_value(saved.notes().clone())?;
        notes.best = notes.best.filter(|_| options.saving.keep_best);
        let change = if *saved.settings() == settings { "" } else { ", with another rate or length" };
        note!("Going on after step {}{change}", count(saved.steps_done()));
    } else {
        folder::start_afresh(folder, options)?;
    }
    if !team.leads() {
        drop(out);
        return team.follow(&mut trainer);
    }
    write_text(&folder.join(config::FILE), &config::repeating(given, &plan.job, &settings)?)?;
    if let Some(held_out) = held_out.as_ref().filter(|_| options.eval_split.is_some()) {
        held_out.save_as_split(&options.data[0], &options.reading.reading(None, fields.clone()), folder)?;
    }
    let (steps, held_out_rows) = (curriculum.steps(), held_out.as_ref().map_or(0, |data| data.rows()));
    let (journal, base_model, pace) =
        (Journal::open(folder, notes.journal_bytes, steps)?, source.name(), Default::default());
    let mut run = Run {
        trainer,
        options: &options.saving,
        folder,
        base_model,
        files: &files,
        steps,
        held_out_rows,
        journal,
        notes,
        pace,
        team,
    };
    let after = run.finish()?;

    write_text(&folder.join(folder::CURVE_FILE), &curve::svg(&run.journal.losses, &run.journal.evaluations))?;
    if card::may_replace(&folder.join("README.md")) {
        write_text(&folder.join("README.md"), &card::text(&run, &plan, &options.data[0], after.as_ref()))?;
    }
    // The output is whole, whatever has become of the others.
    let _ = team.exchange(Word::Done);
    if !json {
        return print(summary(&run, &plan, after.as_ref()));
    }
    let mut result = outcome(&run, &plan, after.as_ref(), &data_report);
    result["seconds_before_first_step"] = run.pace.began.map(|began| (began - started).as_secs_f64()).into();
    (result["settings"], result["plan"]) = (json!(settings), report::plan_json(options.model(), &plan));
    print(result)
}

fn write_text(path: &Path, text: &str) -> Result<()> {
    Ok(AtomicFile::with_text(path, text)?.commit()?)
}

/// A saved run keeps its micro-batch, and so its rounding, if that fits.
fn make_plan(
    architecture: &Architecture,
    (job, saved): (&Job, Option<&SavedRun>),
    curriculum: &Curriculum<'_>,
    (ceiling, team): (&Ceiling, Team<'_>),
) -> Result<Plan> {
    let data = curriculum.bytes() + size_of::<f32>() * curriculum.steps();
    let planner =
        Planner::new(architecture, ceiling.clone()).with_workload(curriculum).with_component("data", data, None);
    let planner = planner.with_component("process", team.network_bytes(), None);
    let (planner, mut as_saved) =
        (process::from_now(planner, architecture.as_ref(), job.threads, curriculum.bytes()), job.clone());
    as_saved.micro_batch =
        job.micro_batch.or(saved.and_then(|saved| saved.job().micro_batch).filter(|&rows| rows <= job.batch_size()));
    let plan = planner.plan(&as_saved)?;
    Ok(if plan.verdict == Verdict::WontFit && as_saved != *job { planner.plan(job)? } else { plan })
}

fn run_text(curriculum: &Curriculum<'_>, settings: &Settings, job: &Job, team: Team<'_>) -> String {
    let processes = if team.count() > 1 { format!("{} processes of ", team.count()) } else { String::new() };
    let (steps, epochs) = (curriculum.steps(), curriculum.steps() as f64 / curriculum.steps_per_epoch() as f64);
    format!(
        "Training   {} ({epochs:.2} epochs), rate {:e}, {} schedule, {} warm-up steps, seed {}; {processes}{} threads, {}",
        terminal::counted(steps, "step"),
        settings.learning_rate,
        settings.schedule,
        settings.warmup(steps),
        settings.seed,
        job.threads,
        Isa::current().name()
    )
}

fn outcome(run: &Run<'_>, plan: &Plan, after: Option<&Marks>, data: &DataReport) -> serde_json::Value {
    let before = run.notes.before.as_ref();
    json!({
        "out": run.folder.to_string_lossy(),
        "steps": run.trainer.steps_done(),
        "resumed_after_step": run.trainer.steps_done() - run.pace.steps,
        "best_step": run.notes.best.as_ref().map(|best| best.step),
        "skipped_steps": run.journal.skipped,
        "train_tokens": run.journal.tokens,
        "tokens_per_second": run.pace.tokens_per_second(),
        "trainable_params": plan.trainable_params,
        "truncated_rows": data.truncated_rows,
        "dropped_rows": data.dropped_rows,
        "skipped_rows": data.skipped_rows,
        "losses": run.journal.losses,
        "eval_loss_before": before.and_then(|marks| marks.loss),
        "eval_loss_after": after.and_then(|marks| marks.loss),
        "accuracy_before": before.map(|marks| &marks.accuracy),
        "accuracy_after": after.map(|marks| &marks.accuracy),
        "planned_peak_bytes": plan.peak_bytes,
        "peak_rss_bytes": process::peak_resident_bytes(),
    })
}

fn summary(run: &Run<'_>, plan: &Plan, after: Option<&Marks>) -> String {
    let (pace, peak) = (run.pace, process::peak_resident_bytes().map_or("not".into(), bytes));
    let mut lines = vec![match pace.steps {
        0 => "\nThe run had ended already".into(),
        _ => format!(
            "\nTrained on {} tokens in {}, at {:.0} tokens/s",
            count(pace.tokens),
            duration(pace.time),
            pace.tokens_per_second()
        ),
    }];
    lines.extend(
        run.notes
            .best
            .iter()
            .map(|best| format!("The best evaluation was after step {}, and that is kept", count(best.step))),
    );
    if let Some((before, after)) = run.notes.before.as_ref().zip(after) {
        let [from, to] = [before, after].map(|marks| marks.loss.unwrap_or(f64::NAN));
        lines.push(format!("Evaluation loss: {from:.4} before, {to:.4} after"));
        let both = before.accuracy.as_ref().zip(after.accuracy.as_ref());
        lines.extend(both.map(|(before, after)| report::accuracy_text(&[(" before", before), (" after", after)])));
    }
    lines.push(format!("Peak memory: {} planned, {peak} measured", bytes(plan.peak_bytes)));
    lines.push(format!(
        "The {} is in {}",
        if plan.job.method == Method::Full { "model" } else { "adapter" },
        run.folder.display()
    ));
    lines.join("\n")
}
