//! The processes that train one run. The first leads: it alone evaluates and writes, and tells the others when to step.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tightfit_planner::Ceiling;
use tightfit_store::Error as FileError;
use tightfit_trainer::{Error, Peers, Trainer};

use crate::signals::Signals;
use crate::{FAILED, Refusal};

const PIECE_BYTES: u64 = 256 << 10;
/// The buffers that gradients pass through, ours and the network library's.
const NETWORK_BYTES: usize = 24 << 20;

/// What the leader tells the others.
#[derive(Clone, Copy, PartialEq)]
pub enum Word {
    /// It is still at work, so that they do not time out.
    Wait,
    Step,
    /// It wants the loss on the first update's rows, or on the last one's.
    LossOnFirst,
    LossOnLast,
    Done,
    Stopped,
}

/// By default, this process alone.
#[derive(Clone, Copy, Default)]
pub struct Team<'a> {
    pub peers: Option<&'a dyn Peers>,
    /// How many of them are on this machine.
    pub local_count: usize,
}

impl Team<'_> {
    pub fn leads(&self) -> bool {
        self.peers.is_none_or(|peers| peers.rank() == 0)
    }

    pub fn count(&self) -> usize {
        self.peers.map_or(1, Peers::count)
    }

    pub fn network_bytes(&self) -> usize {
        self.peers.map_or(0, |_| NETWORK_BYTES)
    }

    /// This process's part of something that the machine has.
    pub fn share_of(&self, amount: usize) -> usize {
        (amount / self.local_count.max(1)).max(1)
    }

    pub fn ceiling(&self, budget: Option<usize>) -> Result<Ceiling> {
        let mut ceiling = crate::commands::ceiling(budget)?;
        if budget.is_none() && self.local_count > 1 {
            ceiling.bytes = self.share_of(ceiling.bytes);
            ceiling.source += &format!(", shared among {} processes", self.local_count);
        }
        Ok(ceiling)
    }

    /// Returns the leader's word.
    pub fn exchange(&self, word: Word) -> Result<Word, Error> {
        let mut number = [if self.leads() { f32::from(word as u8) } else { 0.0 }];
        self.peers.map_or(Ok(()), |peers| peers.sum(&mut [&mut number])).map_err(Error::Peers)?;
        let words = [Word::Wait, Word::Step, Word::LossOnFirst, Word::LossOnLast, Word::Done];
        Ok(words.get(number[0] as usize).copied().unwrap_or(Word::Stopped))
    }

    /// Returns the leader's value.
    pub fn leaders<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<T> {
        let mut bytes = serde_json::to_vec(value)?;
        self.peers.map_or(Ok(()), |peers| peers.share(&mut bytes))?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    /// Gives the others, who may not share its disk, the leader's file at `path`, if that is `wanted` and there.
    pub fn copy_from_leader(&self, path: &Path, wanted: bool) -> Result<()> {
        let Some(peers) = self.peers else { return Ok(()) };
        let source = (self.leads() && wanted && path.exists()).then(|| File::open(path));
        let source = source.transpose().map_err(FileError::reading(path))?;
        loop {
            let mut piece = Vec::new();
            if let Some(file) = &source {
                file.take(PIECE_BYTES).read_to_end(&mut piece).map_err(FileError::reading(path))?;
            }
            peers.share(&mut piece)?;
            if piece.is_empty() {
                return Ok(());
            } else if !self.leads() {
                let file = File::options().append(true).create(true).open(path);
                file.and_then(|mut file| file.write_all(&piece)).map_err(FileError::writing(path))?;
            }
        }
    }

    /// Takes part in the leader's steps until the run is over.
    pub fn follow(
        &self,
        trainer: &mut Trainer<'_>,
        stop: &std::sync::Arc<std::sync::atomic::AtomicBool>,
    ) -> Result<()> {
        let signals = Signals::watch(stop)?;
        loop {
            match self.exchange(Word::Wait)? {
                Word::Wait => {}
                Word::Step => drop(trainer.step()?),
                Word::LossOnFirst => drop(trainer.loss_on_step(1)?),
                Word::LossOnLast => drop(trainer.loss_on_step(usize::MAX)?),
                Word::Done => return Ok(()),
                Word::Stopped => {
                    let message = format!("stopped after step {}, with the other processes", trainer.steps_done());
                    bail!(Refusal { code: signals.exit_code().unwrap_or(FAILED), message })
                }
            }
        }
    }
}
