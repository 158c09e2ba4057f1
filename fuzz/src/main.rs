//! libFuzzer's entry, for the target that `FUZZ_TARGET` names. Its seeds go into the folder `FUZZ_CORPUS`.
#![no_main]

use std::sync::LazyLock;

use tightfit_fuzz::{NAMES, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    Target::named(&name).unwrap_or_else(|| panic!("FUZZ_TARGET must be one of {NAMES:?}"))
});

fn write_seeds() {
    let folder = std::env::var("FUZZ_CORPUS").expect("FUZZ_CORPUS");
    for (number, seed) in TARGET.seeds().iter().enumerate() {
        std::fs::write(format!("{folder}/seed-{number}"), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| drop(TARGET.run(input)));
