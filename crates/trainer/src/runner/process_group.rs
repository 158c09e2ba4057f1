//! The processes that train one run. Rank 0 leads: it alone evaluates and writes, and tells the others when to step.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use strum::FromRepr;
use tightfit_planner::Ceiling;
use tightfit_store::Error as FileError;

use super::memory;
use crate::{Error, Peers};

/// A file goes from the leader to the others in pieces of this size.
const PIECE_BYTES: u64 = 256 << 10;
/// The buffers that gradients pass through, ours and the network library's.
const NETWORK_BYTES: usize = 24 << 20;

/// What the leader tells the other processes to do next.
#[derive(Clone, Copy, PartialEq, FromRepr)]
#[repr(u8)]
pub enum PeerMessage {
    /// Nothing yet. The leader is still at work, and says so in order that they do not time out.
    Wait,
    Step,
    /// Take part in having the reference score one more update's rows.
    ScoreReference,
    /// Take part in measuring the loss on the first update's rows.
    LossOnFirst,
    /// Take part in measuring the loss on the last update's rows.
    LossOnLast,
    /// The run has ended.
    Done,
    /// The run was told to stop.
    Stopped,
}

/// By default, this process alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessGroup<'a> {
    peers: Option<&'a dyn Peers>,
    /// How many of the processes are on this machine.
    local_count: usize,
}

impl<'a> ProcessGroup<'a> {
    pub fn new(peers: &'a dyn Peers, local_count: usize) -> Self {
        Self { peers: Some(peers), local_count }
    }

    pub fn peers(&self) -> Option<&'a dyn Peers> {
        self.peers
    }

    pub fn is_leader(&self) -> bool {
        self.peers.is_none_or(|peers| peers.rank() == 0)
    }

    pub fn count(&self) -> usize {
        self.peers.map_or(1, Peers::count)
    }

    pub fn local_count(&self) -> usize {
        self.local_count.max(1)
    }

    /// Its number among the processes on this machine, whose ranks follow each other.
    pub fn local_rank(&self) -> usize {
        self.peers.map_or(0, Peers::rank) % self.local_count()
    }

    pub fn network_bytes(&self) -> usize {
        if self.peers.is_some() { NETWORK_BYTES } else { 0 }
    }

    /// This process's part of something that the machine has.
    pub fn local_share(&self, amount: usize) -> usize {
        (amount / self.local_count()).max(1)
    }

    /// The budget, or else this process's part of the machine's free memory.
    pub fn ceiling(&self, budget: Option<usize>) -> Result<Ceiling, Error> {
        let mut ceiling = memory::ceiling(budget)?;
        if budget.is_none() && self.local_count > 1 {
            ceiling.bytes = self.local_share(ceiling.bytes);
            ceiling.source += &format!(", shared among {} processes", self.local_count);
        }
        Ok(ceiling)
    }

    /// Sends `message` if this process leads. Every process gets the leader's message back.
    pub fn exchange(&self, message: PeerMessage) -> Result<PeerMessage, Error> {
        let Some(peers) = self.peers else { return Ok(message) };
        let mut code = [if self.is_leader() { f32::from(message as u8) } else { 0.0 }];
        peers.sum(&mut [&mut code]).map_err(Error::Peers)?;
        Ok(PeerMessage::from_repr(code[0] as u8).unwrap_or(PeerMessage::Stopped))
    }

    /// Whether `is_so` holds for any of the processes, all of which call this together.
    pub fn any(&self, is_so: bool) -> Result<bool, Error> {
        let Some(peers) = self.peers else { return Ok(is_so) };
        let mut count = [f32::from(u8::from(is_so))];
        peers.sum(&mut [&mut count]).map_err(Error::Peers)?;
        Ok(count[0] > 0.0)
    }

    /// Every process gets the leader's `value` back.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T, Error> {
        match self.peers {
            Some(peers) => crate::peers::broadcast(peers, &value),
            None => Ok(value),
        }
    }

    /// Gives the others, who may not share the leader's disk, the leader's file at `path`. Nothing is sent unless the
    /// leader has the file and says that it `is_wanted`.
    pub fn broadcast_file(&self, path: &Path, is_wanted: bool) -> Result<(), Error> {
        let Some(peers) = self.peers else { return Ok(()) };
        let mut source = None;
        if self.is_leader() && is_wanted && path.exists() {
            source = Some(File::open(path).map_err(FileError::reading(path))?);
        }
        loop {
            let mut piece = Vec::new();
            if let Some(file) = &source {
                file.take(PIECE_BYTES).read_to_end(&mut piece).map_err(FileError::reading(path))?;
            }
            crate::peers::broadcast_bytes(peers, &mut piece)?;
            if piece.is_empty() {
                return Ok(());
            }
            if !self.is_leader() {
                let mut copy =
                    File::options().append(true).create(true).open(path).map_err(FileError::writing(path))?;
                copy.write_all(&piece).map_err(FileError::writing(path))?;
            }
        }
    }
}
