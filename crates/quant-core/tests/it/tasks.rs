//! How work is cut into tasks, as the recorder sees it.

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::ThreadPoolBuilder;
use tightfit_quant_core::internal::parallel;
use tightfit_quant_core::internal::recorder::{self, NO_PHASE, Phase};
use tightfit_quant_core::ndarray::{Array2, ArrayView2, s};
use tightfit_quant_core::{Matrix, Output, PackedTensor, Precision, Product, Scratch, matmul};
use tightfit_testkit::matrix;

use crate::NF4;

/// Each region's threads and tasks.
fn regions(phase: &Phase) -> Vec<(usize, usize)> {
    phase.regions.iter().map(|region| (region.threads, region.task_seconds.len())).collect()
}

#[test]
fn a_recording_has_the_outer_regions_of_each_phase() {
    let tasks_done = AtomicUsize::new(0);
    let region = |threads: usize, tasks: usize| {
        parallel::for_each_task(0..threads, 0..tasks, |_, _| {
            let _phase = recorder::phase("inside a task");
            parallel::for_each_task(0..2, 0..2, |_, _| _ = tasks_done.fetch_add(1, Ordering::Relaxed));
        });
    };
    let ((), recording) = recorder::record(|| {
        region(1, 2);
        let outer = recorder::phase("outer");
        region(4, 9);
        let inner = recorder::phase("inner");
        region(3, 1);
        drop(inner);
        region(2, 5);
        drop(outer);
        region(6, 6);
    });
    assert_eq!(tasks_done.load(Ordering::Relaxed), 2 * (2 + 9 + 1 + 5 + 6));
    assert_eq!(Vec::from_iter(recording.keys().copied()), [NO_PHASE, "inner", "outer"]);
    assert_eq!(regions(&recording[NO_PHASE]), [(1, 2), (6, 6)]);
    assert_eq!(regions(&recording["outer"]), [(4, 9), (2, 5)]);
    assert_eq!(regions(&recording["inner"]), [(3, 1)]);
}

#[test]
fn a_panic_ends_a_recording() {
    let failing = || parallel::for_each_task(0..2, 0..2, |_, _| panic!("a task fails"));
    assert!(std::panic::catch_unwind(|| recorder::record(failing)).is_err());
    let ((), recording) = recorder::record(|| parallel::for_each_task(0..2, 0..3, |_, _| ()));
    assert_eq!(regions(&recording[NO_PHASE]), [(2, 3)]);
}

/// Checks that a product has a task for nearly each of 64 threads, and the bits that it has on one.
fn check_spread(lhs: ArrayView2<'_, f32>, rhs: Matrix<'_>, precision: Precision) {
    let multiply = |threads| {
        let mut out = Array2::from_elem((lhs.nrows(), rhs.dim().1), f32::NAN);
        let product = Product::new(lhs, rhs).with_precision(precision);
        matmul(&[product], Output::Set(out.view_mut()), &mut Scratch::new(threads)).unwrap();
        out
    };
    let (out, recording) = recorder::record(|| multiply(64));
    let [(threads, tasks)] = regions(&recording[NO_PHASE])[..] else { panic!("a product is one region") };
    assert!(threads == 64 && tasks >= 60, "{:?} has {tasks} tasks on {threads} threads", out.dim());
    assert!(out == multiply(1), "{:?} depends on the threads", out.dim());
}

#[test]
fn an_adapters_narrow_products_spread_over_64_threads() {
    let x = matrix(512, 2048, 1);
    let hidden = matrix(512, 16, 2);
    let a = matrix(16, 2048, 3);
    check_spread(x.view(), a.t().into(), Precision::F32);
    check_spread(x.t(), hidden.view().into(), Precision::F32);
    check_spread(hidden.t(), x.view().into(), Precision::F32);
}

#[test]
fn a_product_with_few_columns_spreads_over_64_threads() {
    let x = matrix(512, 256, 1);
    let weight = PackedTensor::pack(&matrix(192, 256, 2), NF4).unwrap();
    for precision in [Precision::F32, Precision::Int8] {
        check_spread(x.view(), weight.matrix().t(), precision);
    }
}

#[test]
fn adding_a_matrix_or_a_row_spreads_over_64_threads() {
    let start = matrix(512, 576, 1);
    let addend = matrix(512, 576, 2);
    let pool = ThreadPoolBuilder::new().num_threads(64).build().unwrap();
    for addend in [addend.view(), addend.slice(s![..1, ..])] {
        let mut sum = start.clone();
        let ((), recording) = pool.install(|| recorder::record(|| parallel::add(&mut sum, &addend)));
        assert_eq!(regions(&recording[NO_PHASE]), [(64, 64)]);
        assert!(sum == &start + &addend);
    }
}
