//! What recorded tasks would take if every thread had a core of its own.

use anyhow::{Context, Result, ensure};
use tightfit_quant_core::internal::recorder::{Phase, Recording, Region};

use crate::measure::median;

/// The seconds of some phases together.
#[derive(Debug, Default, PartialEq)]
pub struct Times {
    /// The sum over all threads.
    pub work: f64,
    /// The part of that which lies outside any region, or in one that has a single task or thread.
    pub serial: f64,
    /// From start to end, if threads wake at once and do not slow one another.
    pub elapsed: f64,
    /// Each region's number of tasks, and its work.
    pub regions: Vec<(usize, f64)>,
}

impl Times {
    pub fn of<'a>(phases: impl IntoIterator<Item = &'a Phase>) -> Self {
        let mut times = Self::default();
        for phase in phases {
            times.work += phase.serial_seconds;
            times.serial += phase.serial_seconds;
            times.elapsed += phase.serial_seconds;
            for region in phase.regions.iter().filter(|region| !region.task_seconds.is_empty()) {
                times.add(region);
            }
        }
        times.regions.sort_by_key(|&(tasks, _)| tasks);
        times
    }

    fn add(&mut self, region: &Region) {
        let tasks = region.task_seconds.len();
        let work: f64 = region.task_seconds.iter().sum();
        self.work += work;
        if tasks == 1 || region.threads == 1 {
            self.serial += work;
        }
        self.elapsed += elapsed(region);
        self.regions.push((tasks, work));
    }

    /// Half of the regions' work is in regions with no more tasks than this.
    pub fn typical_tasks(&self) -> usize {
        let mut remaining = self.regions.iter().map(|(_, work)| work).sum::<f64>() / 2.0;
        for &(tasks, work) in &self.regions {
            remaining -= work;
            if remaining <= 0.0 {
                return tasks;
            }
        }
        0
    }
}

/// As in the real thing, the thread that is free first takes the next task.
fn elapsed(region: &Region) -> f64 {
    let mut free_at = vec![0.0_f64; region.threads];
    for seconds in &region.task_seconds {
        let first_free = free_at.iter_mut().min_by(|a, b| a.total_cmp(b)).expect("a region has a thread");
        *first_free += seconds;
    }
    free_at.into_iter().fold(0.0, f64::max)
}

/// Takes the median of each time over recordings of the same work. One interruption would otherwise make a task look
/// as if all other threads had to wait for it.
pub fn median_recording(recordings: &[Recording]) -> Result<Recording> {
    let mut medians = recordings.first().context("nothing was recorded")?.clone();
    ensure!(recordings.iter().all(|other| tasks(other) == tasks(&medians)), "the steps have different tasks");
    for (name, phase) in &mut medians {
        let rounds: Vec<&Phase> = recordings.iter().map(|recording| &recording[name]).collect();
        let median_of = |time: &dyn Fn(&Phase) -> f64| median(&rounds.iter().copied().map(time).collect::<Vec<_>>());
        phase.serial_seconds = median_of(&|round| round.serial_seconds);
        for (index, region) in phase.regions.iter_mut().enumerate() {
            for (task, seconds) in region.task_seconds.iter_mut().enumerate() {
                *seconds = median_of(&|round| round.regions[index].task_seconds[task]);
            }
        }
    }
    Ok(medians)
}

/// Each phase's name, and the number of tasks in each of its regions.
fn tasks(recording: &Recording) -> Vec<(&str, Vec<usize>)> {
    let of_phase = |phase: &Phase| phase.regions.iter().map(|region| region.task_seconds.len()).collect();
    recording.iter().map(|(&name, phase)| (name, of_phase(phase))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn phase(serial_seconds: f64, regions: &[(usize, &[f64])]) -> Phase {
        let region = |&(threads, seconds): &(usize, &[f64])| Region { threads, task_seconds: seconds.to_vec() };
        Phase { serial_seconds, regions: regions.iter().map(region).collect() }
    }

    #[test]
    fn a_region_lasts_until_its_last_thread_is_done() {
        let times = Times::of([&phase(1.0, &[(2, &[4.0, 1.0, 2.0, 3.0]), (2, &[2.0]), (1, &[1.0, 1.0]), (2, &[])])]);
        let regions = vec![(1, 2.0), (2, 2.0), (4, 10.0)];
        assert_eq!(times, Times { work: 15.0, serial: 5.0, elapsed: 11.0, regions });
        assert_eq!(times.typical_tasks(), 4);
    }

    #[test]
    fn each_task_takes_its_own_median() {
        let recording = |serial, tasks: &[f64]| Recording::from([("phase", phase(serial, &[(2, tasks)]))]);
        let rounds = [recording(3.0, &[9.0, 1.0]), recording(1.0, &[2.0, 9.0]), recording(2.0, &[1.0, 3.0])];
        assert_eq!(median_recording(&rounds).unwrap(), recording(2.0, &[2.0, 3.0]));
        assert!(median_recording(&[recording(1.0, &[1.0]), recording(1.0, &[1.0, 1.0])]).is_err());
    }
}
