use std::fs;

use serde_json::json;
use tightfit_planner::{Grouping, Method, Streaming, Symmetry};

use super::config_file::ConfigFile;
use super::named::{NamedOptions, SettingValue};
use super::*;
use crate::{Error, Schedule};

fn text(text: &str) -> SettingValue {
    SettingValue::Text(text.into())
}

fn usage_message<T>(result: Result<T, Error>) -> String {
    match result {
        Err(Error::Usage(message)) => message.to_string(),
        Err(other) => panic!("{other} is no usage error"),
        Ok(_) => panic!("it was accepted"),
    }
}

/// The options that `given` and then a file with `contents` make.
fn with_file(contents: &str, given: &[(&str, SettingValue)]) -> Result<TrainOptions, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.toml");
    fs::write(&path, contents).unwrap();
    let mut options = TrainOptions::default();
    let names: Vec<_> = given.iter().map(|(name, value)| options.set(name, value).unwrap()).collect();
    ConfigFile::read(&path)?.fill(&mut options, &names)?;
    Ok(options)
}

#[test]
fn options_that_are_missing_out_of_range_or_at_odds_are_refused_by_name() {
    let refusal = |change: fn(&mut TrainOptions)| {
        let mut options = TrainOptions::new("model", "rows.csv", "out");
        options.validate().unwrap();
        change(&mut options);
        usage_message(options.validate())
    };
    assert_eq!(refusal(|options| options.out = None), "`out` is required");
    assert_eq!(refusal(|options| options.saving.keep_best = true), "`keep_best` needs `eval_every`");
    assert_eq!(refusal(|options| options.saving.save_every = Some(0)), "`save_every` is 0, but must be at least 1");
    assert!(refusal(|options| options.saving.save_minutes = f64::NAN).starts_with("`save_minutes` is NaN"));
    assert!(refusal(|options| options.job.resources.threads = Some(0)).starts_with("`threads` is 0"));

    let mut generate = GenerateOptions::new("model", "Hello");
    generate.raw = true;
    generate.reading.system = Some("Be brief.".into());
    assert_eq!(usage_message(generate.validate()), "`raw` cannot be used with `system`");

    let mut quantize = QuantizeOptions::new("model", "out");
    quantize.seq_len = 64;
    assert_eq!(usage_message(quantize.validate()), "`seq_len` needs `calibrate`");
}

#[test]
fn lists_give_a_job_for_each_combination() {
    let options =
        JobOptions { rank: vec![4, 8], micro_batch: vec![1, 2], seq_len: vec![64, 128], ..Default::default() };
    let shown: Vec<_> =
        options.jobs().map(|job| format!("{}/{}/{}", job.rank, job.micro_batch.unwrap(), job.seq_len)).collect();
    assert_eq!(shown.join(" "), "4/1/64 4/1/128 4/2/64 4/2/128 8/1/64 8/1/128 8/2/64 8/2/128");
    let mut default = tightfit_planner::Job::default();
    default.precision = tightfit_planner::Precision::Auto;
    assert_eq!(JobOptions::default().jobs().collect::<Vec<_>>(), [default]);
}

#[test]
fn keywords_take_each_spelling_of_a_value() {
    let mut options = TrainOptions::default();
    options.set("budget", &text("2GB")).unwrap();
    options.set("context", &text("64,128")).unwrap();
    options.set("streaming", &SettingValue::Bool(true)).unwrap();
    options.set("rank_pattern", &SettingValue::Map(json!({"q_proj": 8}).as_object().unwrap().clone())).unwrap();
    assert_eq!(options.set("shuffle", &SettingValue::Bool(false)).unwrap(), "no_shuffle");
    assert_eq!(options.job.resources.budget, Some(2_000_000_000));
    assert_eq!(options.job.seq_len, [64, 128]);
    assert_eq!(options.job.resources.streaming, Streaming::On);
    assert_eq!(options.job.rank_pattern, [("q_proj".into(), 8)]);
    assert!(options.settings.no_shuffle);

    assert!(usage_message(options.set("rnak", &text("4"))).ends_with("Did you mean `rank`?"));
    assert!(usage_message(options.set("learning_rate", &text("1"))).ends_with("Here that is `lr`"));
    assert!(usage_message(options.set("rank", &SettingValue::Bool(true))).starts_with("`rank` is a boolean"));
}

