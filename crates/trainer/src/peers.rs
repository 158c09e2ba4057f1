//! Several processes that train one run. The caller supplies the network.

use std::fmt::Debug;
use std::io;

use serde_json::Value;

use crate::Error;

/// The processes that share a run, as one of them sees them. See [`Curriculum::with_peers`](crate::Curriculum::with_peers).
pub trait Peers: Debug + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are, with this one.
    fn count(&self) -> usize;

    /// Replaces each value with its sum over all of them, which must have the same bits in each. They all call this in
    /// the same order and with the same lengths.
    fn sum(&self, tensors: &mut [&mut [f32]]) -> io::Result<()>;
}

impl dyn Peers + '_ {
    /// Replaces `bytes` with those of rank 0. Floats hold two bytes exactly, so this is a sum too.
    #[doc(hidden)]
    pub fn share(&self, bytes: &mut Vec<u8>) -> Result<(), Error> {
        if self.rank() > 0 {
            bytes.clear();
        }
        let mut digits = (bytes.len() as u64).to_le_bytes().map(f32::from);
        self.sum(&mut [&mut digits]).map_err(Error::Peers)?;
        let len = u64::from_le_bytes(digits.map(|digit| digit as u8)) as usize;
        bytes.resize(len.next_multiple_of(2), 0);
        let mut pairs: Vec<f32> = bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair).into()).collect();
        self.sum(&mut [&mut pairs]).map_err(Error::Peers)?;
        *bytes = pairs.into_iter().flat_map(|pair| (pair as u16).to_le_bytes()).take(len).collect();
        Ok(())
    }

    /// The `value` of rank 0.
    pub(crate) fn first(&self, value: &Value) -> Result<Value, Error> {
        let mut bytes = value.to_string().into_bytes();
        self.share(&mut bytes)?;
        serde_json::from_slice(&bytes).map_err(|error| Error::Peers(error.into()))
    }
}
