//! Threading without allocation, in the caller's rayon pool.

use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

/// Runs `work` on every task. Each worker takes the next task as it becomes free, so uneven cores stay busy.
pub fn for_each_task<W, T>(
    mut workers: impl ExactSizeIterator<Item = W> + Send,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut W, T) + Sync,
) {
    let count = workers.len();
    if count == 1 {
        let mut only = workers.next().expect("there is one");
        return tasks.for_each(|task| work(&mut only, task));
    }
    let (workers, tasks) = (Mutex::new(workers), Mutex::new(tasks));
    run_copies(count, &|| {
        let Some(mut worker) = next(&workers) else { return };
        while let Some(task) = next(&tasks) {
            work(&mut worker, task);
        }
    });
}

fn next<T>(items: &Mutex<impl Iterator<Item = T>>) -> Option<T> {
    items.lock().unwrap_or_else(PoisonError::into_inner).next()
}

/// Like [`for_each_task`], for work that needs no scratch.
pub fn for_each<T>(tasks: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let most = tasks.size_hint().1.unwrap_or(usize::MAX);
    let workers = if most > 1 { rayon::current_num_threads().min(most) } else { 1 };
    for_each_task(0..workers, tasks, |_, task| work(task));
}

/// Like [`for_each`]. Returns the error of the earliest task that failed.
pub fn try_for_each<T, E: Send>(
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let earliest = Mutex::new(None::<(usize, E)>);
    let failure = || earliest.lock().unwrap_or_else(PoisonError::into_inner);
    for_each(tasks.enumerate().take_while(|_| failure().is_none()), |(index, task)| {
        if let Err(error) = work(task) {
            let mut failure = failure();
            if failure.as_ref().is_none_or(|(other, _)| index < *other) {
                *failure = Some((index, error));
            }
        }
    });
    failure().take().map_or(Ok(()), |(_, error)| Err(error))
}

// Behind `dyn`, rayon's machinery is compiled once, not once for each kernel.
fn run_copies(count: usize, work: &(dyn Fn() + Sync)) {
    (0..count).into_par_iter().with_max_len(1).for_each(|_| work());
}

/// A zeroed buffer that starts on a cache line. Its pages become resident only when written.
#[derive(Debug)]
pub struct AlignedFloats {
    storage: Vec<f32>,
}

impl AlignedFloats {
    const SLACK: usize = 15;

    /// Bytes that `len` floats take.
    pub const fn footprint(len: usize) -> usize {
        (len + Self::SLACK) * size_of::<f32>()
    }

    /// `len` zeros.
    pub fn new(len: usize) -> Self {
        Self { storage: crate::pages::zeros(len + Self::SLACK) }
    }

    /// The floats.
    pub fn as_mut_slice(&mut self) -> &mut [f32] {
        let len = self.storage.len() - Self::SLACK;
        let start = self.storage.as_ptr().align_offset(64).min(Self::SLACK);
        &mut self.storage[start..start + len]
    }
}
