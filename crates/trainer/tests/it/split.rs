//! Rows that are held out.

use tightfit_testkit::assert_error;
use tightfit_trainer::Dataset;

use crate::data::Folder;

#[test]
fn a_split_is_seeded_stratified_and_keeps_duplicates_together() {
    let rows = (0..120).map(|row| format!("t{},{}\n", row % 60, if row % 6 == 0 { "rare" } else { "usual" }));
    let data = Folder::new().read("data.csv", format!("text,label\n{}", rows.collect::<String>()), 512).unwrap().0;
    let all = |set: &Dataset| Vec::from_iter((0..set.rows()).map(|row| set.row(row).unwrap()));
    let ([kept, held], answer) = (data.split(0.2, 0).unwrap(), |row: &[(u32, bool)]| {
        Vec::from_iter(row.iter().copied().filter(|token| token.1))
    });
    let rare = all(&held).iter().filter(|row| answer(row) == answer(&data.row(0).unwrap())).count();
    assert_eq!((kept.rows(), held.rows(), rare), (96, 24, 4));
    assert!(all(&held).iter().all(|row| !all(&kept).contains(row)));
    let held_by = |amount, seed| data.split(amount, seed).unwrap()[1].fingerprint();
    assert!(held_by(24.0, 0) == held.fingerprint() && held_by(0.2, 1) != held.fingerprint());
    [0.0, 120.0, 2.5, f64::NAN].into_iter().for_each(|amount| assert_error(data.split(amount, 0), &["`eval_split`"]));
}
