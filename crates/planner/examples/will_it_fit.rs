//! Plans each method for a model in this machine's memory. The model is a name, a size or the path of a `config.json`.

use std::error::Error;

use tightfit_planner::{Ceiling, Job, Method, Outline, Planner};

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1).unwrap_or("Llama-3.1-8B".into());
    let model = match Outline::parse(&name)? {
        Some(model) => model,
        None => Outline::read(name.as_ref())?,
    };
    let ceiling = Ceiling::this_machine().unwrap_or(Ceiling::budget(8 << 30));
    let gigabytes = |bytes: usize| bytes as f64 / 1e9;
    let parameters = model.parameters();
    println!("{name} has {parameters} parameters, and {} is {:.1} GB", ceiling.source, gigabytes(ceiling.bytes));

    let planner = Planner::new(&model, ceiling);
    for method in [Method::Full, Method::Lora, Method::Qlora] {
        let mut job = Job::default();
        job.method = method;
        let plan = planner.plan(&job)?;
        println!("{method:<6}{:>8.2} GB of tensors: {}", gigabytes(plan.peak_bytes), plan.verdict);
        if let Some(remedy) = plan.smallest_set {
            println!("      It fits with {}", remedy.flags);
        }
    }
    Ok(())
}
