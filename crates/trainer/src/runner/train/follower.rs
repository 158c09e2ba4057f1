//! The part that the processes other than rank 0 take in a run.

use crate::runner::Event;
use crate::runner::context::Context;
use crate::runner::process_group::PeerMessage;
use crate::{Error, Trainer};

/// Takes part in the leader's steps until the run is over.
pub fn follow(trainer: &mut Trainer<'_>, context: &Context<'_>) -> Result<(), Error> {
    context.report(Event::TrainingStarted);
    loop {
        match context.group.exchange(PeerMessage::Wait)? {
            PeerMessage::Wait => {}
            PeerMessage::Step => _ = trainer.step()?,
            PeerMessage::ScoreReference => trainer.extend_reference()?,
            PeerMessage::LossOnFirst => _ = trainer.loss_on_step(1)?,
            PeerMessage::LossOnLast => _ = trainer.loss_on_step(usize::MAX)?,
            PeerMessage::Done => return Ok(()),
            PeerMessage::Stopped => {
                let stopped = format!("stopped after step {}, with the other processes", trainer.steps_done());
                return Err(Error::Stopped(stopped.into()));
            }
        }
    }
}
