//! A job with some changes, and the memory that it would take.

use serde::{Deserialize, Serialize};

use crate::{Change, Plan, Setting, Tactics, Verdict, change};

/// The job with some changes, planned afresh. A remedy is an alternative that needs less memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Serialized")]
#[non_exhaustive]
pub struct Alternative {
    /// What the changes do and cost, in words.
    pub description: String,
    /// The changes, in the order in which they are made.
    #[serde(skip)]
    pub changes: Vec<Change>,
    /// The changes as flags to add to the command.
    pub flags: String,
    /// The peak of the changed job.
    pub peak_bytes: usize,
    /// The [reserve](Plan::reserve_bytes) of the changed job.
    pub reserve_bytes: usize,
    /// What the changed job holds on a GPU, if tightfit runs it on one.
    pub gpu_bytes: usize,
    /// The verdict on the changed job.
    pub verdict: Verdict,
    /// What the changed job does to stay within its peak.
    pub tactics: Tactics,
}

impl Alternative {
    /// `plan` is that of the changed job.
    pub(crate) fn new(description: &str, changes: Vec<Change>, plan: &Plan) -> Self {
        Self {
            description: description.into(),
            flags: change::to_flags(&changes),
            changes,
            peak_bytes: plan.peak_bytes,
            reserve_bytes: plan.reserve_bytes,
            gpu_bytes: plan.gpu_bytes,
            verdict: plan.verdict,
            tactics: plan.tactics,
        }
    }

    /// The settings that change, with their new values, for use in a [`Message`](crate::Message).
    pub fn settings(&self) -> Vec<Setting> {
        self.changes.iter().map(Change::setting).collect()
    }

    /// What the verdict compares with the ceiling: the peak and the reserve.
    pub fn needed_bytes(&self) -> usize {
        self.peak_bytes + self.reserve_bytes
    }
}

/// An alternative as it is serialized, with its changes only in the form of flags.
#[derive(Deserialize)]
struct Serialized {
    description: String,
    flags: String,
    peak_bytes: usize,
    #[serde(default)]
    reserve_bytes: usize,
    #[serde(default)]
    gpu_bytes: usize,
    verdict: Verdict,
    tactics: Tactics,
}

impl TryFrom<Serialized> for Alternative {
    type Error = String;

    fn try_from(serialized: Serialized) -> Result<Self, String> {
        let Serialized { description, flags, peak_bytes, reserve_bytes, gpu_bytes, verdict, tactics } = serialized;
        let Some(changes) = change::from_flags(&flags) else {
            return Err(format!("{flags:?} is not a list of changes to a job"));
        };
        Ok(Self { description, changes, flags, peak_bytes, reserve_bytes, gpu_bytes, verdict, tactics })
    }
}
