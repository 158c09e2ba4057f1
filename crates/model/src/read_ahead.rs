//! A thread that reads the next layer while a pass works on this one.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use crate::stream::Shelf;
use crate::{Error, Layer, Tensor};

#[derive(Debug, Default)]
struct Buffer {
    layer: Box<Layer<Tensor>>,
    holds: Option<usize>,
}

/// Two layers' worth of memory, which the reader and the pass hand back and forth.
#[derive(Debug)]
pub(crate) struct ReadAhead {
    current: Buffer,
    /// `None` while the reader has it.
    spare: Option<Buffer>,
    requests: Option<SyncSender<(Buffer, usize)>>,
    results: Receiver<(Buffer, Result<(), Error>)>,
    reader: Option<JoinHandle<()>>,
}

impl ReadAhead {
    pub fn new(shelf: Arc<Shelf>) -> Result<Self, Error> {
        let [mut current, mut spare] = <[Buffer; 2]>::default();
        for buffer in [&mut current, &mut spare] {
            shelf.read_layer(0, &mut buffer.layer)?;
            buffer.holds = Some(0);
        }
        let ((requests, inbox), (outbox, results)) = (sync_channel::<(Buffer, usize)>(1), sync_channel(1));
        let read = move || {
            for (mut buffer, index) in inbox {
                let result = shelf.read_layer(index, &mut buffer.layer);
                buffer.holds = result.is_ok().then_some(index);
                // With room for one message and one buffer on its way, this never waits.
                let _ = outbox.send((buffer, result));
            }
        };
        let reader = std::thread::Builder::new().name("read-ahead".into()).spawn(read).map_err(Error::Thread)?;
        Ok(Self { current, spare: Some(spare), requests: Some(requests), results, reader: Some(reader) })
    }

    /// Layer `index`. Reading `next` begins before this returns.
    pub fn layer(&mut self, index: usize, next: Option<usize>) -> Result<&Layer<Tensor>, Error> {
        while self.current.holds != Some(index) {
            let spare = self.take_spare()?;
            if spare.holds == Some(index) {
                self.spare = Some(std::mem::replace(&mut self.current, spare));
            } else {
                self.request(spare, index);
            }
        }
        let is_needed = |spare: &mut Buffer| next.is_some_and(|next| next != index && spare.holds != Some(next));
        if let Some((spare, next)) = self.spare.take_if(is_needed).zip(next) {
            self.request(spare, next);
        }
        Ok(&self.current.layer)
    }

    fn request(&self, buffer: Buffer, index: usize) {
        self.requests.as_ref().and_then(|requests| requests.send((buffer, index)).ok()).expect("the reader runs");
    }

    fn take_spare(&mut self) -> Result<Buffer, Error> {
        if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        match self.results.recv().expect("the reader runs") {
            (buffer, Ok(())) => Ok(buffer),
            (buffer, Err(error)) => {
                self.spare = Some(buffer);
                Err(error)
            }
        }
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        // Waiting gives the reader's buffer back before anything else is allocated.
        self.requests = None;
        let _ = self.reader.take().map(JoinHandle::join);
    }
}
