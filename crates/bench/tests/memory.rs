//! The allocator counts rightly, a miss is noticed, and the estimates hold.

use std::hint::black_box;

use tightfit_bench::{CountingAllocator, Options, Row, Suite, measure_memory};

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

    let nothing = ALLOCATOR.measure(|| ()).1;
    let misses = |estimate, step| Row::new("", "", estimate, outer, step).miss().is_some();
    assert!(misses(2_999_999, nothing) && misses(4_030_001, nothing) && misses(3_000_000, inner));
    assert!(!misses(3_000_000, nothing) && !misses(4_030_000, nothing));

    let mut options = Options::default();
    options.quick = true;
    #[cfg(feature = "trainer")]
    options.command.extend([std::env::current_exe().unwrap().into(), "tightfit".into()]);
    let mut report = measure_memory(&ALLOCATOR, &options).unwrap();
    assert_eq!(report.misses(), 0, "{report}");
    assert!(report.comparisons.iter().all(|row| row.compression > 7.0 && row.saving > 0.8), "{report}");
    if let Some(row) = report.rows.iter().find(|row| row.process.is_some()) {
        let misses = |planned| {
            let mut row = row.clone();
            row.process
                .iter_mut()
                .for_each(|process| (process.planned_bytes, process.rss_bytes) = (planned, 100_000_000));
            row.miss().is_some()
        };
        assert!(misses(99_999_999) && !misses(100_000_000) && !misses(121_000_000) && misses(121_000_001));
    }

    report.rows.last_mut().unwrap().case = "a|b </text> & *c*\n".into();
    assert!(report.to_markdown().contains("| a\\|b \\</text\\> \\& \\*c\\*  |"));
    assert!(report.to_svg().contains(">a|b &lt;/text&gt; &amp; *c* <"));

    options.suite = Some(Suite::new("2x300x70,33x1", 5).unwrap());
    let own = measure_memory(&ALLOCATOR, &options).unwrap();
    assert_eq!((own.misses(), own.comparisons.len(), own.rows.len()), (0, 3, 4), "{own}");
    assert!(Suite::new("16000x1000000x10000", 8).is_err() && Suite::new("4x0", 8).is_err());
}
