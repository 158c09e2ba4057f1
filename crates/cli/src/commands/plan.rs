//! `tightfit plan`.

use anyhow::Result;
use tightfit_planner::{Device, Message};
use tightfit_trainer::Error;
use tightfit_trainer::internal::{bytes, count};
use tightfit_trainer::options::PlanOptions;

use super::Console;
use crate::{catalog, report};

pub fn run(options: &PlanOptions, console: &Console<'_>) -> Result<()> {
    let outcome = console.runner().with_host_bytes(console.host.bytes).plan(options)?;
    console.print(&outcome, |outcome| {
        let comparisons = report::comparisons_text(&outcome.first.plan, &outcome.grid);
        let mut text = format!("{}\n{comparisons}", report::plan_text(&outcome.first));
        if let Some(forecast) = &outcome.forecast {
            text += &format!("\n\n{}", report::forecast_text(outcome, forecast));
        }
        text
    })?;
    refuse_if(outcome.refusal())
}

pub fn largest_models(options: &PlanOptions, console: &Console<'_>) -> Result<()> {
    let largest = console.runner().with_host_bytes(console.host.bytes).largest_models(options)?;
    console.print(&largest, report::largest_models_text)?;
    refuse_if(largest.refusal())
}

fn refuse_if(refusal: Option<Message>) -> Result<()> {
    match refusal {
        // The plan has been printed, so the error does not carry it.
        Some(problem) => Err(Error::WillNotFit { problem, plan: None }.into()),
        None => Ok(()),
    }
}

pub fn list_devices(console: &Console<'_>) -> Result<()> {
    console.print(&catalog::list_devices(), |list| {
        let line = |device: &Device| format!("{:<16}{:>10} usable", device.name, bytes(device.usable_bytes));
        list.devices.iter().map(line).collect::<Vec<_>>().join("\n")
    })
}

pub fn list_models(console: &Console<'_>) -> Result<()> {
    console.print(&catalog::list_models(), |list| {
        let mut text = String::new();
        for model in &list.models {
            text += &format!("{:<40}{:<14}{:>16}\n", model.id, model.family, count(model.params));
        }
        format!("{text}\nA config.json may have the model_type {}", list.families.join(", "))
    })
}
