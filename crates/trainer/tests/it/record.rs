//! `tightfit.json`.

use serde_json::{Value, json};
use tightfit_testkit::assert_error;
use tightfit_trainer::planner::Job;
use tightfit_trainer::{Error, Fields, Prompting, Record};

fn read(stored: &Value) -> Result<Option<Record>, Error> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(Record::FILE), stored.to_string()).unwrap();
    Record::read(folder.path())
}

fn smallest() -> Value {
    json!({"format_version": 2, "base_model": "owner/model", "job": {}, "is_chat": true})
}

#[test]
fn a_record_takes_defaults_for_missing_fields() {
    let record = read(&smallest()).unwrap().unwrap();
    assert_eq!(record.base_model, "owner/model");
    assert!(record.is_chat);
    assert_eq!(record.job, Job::default());
    assert_eq!(record.fields, Fields::default());
    assert_eq!(record.prompting, Prompting::default());
    assert_eq!(record.settings, None);
    assert_eq!(record.base_revision, None);
    assert_eq!(record.storage().quantization, None);
    assert!(record.base_fingerprints.is_empty());
    assert!(record.unpacked_modules.is_empty());
    assert!(!record.keeps_rows_whole);
}

#[test]
fn a_record_is_damaged_without_a_field_that_cannot_be_guessed() {
    for field in ["base_model", "job", "is_chat"] {
        let mut stored = smallest();
        stored.as_object_mut().unwrap().remove(field);
        assert_error(read(&stored), &[Record::FILE, "damaged", field]);
    }
}
