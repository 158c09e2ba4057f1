//! Running tasks on the caller's rayon pool, without allocating.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ndarray::{ArrayRef2, Axis};
use rayon::prelude::*;

pub use crate::pages::AlignedFloats;
use crate::recorder::{self, RegionTimer};
use crate::simd::LANES;

/// The most values in one task of an operation that is limited by the memory's speed. A matrix of no more than this
/// does not repay waking another thread.
const MOST_VALUES_IN_A_TASK: usize = 1 << 14;
/// The threads queue up for tasks that are shorter than this.
const FEWEST_VALUES_IN_A_TASK: usize = 1 << 11;

/// Runs `work` on every task. Each of `workers` is the private state of one thread, such as its scratch.
///
/// A thread takes the next task as soon as it is free, so cores of different speeds all stay busy.
pub fn for_each_task<W, T>(
    mut workers: impl ExactSizeIterator<Item = W> + Send,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut W, T) + Sync,
) {
    let threads = workers.len();
    if threads == 1 || recorder::is_on() {
        let mut worker = workers.next().expect("there is a worker");
        let timer = RegionTimer::start(threads);
        for task in tasks {
            work(&mut worker, task);
            if let Some(timer) = &timer {
                timer.finish_task();
            }
        }
        return;
    }
    let workers = Mutex::new(workers);
    let tasks = Mutex::new(tasks);
    run_copies(threads, &|| {
        let Some(mut worker) = take_next(&workers) else { return };
        while let Some(task) = take_next(&tasks) {
            work(&mut worker, task);
        }
    });
}

/// Like [`for_each_task`], for work that needs no private state.
pub fn for_each<T>(tasks: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let (_, most_tasks) = tasks.size_hint();
    let most_tasks = most_tasks.unwrap_or(usize::MAX);
    let threads = if most_tasks > 1 { rayon::current_num_threads().min(most_tasks) } else { 1 };
    for_each_task(0..threads, tasks, |_, task| work(task));
}

/// Like [`for_each`], for work that can fail. No task starts after one has failed.
///
/// # Errors
/// The error of the earliest task that failed, in the order of `tasks`.
pub fn try_for_each<T, E: Send>(
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let earliest_failure: Mutex<Option<(usize, E)>> = Mutex::new(None);
    let tasks = tasks.enumerate().take_while(|_| lock(&earliest_failure).is_none());
    for_each(tasks, |(index, task)| {
        let Err(error) = work(task) else { return };
        let mut earliest = lock(&earliest_failure);
        if earliest.as_ref().is_none_or(|(other_index, _)| index < *other_index) {
            *earliest = Some((index, error));
        }
    });
    match lock(&earliest_failure).take() {
        Some((_, error)) => Err(error),
        None => Ok(()),
    }
}

/// How many of `count` items go into a task, so that every thread has one if that leaves `fewest` to `most` in each.
pub fn items_per_task(count: usize, fewest: usize, most: usize) -> usize {
    // Asking for the number of threads would start rayon's global pool, which small work has no use for.
    if count <= fewest {
        return fewest;
    }
    count.div_ceil(rayon::current_num_threads()).clamp(fewest, most)
}

/// How many rows of a matrix of this shape go into a task, for an operation that is limited by the memory's speed.
pub fn rows_per_task((rows, columns): (usize, usize)) -> usize {
    let columns = columns.max(1);
    let most = (MOST_VALUES_IN_A_TASK / columns).max(1);
    if rows <= most {
        return most;
    }
    items_per_task(rows, (FEWEST_VALUES_IN_A_TASK / columns).max(1), most)
}

/// Like [`rows_per_task`], for an operation that must take the rows in order. Tasks have whole cache lines.
pub fn columns_per_task((rows, columns): (usize, usize)) -> usize {
    const MOST_LINES: usize = 16;
    if rows * columns <= MOST_VALUES_IN_A_TASK {
        return columns.max(1);
    }
    LANES * items_per_task(columns.div_ceil(LANES), 1, MOST_LINES)
}

/// Calls `update` with each value of `out` and the value at the same place in `from`, which has the same shape or is
/// one row that stands for all.
///
/// # Panics
/// If `from` has another shape.
pub fn zip_mut(out: &mut ArrayRef2<f32>, from: &ArrayRef2<f32>, update: impl Fn(&mut f32, f32) + Sync) {
    let from = from.broadcast(out.dim()).expect("the shapes agree");
    let rows = rows_per_task(out.dim());
    let tasks = out.axis_chunks_iter_mut(Axis(0), rows).zip(from.axis_chunks_iter(Axis(0), rows));
    for_each(tasks, |(mut out, from)| out.zip_mut_with(&from, |out, &from| update(out, from)));
}

/// Adds `from` to `out`, as [`zip_mut`] pairs them.
pub fn add(out: &mut ArrayRef2<f32>, from: &ArrayRef2<f32>) {
    zip_mut(out, from, |out, from| *out += from);
}

/// Runs `count` copies of `work` in parallel. It takes `dyn`, so that rayon's machinery is compiled only once.
fn run_copies(count: usize, work: &(dyn Fn() + Sync)) {
    (0..count).into_par_iter().with_max_len(1).for_each(|_| work());
}

/// Takes the next of `items`. The lock is released before the item is used.
fn take_next<T>(items: &Mutex<impl Iterator<Item = T>>) -> Option<T> {
    lock(items).next()
}

/// Locks `mutex` even if another task has panicked, since rayon passes that panic on to the caller.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
