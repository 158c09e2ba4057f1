use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{Adam, Precision, Settings};
use tightfit_testkit::{Tensors, assert_close, assert_error, fixture};

use crate::{every_packed_precision, noisy_gradients};

const STORED: &str = "stored/optimizer-v1.safetensors";

fn bytes(adam: &Adam) -> Vec<u8> {
    let mut bytes = Vec::new();
    adam.write_to(&mut bytes).map(|()| bytes).unwrap()
}

#[test]
fn a_run_that_is_saved_and_loaded_equals_an_unbroken_one_at_any_thread_count() {
    let mut gradients: Vec<_> = noisy_gradients(140_001, 6).collect();
    for gradient in &mut gradients {
        gradient.iter_mut().step_by(5000).for_each(|value| *value *= 1e12);
    }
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

/// Three steps on a tensor in each precision.
fn short_run() -> Adam {
    let mut adam = Adam::new(Settings::default()).unwrap();
    for (number, precision) in every_packed_precision().into_iter().chain([Precision::BITS_32]).enumerate() {
        let (group, name) =
            (adam.add_group(Settings::default().with_precision(precision)).unwrap(), format!("w{number}"));
        adam.add_to(group, &name, 200).unwrap();
        noisy_gradients(200, 3)
            .for_each(|gradient| adam.step_tensor(&name, &mut [0.0f32; 200], &gradient, 1.0).unwrap());
    }
    adam
}

/// Each file has beside it the change that its release made to each tensor in one more step, with no gradient.
#[test]
fn every_version_still_loads_with_the_moments_that_it_had() {
    for version in ["v1", "v2"] {
        let mut stored = Adam::load(fixture(&format!("stored/optimizer-{version}.safetensors"))).unwrap();
        let expected = Tensors::open(fixture(&format!("stored/optimizer-{version}-next-step.safetensors")));
        assert_eq!(expected.names().len(), stored.parameters().count());
        for name in expected.names() {
            let expected = expected.floats(&name);
            let mut change = vec![0.0f32; expected.len()];
            stored.step_tensor(&name, &mut change, &vec![0.0f32; expected.len()], 1.0).unwrap();
            assert_close(&name, &change, &expected, 1e-9);
            assert_eq!(stored.steps(&name).unwrap(), 4);
        }
        assert!(Adam::read_from(&bytes(&stored)[..]).unwrap() == stored);
    }
}

#[test]
fn a_negative_scale_in_the_first_version_is_still_damage() {
    let mut file = std::fs::read(fixture(STORED)).unwrap();
    let state_bytes = Adam::read_from(&file[..]).unwrap().state_bytes();
    // The first tensor has 8-bit moments. Two scales and 208 codes come before its second moment.
    let sign = file.len() - state_bytes + 2 * 4 + 208 + 3;
    file[sign] ^= 0x80;
    assert_error(Adam::read_from(&file[..]), &["moments of `w0`"]);
}

#[test]
fn no_flipped_bit_goes_unnoticed() {
    let mut adam = Adam::new(Settings::default().with_precision(Precision::BITS_4.with_packing_from(10))).unwrap();
    for (name, len) in [("packed", 40), ("plain", 3)] {
        adam.add(name, len).unwrap();
        for gradient in noisy_gradients(len, 3) {
            adam.step_tensor(name, &mut vec![0.0f32; len], &gradient, 1.0).unwrap();
        }
    }
    let mut file = bytes(&adam);
    for bit in 0..8 * file.len() {
        file[bit / 8] ^= 1 << (bit % 8);
        assert!(Adam::read_from(&file[..]).is_err(), "bit {bit}");
        file[bit / 8] ^= 1 << (bit % 8);
    }
    *file.last_mut().unwrap() ^= 1;
    assert_error(Adam::read_from(&file[..]), &["checksum"]);
}

#[test]
fn a_saved_file_is_ordinary_safetensors_and_a_reader_stops_after_it() {
    let (folder, adam) = (tempfile::tempdir().unwrap(), short_run());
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
    assert_error(changed("version\":\"2", "version\":\"3"), &["version is 3", "newer"]);
    assert_error(changed("4096,\\\"group", "9096,\\\"group"), &["w.moments", "size"]);
    assert_error(changed("block\\\":128", "block\\\":127"), &["block size"]);
    assert_error(changed("block\\\":128", "block\\\": 16"), &["w.moments", "size"]);
    assert_error(changed("group\\\":0", "group\\\":1"), &["no group"]);
    assert_error(Adam::read_from(&whole[..whole.len() - 1]), &["cut off", "w.moments"]);
    assert_error(Adam::load(fixture("adam.safetensors")), &["adam.safetensors", "no format version"]);
    for (scale, bad) in [(0, f32::NAN), (1088, f32::INFINITY)] {
        let (mut damaged, at) = (whole.clone(), whole.len() - adam.state_bytes() + scale);
        damaged[at..at + 8].copy_from_slice(&[bad.to_le_bytes(); 2].concat());
        assert_error(Adam::read_from(&damaged[..]), &["moments of `w`"]);
    }
}
