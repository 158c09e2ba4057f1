//! A run that threads share as processes would.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};

use tightfit_testkit::{assert_close, assert_error, fixture};
use tightfit_trainer::model::Checkpoint;
use tightfit_trainer::planner::{Ceiling, Job, Objective, Optimizer, Planner};
use tightfit_trainer::{Curriculum, Dataset, Error, Length, Peers, PreferenceSettings, Settings, StopSignal, Trainer};

#[derive(Debug)]
struct Peer<'a> {
    rank: usize,
    barrier: &'a Barrier,
    /// Each rank's part of the sum in progress.
    parts: &'a [Mutex<Vec<f32>>],
}

impl Peers for Peer<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.parts.len()
    }

    fn sum(&self, tensors: &mut [&mut [f32]]) -> std::io::Result<()> {
        *self.parts[self.rank].lock().unwrap() = tensors.concat();
        self.barrier.wait();
        let parts: Vec<_> = self.parts.iter().map(|part| part.lock().unwrap().clone()).collect();
        for (index, value) in tensors.iter_mut().flat_map(|tensor| tensor.iter_mut()).enumerate() {
            *value = parts.iter().map(|part| part[index]).sum();
        }
        self.barrier.wait();
        Ok(())
    }
}

/// Rows with a shared prefix and very different numbers of targets. In updates of five, the last has too few rows to
/// give every process one.
fn data(objective: Objective) -> Result<Dataset, Error> {
    let mut data = Dataset::default();
    for row in 0..11 {
        let len = 9 + row * row % 13;
        let side = |shift: u32| {
            Vec::from_iter((0..len + shift).map(|position| {
                let id = if position < 6 { position } else { 7 * row + position };
                let is_target = position > 7;
                (if is_target { id + shift } else { id }, is_target)
            }))
        };
        match objective {
            Objective::Sft => data.push_row(side(0))?,
            Objective::Kto => data.push_marked(side(0), row % 3 > 0)?,
            _ => data.push_pair(side(0), side(2))?,
        };
    }
    Ok(data)
}

/// Returns each step's loss, and then the adapters' values. Rank 1 asks to stop once, before the second step.
fn train(peer: &Peer<'_>, objective: Objective) -> Result<Vec<f32>, Error> {
    let checkpoint = Checkpoint::open(&fixture("llama"))?;
    let data = data(objective)?;
    let mut job = Job::default();
    job.optimizer = Some(Optimizer::Adamw32);
    job.batch_size = Some(5);
    job.micro_batch = Some(1);
    let mut settings = Settings::for_model(checkpoint.architecture(), job.method);
    settings.length = Length::Steps(5);
    settings.preference = (objective != Objective::Sft).then(|| PreferenceSettings::new(objective));

    let should_stop = Arc::new(AtomicBool::new(false));
    let stop = StopSignal::from(should_stop.clone());
    let curriculum = Curriculum::new(&data, None, settings, job.batch_size())?.with_stop(&stop).with_peers(peer)?;
    let planner = Planner::new(checkpoint.architecture(), Ceiling::budget(1 << 30));
    let plan = planner.with_workload(&curriculum).plan(&job)?;
    let mut trainer = Trainer::new(&checkpoint, &plan, curriculum, &std::env::temp_dir())?;

    let mut figures = Vec::new();
    while let Some(step) = trainer.step()? {
        figures.push(step.loss as f32);
        if step.number == 1 && peer.count() > 1 {
            should_stop.store(peer.rank == 1, Ordering::SeqCst);
            assert_eq!(trainer.step()?, None);
            should_stop.store(false, Ordering::SeqCst);
        }
    }
    figures.extend(trainer.adapter_tensors_mut().flat_map(|tensor| tensor.to_vec()));
    Ok(figures)
}

/// What each of `count` threads gets from sharing the run.
fn train_among(count: usize, objective: Objective) -> Vec<Result<Vec<f32>, Error>> {
    let barrier = Barrier::new(count);
    let parts: Vec<_> = (0..count).map(|_| Mutex::default()).collect();
    let peers: Vec<_> = (0..count).map(|rank| Peer { rank, barrier: &barrier, parts: &parts }).collect();
    std::thread::scope(|scope| {
        let threads: Vec<_> = peers.iter().map(|peer| scope.spawn(move || train(peer, objective))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn peers_make_the_updates_that_one_would_and_stop_together() {
    for objective in [Objective::Sft, Objective::Dpo, Objective::Orpo, Objective::Kto] {
        let alone = train_among(1, objective).remove(0).unwrap();
        for count in [2, 3] {
            let shared: Vec<_> = train_among(count, objective).into_iter().map(Result::unwrap).collect();
            assert!(shared.iter().all(|figures| *figures == shared[0]));
            assert_close(&format!("{objective}'s losses and adapters"), &shared[0], &alone, 1e-4);
        }
    }
}

#[test]
fn more_processes_than_rows_are_refused() {
    assert_error(train_among(6, Objective::Sft).remove(0), &["`batch_size` is 5", "number of processes"]);
}
