//! `tightfit train`.

mod card;
mod curve;
mod divergence;
mod estimate;
mod first_release;
mod folder;
mod journal;
mod outcome;
mod planning;
mod prepare;
mod resuming;
mod run;
mod stopping;
mod team;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;
use serde_json::json;
use tightfit_planner::{Job, Method, Plan};
use tightfit_store::AtomicFile;
use tightfit_trainer::{AccuracyTest, Curriculum, HeldOutRows, SavedRun, Settings, Trainer};

use crate::args::{TrainOptions, saved_config};
use crate::base_check::require_same_base;
use crate::process::Limits;
use crate::subject::Subject;
use crate::terminal::{self, count, print};
use crate::{Refusal, report};
use journal::Journal;
use planning::Planning;
use prepare::{Preparation, Prepared};
use resuming::Resumed;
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

fn train(options: &TrainOptions, given: &ArgMatches, mut job: Job, team: Team<'_>, json: bool) -> Result<()> {
    let started = Instant::now();
    let is_full = job.method == Method::Full;
    let ceiling = team.ceiling(options.job.resources.budget)?;
    let files = prepare::data_files(options)?;
    let subject = Subject::open(&options.model_options())?;
    let inputs = folder::model_inputs(options, &subject)?.with_files(&files.training).with_files(&files.evaluation);
    let out = folder::claim(options, is_full, &inputs, team)?;

    let mut resumed = None;
    if let Some(out) = &out {
        let resumes = options.saving.resume || !team.leads();
        team.copy_from_leader(&out.path().join(SavedRun::FILE), resumes)?;
        resumed = if resumes { Resumed::open(out.path())? } else { None };
    }
    if let Some(adapter) = &subject.adapter {
        job = prepare::continuing(options, job, &subject, adapter)?;
    }
    if let Some(resumed) = &resumed {
        job = resumed.job(job);
    }
    let settings = options.settings.settings(&subject.architecture, job.method);
    job.validate(&subject.architecture)?;
    settings.validate()?;
    ensure!(
        !is_full || settings.lora_plus == 1.0,
        Refusal::bad_usage("--lora-plus applies to adapters, and --method full has none")
    );

    let limits = Limits { ceiling: &ceiling, threads: job.threads };
    let preparation =
        Preparation { options, subject: &subject, files: &files, resumed: resumed.as_ref(), limits, team };
    let prepared = preparation.prepare(settings.seed)?;
    job.seq_len = prepared.whole_rows.as_ref().map_or(prepared.reading.seq_len, |rows| rows.seq_len());
    // A run that has begun has been through these checks, or comes from before there were any.
    let checks_stops = !options.allow_no_stop && resumed.is_none();
    if checks_stops {
        stopping::require_stops_in_rows(&prepared)?;
    }
    let held_out = prepared.evaluation.as_ref().map(|evaluation| &evaluation.data);
    let accuracy_test = accuracy_test(&prepared)?;
    let stop_flag = std::sync::Arc::default();
    let stop = tightfit_trainer::StopSignal::from(std::sync::Arc::clone(&stop_flag));
    let mut curriculum = Curriculum::new(&prepared.data, held_out, settings, job.batch_size())?
        .with_accuracy_test(accuracy_test.as_ref())
        .with_stop(&stop)
        .with_reading(&prepared.reading)
        .with_prompting(&prepared.prompting);
    if let Some(adapter) = &subject.adapter {
        curriculum = curriculum.with_starting_adapter(adapter);
    }
    if let Some(peers) = team.peers {
        curriculum = curriculum.with_peers(peers)?;
    }

    let saved_micro_batch = resumed.as_ref().and_then(|resumed| resumed.saved.job().micro_batch);
    let planning = Planning {
        model: options.model(),
        job: &job,
        settings: &settings,
        saved_micro_batch,
        curriculum: &curriculum,
        prepared: &prepared,
        ceiling: &ceiling,
        team,
        json,
    };
    // Once so that nothing is downloaded in vain, and again for the weights as they turn out to be stored.
    let plan = planning.plan(&subject.architecture)?;
    let checks_head = checks_stops && !is_full;
    let Some(out) = out else {
        if checks_head && let Some(checkpoint) = subject.source.checkpoint_at_hand()? {
            stopping::require_trained_stop(&prepared, &checkpoint)?;
        }
        return planning.print_dry_run(&subject.architecture, &plan);
    };
    let folder = out.path();
    let checkpoint = subject.source.whole_checkpoint()?;
    if is_full {
        tightfit_model::CheckpointWriter::check_destination(&checkpoint, folder)?;
    }
    let plan = planning.plan(checkpoint.architecture())?;
    require_same_base(&subject, &checkpoint)?;
    if checks_head {
        stopping::require_trained_stop(&prepared, &checkpoint)?;
    }
    let given = saved_config::given_settings(given, folder);
    if let Some(resumed) = &mut resumed {
        resumed.accept_corrected_rows(folder, &given, &files.training, &prepared.data, team)?;
        resumed.saved.check(&plan.job, &checkpoint, &curriculum)?;
    }
    note!("\n{}", planning.describe(checkpoint.architecture(), &plan));

    let mut trainer = Trainer::new(&checkpoint, &plan, curriculum, folder)?;
    let is_fresh = resumed.is_none();
    let notes = match resumed {
        Some(mut resumed) => {
            if team.leads() {
                resumed.reconcile_evaluations(held_out, options.saving.keep_best, &mut trainer, team)?;
            }
            trainer.resume(&resumed.saved)?;
            let change = if *resumed.saved.settings() == settings { "" } else { ", with another rate or length" };
            note!("Going on after step {}{change}", count(resumed.saved.steps_done()));
            folder::note_copied_rows(folder);
            resumed.notes
        }
        None => {
            folder::start_afresh(folder, &inputs)?;
            Notes { evaluation_data: held_out.map(|rows| rows.fingerprint()), ..Notes::default() }
        }
    };
    if !team.leads() {
        drop(out);
        return team.follow(&mut trainer, &stop_flag);
    }

    let mut base = subject.source.as_base(&subject.base_name);
    base.amended_files = prepared.text_files.clone();
    let chosen = chosen_settings(&plan, &settings, &prepared, base.revision.as_deref(), &notes);
    let is_on_training_rows = prepared.evaluation.as_ref().is_some_and(|evaluation| evaluation.is_training_data);
    let mut run = Run {
        trainer,
        options: &options.saving,
        folder,
        base,
        unsaved_settings: folder::may_write_settings(options, folder)
            .then(|| saved_config::text(given, chosen))
            .transpose()?,
        vocabulary_size: subject.architecture.dimensions().vocabulary,
        steps: curriculum.steps(),
        held_out_rows: held_out.map_or(0, |rows| rows.rows()),
        loss_name: if is_on_training_rows { "Loss on training rows" } else { "Evaluation loss" },
        journal: Journal::open(folder, notes.journal_bytes, curriculum.steps())?,
        notes,
        resumed_losses: None,
        pace: Default::default(),
        team,
    };
    if is_fresh {
        run.save_settings()?;
    }
    if let (Some(held_out), Some(_)) = (held_out, options.eval_split) {
        HeldOutRows::write(folder, held_out, &files.training, &prepared.reading)?;
    }
    let after = run.finish(&stop_flag)?;
    write_reports(&run, &plan, options, after.as_ref())?;
    // The output is whole, whatever has become of the others.
    let _ = team.exchange(Word::Done);
    if !json {
        return print(outcome::summary(&run, &plan, after.as_ref(), &prepared));
    }
    let mut result = outcome::json(&run, &plan, after.as_ref(), &prepared);
    result["seconds_before_first_step"] = run.pace.began.map(|began| (began - started).as_secs_f64()).into();
    result["settings"] = json!(settings);
    result["plan"] = report::plan_json(options.model(), &plan);
    print(result)
}

