//! Running tasks on the caller's rayon pool, without allocating.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

pub use crate::pages::AlignedFloats;

/// Runs `work` on every task. Each of `workers` is the private state of one thread, such as its scratch.
///
/// A thread takes the next task as soon as it is free, so cores of different speeds all stay busy.
pub fn for_each_task<W, T>(
    mut workers: impl ExactSizeIterator<Item = W> + Send,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut W, T) + Sync,
) {
    let threads = workers.len();
    if threads == 1 {
        let mut worker = workers.next().expect("there is one worker");
        tasks.for_each(|task| work(&mut worker, task));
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
