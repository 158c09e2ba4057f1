//! The state file.

use rayon::ThreadPoolBuilder;
use serde_json::{Value, json};
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{Adam, Error, Group, Levels, MomentFormat, Precision, Settings};
use tightfit_testkit::{Tensors, assert_close, assert_error, fixture};

use crate::{every_packed_precision, noisy_gradients, saved_and_loaded, to_bytes, with_one_tensor};

#[test]
fn a_run_that_is_saved_and_loaded_equals_an_unbroken_one_at_any_thread_count() {
    const LEN: usize = 140_001;
    let mut gradients: Vec<_> = noisy_gradients(LEN, 6).collect();
    for gradient in &mut gradients {
        // Outliers give the state split blocks.
        for value in gradient.iter_mut().step_by(5000) {
            *value *= 1e12;
        }
    }
    let pool_before = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let pool_after = ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    for precision in every_packed_precision().into_iter().chain([Precision::BITS_32]) {
        let settings = Settings::default().with_precision(precision).with_seed(u64::MAX).with_learning_rate(0.1 / 3.0);
        let run = |reload_at| {
            let mut adam = Adam::new(Settings::default().with_statistics(0.3)).unwrap();
            let group = adam.add_group(settings).unwrap();
            let handle = adam.add_to(group, "w", LEN).unwrap();
            // Safetensors reserves this name for itself.
            adam.add("__metadata__", 3).unwrap();
            let mut weights = vec![bf16::ONE; LEN];
            let mut small = [0.0f32; 3];
            for (step, gradient) in gradients.iter().enumerate() {
                if step == reload_at {
                    adam = saved_and_loaded(&adam);
                }
                let pool = if step < reload_at { &pool_before } else { &pool_after };
                pool.install(|| adam.step_tensor(handle, &mut weights, gradient, 1.0)).unwrap();
                adam.step_tensor("__metadata__", &mut small, &gradient[..3], 1.0).unwrap();
            }
            (to_bytes(&adam), weights, small)
        };
        assert!(run(3) == run(usize::MAX), "{precision:?}");
    }
}

/// An optimizer that has taken three steps on a tensor in each precision.
fn short_run() -> Adam {
    let mut adam = Adam::new(Settings::default()).unwrap();
    for (number, precision) in every_packed_precision().into_iter().chain([Precision::BITS_32]).enumerate() {
        let group = adam.add_group(Settings::default().with_precision(precision)).unwrap();
        let handle = adam.add_to(group, &format!("w{number}"), 200).unwrap();
        for gradient in noisy_gradients(200, 3) {
            adam.step_tensor(handle, &mut [0.0f32; 200], &gradient, 1.0).unwrap();
        }
    }
    adam
}

/// Loads the file of an optimizer with one tensor, as if its writer had stored its first group's settings as `edit`
/// leaves them.
fn load_with_edited_settings(adam: &Adam, edit: impl FnOnce(&mut Value)) -> Result<Adam, Error> {
    let file = to_bytes(adam);
    let (header, moments) = file[size_of::<u64>()..].split_at(file.len() - size_of::<u64>() - adam.state_bytes());
    let mut header: Value = serde_json::from_slice(header).unwrap();
    let metadata = &mut header["__metadata__"];
    let mut contents: Value = serde_json::from_str(metadata["tightfit.optim4bit"].as_str().unwrap()).unwrap();
    edit(&mut contents["groups"][0]);

    let contents = contents.to_string();
    let checksum = crc32fast::hash(&[contents.as_bytes(), moments].concat());
    metadata["tightfit.optim4bit"] = json!(contents);
    metadata["tightfit.optim4bit.crc32"] = json!(format!("{checksum:08x}"));
    let header = header.to_string();
    let header_len = (header.len() as u64).to_le_bytes();
    Adam::read_from(&[&header_len[..], header.as_bytes(), moments].concat()[..])
}

#[test]
fn a_setting_that_a_file_lacks_takes_its_default() {
    let format = MomentFormat::bits_4(Levels::Linear);
    let kept = Settings::default().with_learning_rate(0.5).with_precision(Precision::new(format, format));
    let adam = with_one_tensor(kept.with_l2_decay(0.1).with_seed(7), 4096);
    let loaded = load_with_edited_settings(&adam, |settings| {
        let format = json!({"width": {"bits4": "linear"}});
        *settings = json!({"learning_rate": 0.5, "precision": {"first": format, "second": format}});
    });
    assert_eq!(loaded.unwrap().settings(Group::FIRST).unwrap(), kept);

    let adam = with_one_tensor(Settings::default().with_epsilon(1.0), 4096);
    let loaded = load_with_edited_settings(&adam, |settings| *settings = json!({}));
    assert_eq!(loaded.unwrap().settings(Group::FIRST).unwrap(), Settings::default());
}

#[test]
fn a_setting_that_this_version_does_not_know_is_refused() {
    let adam = with_one_tensor(Settings::default(), 3);
    assert_error(load_with_edited_settings(&adam, |settings| settings["amsgrad"] = json!(true)), &["amsgrad"]);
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
        assert!(saved_and_loaded(&stored) == stored);
    }
}

#[test]
fn a_negative_scale_in_the_first_version_is_still_damage() {
    let mut file = std::fs::read(fixture("stored/optimizer-v1.safetensors")).unwrap();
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
    let mut file = to_bytes(&adam);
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
    let adam = short_run();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("optimizer.safetensors");
    adam.save(&path).unwrap();
    let file = Tensors::open(&path);
    assert_eq!(file.names().iter().map(|name| file.bytes(name).len()).sum::<usize>(), adam.state_bytes());
    assert!(Adam::load(&path).unwrap() == adam);

    let stream = [to_bytes(&adam), b"more".into()].concat();
    let mut rest = &stream[..];
    assert!(Adam::read_from(&mut rest).unwrap() == adam);
    assert_eq!(rest, b"more");
}

#[test]
fn damaged_and_foreign_files_are_refused() {
    let adam = with_one_tensor(Settings::default(), 4096);
    let whole = to_bytes(&adam);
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
    // These are the offsets of the first scales of the first and of the second moment.
    for (offset, bad) in [(0, f32::NAN), (1088, f32::INFINITY)] {
        let mut damaged = whole.clone();
        let at = whole.len() - adam.state_bytes() + offset;
        damaged[at..at + 8].copy_from_slice(&[bad.to_le_bytes(); 2].concat());
        assert_error(Adam::read_from(&damaged[..]), &["moments of `w`"]);
    }
}