fn accuracy_test(prepared: &Prepared) -> Result<Option<AccuracyTest<'_>>> {
    let Some(evaluation) = &prepared.evaluation else { return Ok(None) };
    let Some(vocabulary) = &evaluation.vocabulary else { return Ok(None) };
    Ok(AccuracyTest::new(&evaluation.data, Some(&prepared.data), vocabulary)?)
}

/// What a run chose or inherited, and so must be given to repeat it.
fn chosen_settings(
    Plan { job, .. }: &Plan,
    settings: &Settings,
    Prepared { reading, .. }: &Prepared,
    revision: Option<&str>,
    notes: &Notes,
) -> Vec<(&'static str, String)> {
    let chosen = [
        ("revision", revision.map(String::from)),
        ("method", Some(job.method.to_string())),
        ("quant", job.quantization.quant.map(|quant| quant.to_string())),
        ("optimizer", Some(job.optimizer().to_string())),
        ("batch-size", Some(job.batch_size().to_string())),
        ("micro-batch", job.micro_batch.map(|rows| rows.to_string())),
        ("seq-len", (!reading.keeps_rows_whole).then(|| job.seq_len.to_string())),
        ("encoding", reading.encoding.clone()),
        ("special-tokens", notes.has_first_defaults.then(|| "control".into())),
        ("lr", Some(settings.learning_rate.to_string())),
        ("schedule", Some(settings.schedule.to_string())),
        ("seed", Some(settings.seed.to_string())),
    ];
    chosen.into_iter().filter_map(|(name, text)| Some((name, text?))).collect()
}

/// The loss curve and the model card.
fn write_reports(run: &Run<'_>, plan: &Plan, options: &TrainOptions, after: Option<&Marks>) -> Result<()> {
    let mut evaluations = run.journal.evaluations.clone();
    evaluations.retain(|&(step, _)| Some(step) > run.notes.evaluations_after_step);
    write_text(&run.folder.join(folder::CURVE_FILE), &curve::svg(&run.journal.losses, &evaluations))?;
    let card = run.folder.join(card::FILE);
    if card::may_replace(&card) {
        write_text(&card, &card::text(run, plan, &options.data, after))?;
    }
    Ok(())
}

fn write_text(path: &Path, text: &str) -> Result<()> {
    Ok(AtomicFile::with_text(path, text)?.commit()?)
}
