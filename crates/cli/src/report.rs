//! A plan, as text and as JSON.

use serde_json::{Map, Value, json};
use tightfit_model::Architecture;
use tightfit_planner::{Method, Plan, Verdict};

use crate::terminal::{bytes, count};
use crate::{Refusal, WILL_NOT_FIT};

fn verdict(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Fits => "fits",
        Verdict::Tight => "tight",
        Verdict::WontFit => "will not fit",
    }
}

/// `asked` is the method before `auto` was resolved.
pub fn plan_text(model: &str, architecture: &Architecture, asked: Method, plan: &Plan) -> String {
    let (recipe, job, peak) = (&plan.recipe, &plan.recipe.job, plan.peak());
    let reason = match (asked, job.method, plan.verdict) {
        (Method::Auto, Method::Lora, Verdict::Fits | Verdict::Tight) => " (auto: a float base fits)",
        (Method::Auto, _, _) => " (auto)",
        _ => "",
    };
    let trained = match job.method {
        Method::Full => "every weight".into(),
        _ => format!("adapters of rank {}, alpha {}, on {}", job.rank, recipe.alpha(), job.targets.join(",")),
    };
    let base = architecture.tensors().iter().find(|spec| spec.is_projection()).expect("a model has layers");
    let mut lines = vec![
        format!("Model      {model}: {}, {} parameters", architecture.family(), count(plan.params)),
        format!("Method     {}{reason}, base in {}", job.method, recipe.storage.format_of(base)),
        format!("Trained    {trained}: {} parameters", count(plan.trainable_params)),
        format!(
            "Optimizer  {}, with packed moments on {:.1}% of them",
            job.optimizer,
            100.0 * plan.packed_moments_share
        ),
        format!(
            "Batches    batch size {}, micro-batch {} (up to {} tokens), rows of up to {} tokens, checkpointing {}",
            job.batch_size,
            recipe.micro_batch(),
            count(recipe.shape.tokens),
            count(job.seq_len),
            if job.checkpointing { "on" } else { "off" }
        ),
        format!("\nMemory at its peak, in the {} phase:", peak.phase),
    ];
    for component in &peak.components {
        let bar = "#".repeat((40.0 * component.bytes as f64 / peak.bytes() as f64).round() as usize);
        lines.push(format!("  {:<12}{:>10}  {bar}", component.name, bytes(component.bytes)).trim_end().into());
    }
    lines.push(format!("  {:<12}{:>10}", "total", bytes(peak.bytes())));
    lines.push(format!(
        "\nVerdict    {}: {} of {} ({})",
        verdict(plan.verdict),
        bytes(peak.bytes()),
        bytes(plan.ceiling.bytes),
        plan.ceiling.source
    ));
    if !plan.remedies.is_empty() {
        lines.push("\nTo use less, least harmful first:".into());
    }
    for remedy in &plan.remedies {
        lines.push(format!(
            "  {:>10}  {:<12}  {}  ({})",
            bytes(remedy.peak_bytes),
            verdict(remedy.verdict),
            remedy.flags,
            remedy.description
        ));
    }
    lines.join("\n")
}

pub fn plan_json(model: &str, plan: &Plan) -> Value {
    let components: Map<_, _> =
        plan.peak().components.iter().map(|part| (part.name.clone(), part.bytes.into())).collect();
    let phases: Map<_, _> = plan.phases.iter().map(|phase| (phase.phase.to_string(), phase.bytes().into())).collect();
    json!({
        "model": model,
        "params": plan.params,
        "trainable_params": plan.trainable_params,
        "packed_moments_share": plan.packed_moments_share,
        "job": plan.recipe.job,
        "peak_bytes": plan.peak_bytes(),
        "peak_phase": plan.peak().phase,
        "components": components,
        "phases": phases,
        "ceiling": plan.ceiling,
        "verdict": plan.verdict,
        "remedies": plan.remedies,
    })
}

/// Fails, with its own exit code, if the plan does not fit.
pub fn require_fit(plan: &Plan) -> Result<(), Refusal> {
    if plan.verdict != Verdict::WontFit {
        return Ok(());
    }
    let advice = match plan.remedies.iter().find(|remedy| remedy.verdict != Verdict::WontFit) {
        Some(remedy) => format!("It fits with {}", remedy.flags),
        None => "Choose a smaller model, or allow more with --budget".into(),
    };
    let message = format!(
        "the run needs {}, but {} is {}. {advice}",
        bytes(plan.peak_bytes()),
        plan.ceiling.source,
        bytes(plan.ceiling.bytes)
    );
    Err(Refusal { code: WILL_NOT_FIT, message })
}
