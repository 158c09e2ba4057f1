//! A thread that reads the next layer while a pass works on the current one. An expert is read as a layer of its own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use super::StreamedTensors;
use crate::{Error, Layer, Tensor};

/// Reads the layer or the expert with some index into a buffer.
pub(crate) type ReadLayer = fn(&StreamedTensors, usize, &mut Layer<Tensor>) -> Result<(), Error>;

/// The memory for one layer's weights.
#[derive(Debug)]
struct LayerBuffer {
    weights: Box<Layer<Tensor>>,
    /// The layer that it holds. It is `None` after a read has failed.
    index: Option<usize>,
}

impl LayerBuffer {
    /// Allocates a buffer by reading the first layer into it.
    fn new(tensors: &StreamedTensors, read: ReadLayer) -> Result<Self, Error> {
        let mut buffer = Self { weights: Box::default(), index: None };
        buffer.read(tensors, read, 0)?;
        Ok(buffer)
    }

    fn read(&mut self, tensors: &StreamedTensors, read: ReadLayer, index: usize) -> Result<(), Error> {
        self.index = None;
        read(tensors, index, &mut self.weights)?;
        self.index = Some(index);
        Ok(())
    }
}

/// Asks the reading thread to fill `buffer` with layer `index`.
#[derive(Debug)]
struct Request {
    buffer: LayerBuffer,
    index: usize,
}

/// Gives the buffer back, whether or not the read succeeded.
#[derive(Debug)]
struct Response {
    buffer: LayerBuffer,
    result: Result<(), Error>,
}

/// Two layer buffers. A pass uses one while the reading thread fills the other.
#[derive(Debug)]
pub(crate) struct ReadAhead {
    current: LayerBuffer,
    /// It is `None` while the thread has it.
    spare: Option<LayerBuffer>,
    /// Dropping it ends the thread.
    requests: Option<SyncSender<Request>>,
    responses: Receiver<Response>,
    thread: Option<JoinHandle<()>>,
}

impl ReadAhead {
    pub fn new(tensors: Arc<StreamedTensors>, read: ReadLayer) -> Result<Self, Error> {
        let current = LayerBuffer::new(&tensors, read)?;
        let spare = LayerBuffer::new(&tensors, read)?;
        let (request_sender, request_receiver) = sync_channel(1);
        let (response_sender, response_receiver) = sync_channel(1);
        let serve = move || {
            for Request { mut buffer, index } in request_receiver {
                let result = buffer.read(&tensors, read, index);
                // The channel has room for the one buffer that can be on its way, so this never waits.
                let _ = response_sender.send(Response { buffer, result });
            }
        };
        let thread = std::thread::Builder::new().name("read-ahead".into()).spawn(serve).map_err(Error::Thread)?;
        Ok(Self {
            current,
            spare: Some(spare),
            requests: Some(request_sender),
            responses: response_receiver,
            thread: Some(thread),
        })
    }

    /// Returns layer `index`, waiting for it if need be, and starts to read layer `next`.
    pub fn layer(&mut self, index: usize, next: Option<usize>) -> Result<&Layer<Tensor>, Error> {
        while self.current.index != Some(index) {
            let spare = self.take_spare()?;
            if spare.index == Some(index) {
                self.spare = Some(std::mem::replace(&mut self.current, spare));
            } else {
                self.start_reading(spare, index);
            }
        }
        if let Some(next) = next
            && next != index
            && let Some(spare) = self.spare.take_if(|spare| spare.index != Some(next))
        {
            self.start_reading(spare, next);
        }
        Ok(&self.current.weights)
    }

    fn start_reading(&self, buffer: LayerBuffer, index: usize) {
        let requests = self.requests.as_ref().expect("it is there until the drop");
        requests.send(Request { buffer, index }).expect("the reading thread runs");
    }

    /// Takes the spare buffer, waiting for the thread if it has it.
    fn take_spare(&mut self) -> Result<LayerBuffer, Error> {
        if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        let Response { buffer, result } = self.responses.recv().expect("the reading thread runs");
        if let Err(error) = result {
            self.spare = Some(buffer);
            return Err(error);
        }
        Ok(buffer)
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        // Waiting for the thread frees its buffer before anything else is allocated.
        self.requests = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
