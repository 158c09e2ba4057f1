//! Checks that the allocator counts correctly, that a miss is noticed, and that the estimates hold.
//!
//! The counts cover the whole process, so the checks run one after another from `main`, without a test harness.

use std::hint::black_box;

use tightfit_bench::{CountingAllocator, Options, Report, Row, Suite, Usage, measure_memory};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

fn main() {
    // Whole runs start this program again, as the command.
    if std::env::args().nth(1).is_some_and(|argument| argument == "tightfit") {
        std::process::exit(tightfit::run(std::env::args_os().skip(1)).into());
    }
    // Test runners ask what there is before they run it, and may leave it out.
    if std::env::args().any(|argument| argument == "--list" || argument == "--skip=counted_allocations") {
        return;
    }
    nested_measurements_are_exact();
    an_estimate_outside_its_bounds_is_a_miss();
    let report = the_estimates_hold();
    a_planned_process_outside_its_bounds_is_a_miss(&report);
    a_cases_name_stays_text(report);
    layers_of_any_shapes_can_be_measured();
}

fn nested_measurements_are_exact() {
    let ((kept, inner), outer) = ALLOCATOR.measure(|| {
        drop(black_box(vec![0u8; 3_000_000]));
        ALLOCATOR.measure(|| {
            let mut bytes = black_box(Vec::<u8>::with_capacity(10));
            bytes.reserve_exact(5000);
            bytes.shrink_to(100);
            bytes
        })
    });
    assert_eq!((inner.peak_bytes, inner.retained_bytes, inner.allocations), (5000, kept.capacity(), 3));
    assert_eq!((outer.peak_bytes, outer.retained_bytes, outer.allocations), (3_000_000, 100, 4));
}

fn an_estimate_outside_its_bounds_is_a_miss() {
    let usage_of = |bytes: usize| -> Usage { ALLOCATOR.measure(|| drop(black_box(vec![0u8; bytes]))).1 };
    let is_miss =
        |estimate, step_bytes| Row::new("", "", estimate, usage_of(3_000_000), usage_of(step_bytes)).miss().is_some();
    assert!(is_miss(2_999_999, 0));
    assert!(!is_miss(3_000_000, 0));
    assert!(!is_miss(4_030_000, 0));
    assert!(is_miss(4_030_001, 0));
    assert!(is_miss(3_000_000, 5000));
}

fn the_estimates_hold() -> Report {
    let mut options = Options::default();
    options.quick = true;
    #[cfg(feature = "trainer")]
    options.command.extend([std::env::current_exe().unwrap().into(), "tightfit".into()]);
    let report = measure_memory(&ALLOCATOR, &options).unwrap();
    assert_eq!(report.misses(), 0, "{report}");
    assert!(report.comparisons.iter().all(|row| row.compression > 7.0 && row.saving > 0.8), "{report}");
    report
}

fn a_planned_process_outside_its_bounds_is_a_miss(report: &Report) {
    // Only the `trainer` feature measures processes.
    let Some(row) = report.rows.iter().find(|row| row.process.is_some()) else { return };
    let is_miss = |planned_bytes| {
        let mut row = row.clone();
        let process = row.process.as_mut().unwrap();
        process.planned_bytes = planned_bytes;
        process.rss_bytes = 100_000_000;
        row.miss().is_some()
    };
    assert!(is_miss(99_999_999));
    assert!(!is_miss(100_000_000));
    assert!(!is_miss(121_000_000));
    assert!(is_miss(121_000_001));
}

fn a_cases_name_stays_text(mut report: Report) {
    report.rows.last_mut().unwrap().case = "a|b </text> & *c*\n".into();
    assert!(report.to_markdown().contains("| a\\|b \\</text\\> \\& \\*c\\*  |"));
    assert!(report.to_svg().contains(">a|b &lt;/text&gt; &amp; *c* <"));
}

fn layers_of_any_shapes_can_be_measured() {
    let mut options = Options::default();
    options.suite = Some(Suite::new("2x300x70,33x1", 5).unwrap());
    let report = measure_memory(&ALLOCATOR, &options).unwrap();
    assert_eq!(report.misses(), 0, "{report}");
    assert_eq!(report.comparisons.len(), 3, "{report}");
    assert_eq!(report.rows.len(), 4, "{report}");
    assert!(Suite::new("16000x1000000x10000", 8).is_err());
    assert!(Suite::new("4x0", 8).is_err());
}
