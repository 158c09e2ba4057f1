//! Writes a large model with random weights, so that measuring one takes no download.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tightfit_bench::internal::{write_model, write_rows};
use tightfit_model::internal::SchemeWriter;
use tightfit_model::{Architecture, Outline};
use tightfit_planner::{Job, Quant};

#[derive(clap::Args)]
pub struct Options {
    /// A built-in model, such as Llama-3.1-8B
    model: String,
    /// A new folder. It also gets `rows.jsonl`, whose first row has --tokens tokens
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The length of the longest row
    #[arg(long, default_value_t = 512)]
    tokens: u16,
    /// Store the layers quantized: nf4, fp4, int4 or int8
    #[arg(long, value_name = "CODE")]
    quant: Option<Quant>,
    /// Give the model this many layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
}

pub fn run(options: &Options) -> Result<()> {
    let unknown = || format!("{} is not built in. See `tightfit plan --list-models`", options.model);
    let (id, mut config) = Outline::built_in_config(&options.model).with_context(unknown)?;
    if let Some(layers) = options.layers {
        let field = if config.contains_key("n_layer") { "n_layer" } else { "num_hidden_layers" };
        config.insert(field.into(), layers.into());
    }
    // A model that tightfit cannot run is refused before anything is written.
    let architecture = Architecture::from_config(&config, id.as_ref())?;
    let mut job = Job::default();
    job.quantization.quant = options.quant;
    if let Some(scheme) = job.storage(&architecture)?.quantization {
        SchemeWriter(scheme).add_to_config(&mut config);
    }
    ensure!(!options.out.exists(), "{} already exists. Choose another --out", options.out.display());
    write_model(&options.out, &config.into(), 0)?;
    write_rows(&options.out.join("rows.jsonl"), 4, options.tokens.into())
}

#[test]
fn a_quantized_model_of_eighty_layers_has_a_sane_loss_and_gradient() {
    use tightfit_bench::internal::LlamaSizes;
    use tightfit_quant_core::{Code, Scheme, Symmetry};
    use tightfit_trainer::options::TrainOptions;
    use tightfit_trainer::{Event, Runner};

    let sizes = LlamaSizes { vocabulary: 256, hidden: 64, intermediate: 192, layers: 80, heads: 2, kv_heads: 1 };
    let nf4 = Scheme::new(Code::Nf4).with_double_quant(true);
    for scheme in [nf4, Scheme::new(Code::Int8), Scheme::new(Code::Int4).with_symmetry(Symmetry::Affine)] {
        let folder = tempfile::tempdir().unwrap();
        let [model, rows, out] = ["model", "rows.jsonl", "out"].map(|name| folder.path().join(name));
        let mut config = sizes.untied_config();
        SchemeWriter(scheme).add_to_config(config.as_object_mut().unwrap());
        write_model(&model, &config, 0).unwrap();
        write_rows(&rows, 4, 24).unwrap();
        assert_eq!(Outline::open(&model).unwrap().quantization(), Some(scheme));

        let mut options = TrainOptions::new(model.to_str().unwrap(), rows, out);
        options.settings.steps = Some(1);
        let mut steps = Vec::new();
        let note_step = |event| {
            if let Event::Step(progress) = event {
                steps.push(progress.step);
            }
        };
        Runner::new().on_event(note_step).train(&options).unwrap();
        // A model that knows nothing has a loss near the logarithm of its vocabulary.
        assert!((steps[0].loss - 256f64.ln()).abs() < 0.5, "{scheme:?}: {steps:?}");
        assert!((1e-4..1e2).contains(&steps[0].gradient_norm), "{scheme:?}: {steps:?}");
    }
}
