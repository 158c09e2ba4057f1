//! A run that threads share as processes would.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};

use tightfit_testkit::{assert_close, assert_error, fixture};
use tightfit_trainer::model::Checkpoint;
use tightfit_trainer::planner::{Ceiling, Job, Optimizer, Planner};
use tightfit_trainer::{Curriculum, Dataset, Error, Length, Peers, Settings, StopSignal, Trainer};

#[derive(Debug)]
struct Peer<'a> {
    rank: usize,
    barrier: &'a Barrier,
    posted: &'a [Mutex<Vec<f32>>],
}

impl Peers for Peer<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.posted.len()
    }

    fn sum(&self, tensors: &mut [&mut [f32]]) -> std::io::Result<()> {
        *self.posted[self.rank].lock().unwrap() = tensors.concat();
        self.barrier.wait();
        let all = Vec::from_iter(self.posted.iter().map(|values| values.lock().unwrap().clone()));
        for (at, value) in tensors.iter_mut().flat_map(|tensor| tensor.iter_mut()).enumerate() {
            *value = all.iter().map(|values| values[at]).sum();
        }
        self.barrier.wait();
        Ok(())
    }
}

/// Each step's loss, then the adapters. Rank 1 asks to stop once, before the second step.
fn train(peer: &Peer<'_>) -> Result<Vec<f32>, Error> {
    let (checkpoint, mut data, mut job) = (Checkpoint::open(&fixture("llama"))?, Dataset::default(), Job::default());
    // A shared prefix, very different numbers of targets, and a last update with too few rows to go round.
    for row in 0..11 {
        data.push_row((0..9 + row * row % 13).map(|at| (if at < 6 { at } else { 7 * row + at }, at > 7)))?;
    }
    let mut settings = Settings::for_model(checkpoint.architecture(), job.method);
    (settings.length, job.optimizer, job.micro_batch) = (Length::Steps(5), Some(Optimizer::Adamw32), Some(1));
    job.batch_size = Some(5);
    let should_stop = Arc::new(AtomicBool::new(false));
    let stop = StopSignal::from(should_stop.clone());
    let curriculum = Curriculum::new(&data, None, settings, job.batch_size())?.with_stop(&stop).with_peers(peer)?;
    let plan =
        Planner::new(checkpoint.architecture(), Ceiling::budget(1 << 30)).with_workload(&curriculum).plan(&job)?;
    let (mut trainer, mut figures) = (Trainer::new(&checkpoint, &plan, curriculum, &std::env::temp_dir())?, Vec::new());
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

fn among(count: usize) -> Vec<Result<Vec<f32>, Error>> {
    let (barrier, posted) = (&Barrier::new(count), &Vec::from_iter((0..count).map(|_| Mutex::default())));
    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..count).map(|rank| scope.spawn(move || train(&Peer { rank, barrier, posted }))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn peers_make_the_updates_that_one_would_and_stop_together() {
    let alone = among(1).remove(0).unwrap();
    for count in [2, 3] {
        let shared = Vec::from_iter(among(count).into_iter().map(Result::unwrap));
        assert!(shared.iter().all(|figures| *figures == shared[0]));
        assert_close("losses and adapters", &shared[0], &alone, 1e-4);
    }
    assert_error(among(6).remove(0), &["--batch-size is 5", "number of processes"]);
}
