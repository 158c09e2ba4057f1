//! What a job reports as it goes.

use serde::{Deserialize, Serialize, Serializer};
use tightfit_planner::Message;

use super::{Answer, TrainingPlan};
use crate::{Accuracy, Preferences, Step};

/// Something that a job has done or found. As JSON it is an object whose `event` is the variant's name in snake case.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// Something that the user may like to know, such as how the data was read.
    Note {
        /// One or two sentences.
        #[serde(serialize_with = "as_text")]
        message: Message,
    },
    /// Something that the user may have to act on, such as rows that were cut.
    Warning {
        /// One or two sentences.
        #[serde(serialize_with = "as_text")]
        message: Message,
    },
    /// Progress through rows or tensors. Each activity begins with an event in which none is done.
    Progress {
        /// What is being done.
        activity: Activity,
        /// How many items are done.
        done: usize,
        /// How many there are.
        total: usize,
    },
    /// A run fits, and is about to load its weights.
    Planned(Box<TrainingPlan>),
    /// A run is about to take its steps. From here on, a stop saves its work.
    TrainingStarted,
    /// A run has taken a step.
    Step(StepProgress),
    /// A run has been evaluated.
    Evaluated {
        /// What was measured.
        #[serde(flatten)]
        metrics: Box<Metrics>,
        /// Whether every evaluation row is a training row too, so that the figures flatter the model.
        is_on_training_rows: bool,
    },
    /// A run has written a checkpoint.
    CheckpointSaved {
        /// The steps that it has.
        step: usize,
    },
    /// A run has seen the stop signal, and is saving.
    Stopping,
    /// The next piece of the answer to a prompt.
    Text {
        /// Whole characters.
        text: String,
    },
    /// An answer in a conversation has ended.
    Answered(Answer),
}

fn as_text<S: Serializer>(message: &Message, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(message)
}

/// Work that goes through many rows or tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activity {
    /// Hashing the base's tensors, for the fingerprint by which an adapter or a checkpoint recognises it.
    Hashing,
    /// Loading the base's tensors, or preparing them for streaming.
    Loading,
    /// Taking a training step that lasts more than a few seconds. An item is one micro-batch's run through one layer.
    Stepping,
    /// Running an update's rows again, to see that the weights are sound. It is reported as a step is.
    Checking,
    /// Having the reference model score rows, before the first step.
    ScoringReference,
    /// Measuring the loss of rows.
    Evaluating,
    /// Generating answers to rows.
    Answering,
    /// Writing an export's tensors.
    Writing,
    /// Quantizing tensors.
    Quantizing,
    /// Quantizing tensors with calibration, which takes far longer.
    Calibrating,
}

/// A step, and how the run is getting on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepProgress {
    /// What the update did.
    #[serde(flatten)]
    pub step: Step,
    /// The steps in the whole run.
    pub steps: usize,
    /// The speed since this process began its steps.
    pub tokens_per_second: f64,
    /// The time that the remaining steps will take at that speed.
    pub seconds_left: f64,
}

/// The result of evaluating a run's weights.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The steps that had been taken.
    pub step: usize,
    /// The mean loss over the target tokens or the ranked rows, or `None` if it was not finite.
    pub loss: Option<f64>,
    /// How many answers were right, if that was measured.
    pub accuracy: Option<Accuracy>,
    /// How the model ranked the answers, if the rows rank them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preferences: Option<Preferences>,
}
