//! Tests that need a GPU, on a machine that has none.

use std::io::Write;

/// Says that the current test is skipped. With `TIGHTFIT_REQUIRE_GPU` set, as in CI, it fails the test instead.
#[allow(clippy::explicit_write)]
pub fn skip_without_gpu() {
    assert!(std::env::var_os("TIGHTFIT_REQUIRE_GPU").is_none(), "TIGHTFIT_REQUIRE_GPU is set, and there is no adapter");
    let thread = std::thread::current();
    // The harness would hide what `eprintln!` prints for a test that passes.
    writeln!(std::io::stderr(), "skipped {}, as this machine has no GPU adapter", thread.name().unwrap_or("a test"))
        .unwrap();
}
