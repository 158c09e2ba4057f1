//! Several processes that train one run. The caller supplies the network.

use std::fmt::Debug;
use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// The processes that share a run, as one of them sees them. See [`Curriculum::with_peers`](crate::Curriculum::with_peers).
pub trait Peers: Debug + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are, with this one.
    fn count(&self) -> usize;

    /// Replaces each value with its sum over all of them, which must have the same bits in each. They all call this in
    /// the same order and with the same lengths.
    ///
    /// # Errors
    /// If another process cannot be reached.
    fn sum(&self, tensors: &mut [&mut [f32]]) -> io::Result<()>;
}

/// Replaces `bytes` with those of rank 0. A float holds two bytes exactly, so a sum with zeros can carry them.
pub(crate) fn broadcast_bytes(peers: &dyn Peers, bytes: &mut Vec<u8>) -> Result<(), Error> {
    if peers.rank() > 0 {
        bytes.clear();
    }
    let mut len_digits = (bytes.len() as u64).to_le_bytes().map(f32::from);
    peers.sum(&mut [&mut len_digits]).map_err(Error::Peers)?;
    let len = u64::from_le_bytes(len_digits.map(|digit| digit as u8)) as usize;

    bytes.resize(len.next_multiple_of(2), 0);
    let mut pairs: Vec<f32> = bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair).into()).collect();
    peers.sum(&mut [&mut pairs]).map_err(Error::Peers)?;
    *bytes = pairs.into_iter().flat_map(|pair| (pair as u16).to_le_bytes()).take(len).collect();
    Ok(())
}

/// Returns the `value` of rank 0.
pub(crate) fn broadcast<T: Serialize + DeserializeOwned>(peers: &dyn Peers, value: &T) -> Result<T, Error> {
    let mut bytes = serde_json::to_vec(value).map_err(|error| Error::Peers(error.into()))?;
    broadcast_bytes(peers, &mut bytes)?;
    serde_json::from_slice(&bytes).map_err(|error| Error::Peers(error.into()))
}
