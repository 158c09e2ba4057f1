//! AdamW against the CPU's, whose state file it shares.

use tightfit_lora::Adapter;
use tightfit_model::internal::Storage;
use tightfit_optim4bit::Precision;
use tightfit_quant_core::Format;
use tightfit_quant_core::half::bf16;
use tightfit_testbed::model::{Model, training_capacity};
use tightfit_testkit::{assert_error, values};
use tightfit_transformer::internal::{StoreMoments, Train, Update};

use crate::Rig;

const UPDATE: Update = Update { learning_rate: 0.01, lora_b_learning_rate: 0.03, gradient_scale: 0.5 };

/// Takes a step with made-up gradients of many sizes, some of them zero. Returns the parameters and the state file.
fn step(device: &mut (impl Train + StoreMoments), seed: u64) -> (Vec<f32>, Vec<u8>) {
    for gradient in device.download_gradients().unwrap().tensors_mut() {
        let random = values(gradient.len(), seed);
        for (index, (value, random)) in gradient.iter_mut().zip(random).enumerate() {
            *value = if index % 1000 < 150 { 0.0 } else { random * 0.5f32.powi(index as i32 % 13) };
        }
    }
    device.upload_gradients().unwrap();
    device.update(UPDATE).unwrap();

    let mut file = Vec::new();
    device.write_moments(&mut file).unwrap();
    let parameters = device.download_parameters().unwrap();
    let mut values: Vec<f32> = parameters.adapters.values().flat_map(Adapter::tensors).flatten().copied().collect();
    for weight in parameters.trained_weights.into_iter().flat_map(|weights| weights.values_mut()) {
        match weight.floats_mut::<bf16>() {
            Some(halves) => values.extend(halves.iter().map(|half| half.to_f32())),
            None => values.extend_from_slice(weight.floats_mut::<f32>().unwrap()),
        }
    }
    (values, file)
}

fn share_that_differs<T>(ours: &[T], theirs: &[T], is_same: impl Fn(&T, &T) -> bool) -> f64 {
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(theirs).filter(|(ours, theirs)| !is_same(ours, theirs)).count() as f64 / ours.len() as f64
}

#[test]
fn packed_moments_follow_the_cpus_and_their_files_go_both_ways() {
    let Some(rig) = Rig::find() else { return };
    for (precision, format) in
        [(Precision::BITS_4, Format::F32), (Precision::BITS_8, Format::F32), (Precision::BITS_4, Format::Bf16)]
    {
        let mut model = Model::new("llama").with_trained_weights();
        model.storage = Storage::new(None, Some(format));
        model.optimizer.precision = precision;
        let mut gpu = rig.decoder(&model, training_capacity(1, 0));
        let mut cpu = model.on_cpu(training_capacity(1, 0));
        for seed in 0..4 {
            let (ours, our_file) = step(gpu.device_mut(), seed);
            let (theirs, their_file) = step(cpu.device_mut(), seed);
            // The last bit of a quotient may tip a random rounding, of a moment or of a weight in bf16.
            let weights = share_that_differs(&ours, &theirs, |ours, theirs| (ours - theirs).abs() < 2e-6);
            let moments = share_that_differs(&our_file, &their_file, u8::eq);
            let what =
                format!("{precision:?} on {format}, step {seed}: {weights} of the weights, {moments} of the file");
            assert!(weights <= if format == Format::F32 { 0.0 } else { 1e-3 }, "{what}");
            assert!(moments < 0.05, "{what}");

            let file = if seed % 2 == 0 { our_file } else { their_file };
            gpu.device_mut().read_moments(&mut file.as_slice()).unwrap();
            cpu.device_mut().read_moments(&mut file.as_slice()).unwrap();
        }
    }
}

#[test]
fn a_gradient_that_is_not_finite_changes_nothing_and_another_runs_moments_are_refused() {
    let Some(rig) = Rig::find() else { return };
    let model = Model::new("llama").with_lora();
    let [mut disturbed, mut clean] = [(); 2].map(|()| rig.decoder(&model, training_capacity(1, 0)));
    let device = disturbed.device_mut();
    device.download_gradients().unwrap().tensors_mut().last().unwrap()[0] = f32::NAN;
    device.upload_gradients().unwrap();
    assert!(device.gradient_norm().unwrap().is_nan());
    assert!(device.update(UPDATE).is_err());
    assert!(step(device, 0) == step(clean.device_mut(), 0));

    let (_, other_file) = step(Model::new("gpt2").with_lora().on_cpu(training_capacity(1, 0)).device_mut(), 0);
    assert_error(device.read_moments(&mut other_file.as_slice()), &["this run's"]);
}
