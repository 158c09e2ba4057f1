//! Rows that are held out, and the file that records them.

use serde_json::json;
use tightfit_testkit::assert_error;
use tightfit_trainer::internal::HeldOutRows;
use tightfit_trainer::{Dataset, Reading};

use crate::data::Folder;

type Row = Vec<(u32, bool)>;

fn all_rows(data: &Dataset) -> Vec<Row> {
    (0..data.rows()).map(|index| data.row(index).unwrap()).collect()
}

fn answer(row: &Row) -> Row {
    row.iter().copied().filter(|&(_, is_target)| is_target).collect()
}

#[test]
fn a_split_is_seeded_stratified_and_keeps_duplicates_together() {
    // Each text is there twice, and every sixth row, starting with the first, has the rare label.
    let mut csv = String::from("text,label\n");
    for row in 0..120 {
        let label = if row % 6 == 0 { "rare" } else { "usual" };
        csv += &format!("t{},{label}\n", row % 60);
    }
    let (data, _) = Folder::new().read("data.csv", csv, 512).unwrap();
    let [training, held_out] = data.split(0.2, 0).unwrap();
    assert_eq!(training.rows(), 96);
    assert_eq!(held_out.rows(), 24);

    let rare_answer = answer(&data.row(0).unwrap());
    let held_out_rows = all_rows(&held_out);
    assert_eq!(held_out_rows.iter().filter(|row| answer(row) == rare_answer).count(), 4);
    let training_rows = all_rows(&training);
    assert!(held_out_rows.iter().all(|row| !training_rows.contains(row)));

    let held_out_by = |amount, seed| data.split(amount, seed).unwrap()[1].fingerprint();
    assert_eq!(held_out_by(24.0, 0), held_out.fingerprint());
    assert_ne!(held_out_by(0.2, 1), held_out.fingerprint());
    for amount in [0.0, 120.0, 2.5, f64::NAN] {
        assert_error(data.split(amount, 0), &["`eval_split`"]);
    }
}

#[test]
fn a_stored_split_needs_only_its_version_and_its_rows() {
    let folder = Folder::new();
    let path = folder.path().join(HeldOutRows::FILE);
    std::fs::write(&path, json!({"format_version": 1, "rows": [3, 1]}).to_string()).unwrap();
    let stored = HeldOutRows::read(folder.path()).unwrap().unwrap();
    assert!(stored.files(folder.path()).is_empty());

    let mut reading = Reading::new(512);
    stored.apply_to(&mut reading);
    let (data, _) = folder.read_with("a.csv", "text,label\na,x\nb,y\nc,z\n", &reading).unwrap();
    let (expected, _) = folder.read("b.csv", "text,label\na,x\nc,z\n", 512).unwrap();
    assert_eq!(all_rows(&stored.pick(&data).unwrap().unwrap()), all_rows(&expected));

    std::fs::write(&path, json!({"format_version": 1}).to_string()).unwrap();
    assert_error(HeldOutRows::read(folder.path()), &[HeldOutRows::FILE, "`rows`"]);
}

#[test]
fn held_out_rows_are_found_again_in_the_encoding_that_training_read_them_in() {
    let folder = Folder::new();
    let csv = b"text,label\nCaf\xE9,x\nTh\xE9,x\nMat\xE9,x\n";
    let mut reading = Reading::new(512);
    reading.encoding = Some("windows-1252".into());
    let (data, _) = folder.read_with("a.csv", csv, &reading).unwrap();
    let [_, held_out] = data.split(1.0, 0).unwrap();
    HeldOutRows::write(folder.path(), &held_out, &[folder.path().join("a.csv")], &reading, None).unwrap();

    let stored = HeldOutRows::read(folder.path()).unwrap().unwrap();
    let mut reading = Reading::new(512);
    stored.apply_to(&mut reading);
    let (data, _) = folder.read_with("a.csv", csv, &reading).unwrap();
    assert_eq!(all_rows(&stored.pick(&data).unwrap().unwrap()), all_rows(&held_out));
}
