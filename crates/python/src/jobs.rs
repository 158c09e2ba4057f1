//! The library's whole jobs, as the package's worker process runs them.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::{Value, json};
use tightfit::HuggingFaceHub;
use tightfit::internal::{Progress, StopOnSignal};
use tightfit_planner::Message;
use tightfit_trainer::options::EvalOptions;
use tightfit_trainer::{Error, ErrorKind, Event, Peers, Runner};

use crate::group::Group;
use crate::options::Keywords;

/// Runs the job called `name`, and returns JSON with either its `outcome` or its `error`.
///
/// `on_event` gets each event as JSON, and the job waits until it returns. Warnings are always drawn on stderr, and the
/// other events only if `draws_progress`.
#[pyfunction]
pub fn run_job(
    py: Python<'_>,
    name: &str,
    keywords: &Bound<'_, PyDict>,
    on_event: Py<PyAny>,
    draws_progress: bool,
    group: Option<Group>,
) -> PyResult<String> {
    let keywords = Keywords::from_dict(keywords)?;
    if name != "train" {
        tightfit::internal::leave_no_partial_files()?;
    }
    // Of several processes, only the first prints and has a result.
    let is_leader = group.as_ref().is_none_or(|group| group.rank() == 0);
    tightfit::internal::set_quiet(!is_leader);

    let signals = StopOnSignal::default();
    let mut progress = Progress::new(Message::to_string);
    let handler = |event: Event| {
        signals.observe(&event);
        if draws_progress || matches!(event, Event::Warning { .. }) {
            progress.show(&event);
        }
        Python::attach(|py| {
            if let Err(error) = on_event.call1(py, (json!(event).to_string(),)) {
                error.write_unraisable(py, None);
            }
        });
    };

    let result = py.detach(|| {
        let mut runner = Runner::new()
            .with_hub(&HuggingFaceHub)
            .with_host_bytes(tightfit_trainer::internal::resident_bytes().unwrap_or(0))
            .with_stop(signals.stop_signal())
            .on_event(handler);
        if let Some(group) = &group {
            runner = runner.with_peers(group, group.local_count);
        }
        run(&runner, name, &keywords)
    });
    let record = match result {
        Ok(outcome) if is_leader => json!({"outcome": outcome}),
        Ok(_) => json!({"outcome": {}}),
        Err(error) => json!({"error": describe(&error)}),
    };
    Ok(record.to_string())
}

fn run(runner: &Runner<'_>, name: &str, keywords: &Keywords) -> Result<Value, Error> {
    Ok(match name {
        "plan" => json!(runner.plan(&keywords.options()?)?),
        "largest_models" => json!(runner.largest_models(&keywords.options()?)?),
        "list_devices" => json!(tightfit::internal::list_devices()),
        "devices" => json!({"devices": runner.devices()}),
        "list_models" => json!(tightfit::internal::list_models()),
        "train" => {
            let options = keywords.train_options()?;
            if options.dry_run { json!(runner.dry_run(&options)?) } else { json!(runner.train(&options)?) }
        }
        "evaluate" => {
            let options: EvalOptions = keywords.options()?;
            if options.others.is_empty() { json!(runner.evaluate(&options)?) } else { json!(runner.compare(&options)?) }
        }
        "generate" => json!(runner.generate(&keywords.options()?)?),
        "export" => json!(runner.export(&keywords.options()?)?),
        "quantize" => json!(runner.quantize(&keywords.options()?)?),
        _ => return Err(Error::Usage(format!("there is no job called `{name}`").into())),
    })
}

/// An error with the name of the Python exception that stands for it.
fn describe(error: &Error) -> Value {
    let exception = match (error.kind(), error) {
        (ErrorKind::Usage, _) => "UsageError",
        (ErrorKind::WillNotFit, _) => "WillNotFit",
        (ErrorKind::Stopped, _) => "Stopped",
        (_, Error::RunDiverged(_) | Error::Diverged { .. }) => "Diverged",
        _ => "Error",
    };
    let plan = match error {
        Error::WillNotFit { plan, .. } => plan.as_ref(),
        _ => None,
    };
    // Python prints an uncaught exception as it is, and the text may quote a file.
    let message = tightfit::internal::inert(&error.to_string());
    json!({"exception": exception, "message": message, "plan": plan})
}
