//! The `tightfit` command, alone or among the processes that `torchrun` started.

use std::ffi::OsString;

use pyo3::prelude::*;
use tightfit_trainer::Peers;

use crate::group::Group;

/// Runs a command line, and returns its exit code.
#[pyfunction]
pub fn run(py: Python<'_>, arguments: Vec<OsString>, group: Option<Group>) -> u8 {
    let host = tightfit::internal::Host {
        bytes: tightfit_trainer::internal::resident_bytes().unwrap_or(0),
        peers: group.as_ref().map(|group| group as &dyn Peers),
        local_count: group.as_ref().map_or(1, |group| group.local_count),
    };
    py.detach(|| tightfit::internal::run_in(arguments, host))
}