#[test]
fn the_callers_options_come_before_a_files() {
    let contents = "epochs = 2\nrslora = true\nno-checkpoints = true\n[more]\nBatch_Size = '3'\nlr = 0.5";
    let off = SettingValue::Bool(false);
    let given = [("steps", text("5")), ("lr", text("0.1")), ("rslora", off.clone()), ("resume", off)];
    let options = with_file(contents, &given).unwrap();
    assert_eq!(options.settings, SettingsOptions { steps: Some(5), lr: Some(0.1), ..Default::default() });
    assert_eq!(options.job, JobOptions { batch_size: Some(3), ..Default::default() });
    assert!(options.saving.no_checkpoints);
}

#[test]
fn a_bad_file_is_refused_with_its_name_and_the_key() {
    for (contents, problem) in [
        ("seq-len = 8\n[more]\nseq_len = 9", "`seq-len` is there twice"),
        ("config = 'other.toml'", "`config` is not an option"),
        ("max_length = 8", "Here that is `seq-len`"),
        ("budget = 4", "`budget`: invalid value '4': it has no unit"),
        ("seed = 2026-01-01", "`seed` is a datetime"),
    ] {
        let message = usage_message(with_file(contents, &[]));
        assert!(message.contains("job.toml: ") && message.contains(problem), "{message}");
    }
}

#[test]
fn saved_options_are_read_back_and_an_edit_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let data = folder.join("a, b.csv");
    fs::write(&data, "").unwrap();
    let mut options = TrainOptions::new("owner/model", &data, folder);
    options.job.method = Method::Qlora;
    options.job.targets = vec!["q_proj".into(), "v_proj".into()];
    options.job.alpha_pattern = vec![("q_proj".into(), 0.5)];
    options.job.base.quant.block_size = Some(Grouping::Channel);
    options.job.base.quant.symmetry = Some(Symmetry::ZeroPoint);
    options.job.resources.threads = Some(3);
    options.job.resources.precision = Some(tightfit_planner::Precision::Int8);
    options.settings.schedule = Some(Schedule::Cosine);
    options.settings.seed = Some(u64::MAX);
    options.reading.system = Some("007".into());
    options.reading.prompting.template_option =
        vec![("title".into(), json!("true")), ("tags".into(), json!(["a,b", 1])), ("name".into(), json!("Bo"))];

    let text = saved::text(&options, folder).unwrap();
    let path = folder.join(saved::FILE);
    fs::write(&path, &text).unwrap();
    let read = TrainOptions::from_file(&path).unwrap();
    assert!(same_file::is_same_file(&read.data[0], &data).unwrap());
    options.job.resources.threads = None;
    assert_eq!(read, TrainOptions { config: Some(path.clone()), data: read.data.clone(), out: None, ..options });

    assert!(saved::is_ours(folder));
    fs::write(&path, text.replace("cosine", "linear")).unwrap();
    assert!(!saved::is_ours(folder));
}

#[test]
fn the_first_releases_file_is_ours_and_is_saved_with_the_same_settings() {
    let folder = tightfit_testkit::fixture("stored/run-v1-defaults");
    let stored = fs::read_to_string(folder.join(saved::FILE)).unwrap();
    let mut options = TrainOptions::from_file(folder.join(saved::FILE)).unwrap();
    // The file's inputs are not beside it, and only a path that exists can be saved.
    options.data.clear();
    options.eval_data.clear();
    assert_eq!(options.job.resources.precision.take(), Some(tightfit_planner::Precision::F32));
    let is_plain_setting = |line: &&str| !line.starts_with('#') && !line.contains("../");
    let saved_again = saved::text(&options, &folder).unwrap();
    assert!(saved_again.lines().filter(is_plain_setting).eq(stored.lines().filter(is_plain_setting)), "{saved_again}");
    assert!(saved::is_ours(&folder));
}
