use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{Adam, Precision, Settings};
use tightfit_testkit::{Tensors, assert_error, fixture};

use crate::{every_packed_precision, noisy_gradients};

const STORED: &str = "stored/optimizer-v1.safetensors";

fn bytes(adam: &Adam) -> Vec<u8> {
    let mut bytes = Vec::new();
    adam.write_to(&mut bytes).map(|()| bytes).unwrap()
}

#[test]
fn a_run_that_is_saved_and_loaded_equals_an_unbroken_one_at_any_thread_count() {
    let gradients: Vec<_> = noisy_gradients(140_001, 6).collect();
    let pools = [1, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for precision in every_packed_precision().into_iter().chain([Precision::BITS_32]) {
        let run = |break_at| {
            let mut adam = Adam::new(Settings::default().with_statistics(0.3)).unwrap();
            let group = adam
                .add_group(
                    Settings::default().with_precision(precision).with_seed(u64::MAX).with_learning_rate(0.1 / 3.0),
                )
                .unwrap();
            let (handle, mut weights, mut small) =
                (adam.add_to(group, "w", 140_001).unwrap(), vec![bf16::ONE; 140_001], [0.0f32; 3]);
            adam.add("__metadata__", 3).unwrap();
            for (step, gradient) in gradients.iter().enumerate() {
                if step == break_at {
                    adam = Adam::read_from(&bytes(&adam)[..]).unwrap();
                }
                pools[usize::from(step >= break_at)]
                    .install(|| adam.step_tensor(handle, &mut weights, gradient, 1.0))
                    .unwrap();
                adam.step_tensor("__metadata__", &mut small, &gradient[..3], 1.0).unwrap();
            }
            (bytes(&adam), weights, small)
        };
        assert!(run(3) == run(usize::MAX), "{precision:?}");
    }
}

/// What the stored file holds: three steps on a tensor in each of these.
fn stored_run() -> (Adam, Vec<String>) {
    let mut adam = Adam::new(Settings::default()).unwrap();
    let add = |(number, precision)| {
        let (group, name) =
            (adam.add_group(Settings::default().with_precision(precision)).unwrap(), format!("w{number}"));
        adam.add_to(group, &name, 200).unwrap();
        noisy_gradients(200, 3)
            .for_each(|gradient| adam.step_tensor(&name, &mut [0.0f32; 200], &gradient, 1.0).unwrap());
        name
    };
    let names = every_packed_precision().into_iter().chain([Precision::BITS_32]).enumerate().map(add).collect();
    (adam, names)
}

#[test]
fn the_first_version_still_loads_with_the_moments_that_it_had() {
    let ((mut today, names), mut stored) = (stored_run(), Adam::load(fixture(STORED)).unwrap());
    for name in &names {
        let [ours, theirs] = [&mut today, &mut stored].map(|adam| {
            let mut change = [0.0f32; 200];
            adam.step_tensor(name, &mut change, &[0.0f32; 200], 1.0).map(|()| change).unwrap()
        });
        // Another instruction set may round a few values the other way.
        let same = ours.iter().zip(&theirs).filter(|(ours, theirs)| (*ours - *theirs).abs() < 1e-6).count();
        assert!(same >= 195 && stored.steps(name).unwrap() == 4, "{name}: {same}");
    }
}

#[test]
fn a_saved_file_is_ordinary_safetensors_and_a_reader_stops_after_it() {
    let (folder, (adam, _)) = (tempfile::tempdir().unwrap(), stored_run());
    let path = folder.path().join("optimizer.safetensors");
    adam.save(&path).unwrap();
    let file = Tensors::open(&path);
    assert_eq!(file.names().iter().map(|name| file.bytes(name).len()).sum::<usize>(), adam.state_bytes());
    let stream = [bytes(&adam), b"more".into()].concat();
    let mut rest = &stream[..];
    assert!(Adam::read_from(&mut rest).unwrap() == adam && Adam::load(&path).unwrap() == adam && rest == b"more");
}

#[test]
fn damaged_and_foreign_files_are_refused() {
    let mut adam = Adam::new(Settings::default()).unwrap();
    adam.add("w", 4096).unwrap();
    let whole = bytes(&adam);
    let changed = |from: &str, to: &str| {
        let at = whole.windows(from.len()).rposition(|window| window == from.as_bytes()).unwrap();
        Adam::read_from(&[&whole[..at], to.as_bytes(), &whole[at + from.len()..]].concat()[..])
    };
    assert_error(changed("version\":\"1", "version\":\"2"), &["version is 2", "newer"]);
    assert_error(changed("4096,\\\"group", "9096,\\\"group"), &["w.moments", "size"]);
    assert_error(changed("block\\\":128", "block\\\":127"), &["block size"]);
    assert_error(changed("block\\\":128", "block\\\": 16"), &["w.moments", "size"]);
    assert_error(changed("group\\\":0", "group\\\":1"), &["no group"]);
    assert_error(Adam::read_from(&whole[..whole.len() - 1]), &["cut off", "w.moments"]);
    assert_error(Adam::load(fixture("adam.safetensors")), &["adam.safetensors", "no format version"]);
    for (scale, bad) in [(0, f32::NAN), (1088, f32::INFINITY), (1088, -1.0)] {
        let (mut damaged, at) = (whole.clone(), whole.len() - adam.state_bytes() + scale);
        damaged[at..at + 8].copy_from_slice(&[bad.to_le_bytes(); 2].concat());
        assert_error(Adam::read_from(&damaged[..]), &["moments of `w`"]);
    }
}
