//! Trains with progress, stops, resumes, generates and exports. Its arguments are a model's folder and a data file.

use tightfit_trainer::options::{ExportOptions, GenerateOptions, TrainOptions};
use tightfit_trainer::{ErrorKind, Event, Runner, StopSignal};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).unwrap_or("fixtures/llama".into());
    let data = std::env::args().nth(2).unwrap_or("fixtures/chats.jsonl".into());
    let out = tempfile::tempdir()?;
    let adapter = out.path().join("adapter").display().to_string();
    let mut options = TrainOptions::new(model, data, &adapter);
    options.settings.steps = Some(10);
    options.saving.resume = true;

    let stop = StopSignal::new();
    let show_progress = |event| {
        if let Event::Step(progress) = event {
            println!("step {}: loss {:.4}", progress.step.number, progress.step.loss);
            if progress.step.number == 4 {
                stop.stop();
            }
        }
    };
    match Runner::new().on_event(show_progress).with_stop(stop.clone()).train(&options) {
        Err(error) if error.kind() == ErrorKind::Stopped => println!("{error}"),
        other => drop(other?),
    }

    // The same options go on from the checkpoint that the stop left.
    let runner = Runner::new().on_event(show_progress);
    println!("resumed after step {}", runner.train(&options)?.resumed_after_step);

    let answer = runner.generate(&GenerateOptions::new(&adapter, "My parcel has not arrived."))?;
    println!("{:?}", answer.text().unwrap_or_default());
    runner.export(&ExportOptions::new(&adapter, out.path().join("model.gguf")))?;
    Ok(())
}
