//! The allocator counts rightly, a miss is noticed, and the estimates hold.

use std::hint::black_box;

use tightfit_bench::{CountingAllocator, Row, Scale, measure_memory};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

fn main() {
    // Test runners ask what there is before they run it.
    if std::env::args().any(|argument| argument == "--list") {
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
    let misses = |estimate, step| Row::new(String::new(), estimate, outer, step).miss().is_some();
    assert!(misses(2_999_999, nothing) && misses(4_030_001, nothing) && misses(3_000_000, inner));
    assert!(!misses(3_000_000, nothing) && !misses(4_030_000, nothing));

    let report = measure_memory(&ALLOCATOR, Scale::Quick).unwrap();
    assert_eq!(report.misses(), 0, "{report}");
}
