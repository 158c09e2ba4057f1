//! Reading and writing, against Hugging Face's own crate and damaged files.

use std::io::Write;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tightfit_store::internal::{AtomicFile, Dtype, Header, TensorFile, TensorFileWriter, TensorInfo, TensorWriter};
use tightfit_testkit::{Tensors, assert_close, assert_error, fixture};

/// A safetensors file that has this header and no data.
fn with_header(json: &str) -> Vec<u8> {
    [&(json.len() as u64).to_le_bytes()[..], json.as_bytes()].concat()
}

#[test]
fn slices_of_python_files_read_as_the_reference_reads_them() {
    for (file, name) in [("llama/model.safetensors", "model.embed_tokens.weight"), ("adam.safetensors", "gradients")] {
        let ours = TensorFile::open(&fixture(file)).unwrap();
        let tensor = ours.tensor(name).unwrap();
        let theirs = Tensors::open(fixture(file)).floats(name);
        let mut values = vec![0.0; theirs.len() - 5];
        ours.read_floats(tensor, 5, &mut values).unwrap();
        assert_close(name, &values, theirs.iter().skip(5), 0.0);
        assert_error(ours.read_floats(tensor, 6, &mut values), &[name, "has only"]);
    }
}

#[test]
fn the_reference_reads_what_we_write() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/tensors.safetensors");
    let tensors = [TensorInfo::new("z \"quoted\"", Dtype::F32, &[1, 2]), TensorInfo::new("a", Dtype::F16, &[])];
    let mut writer = TensorWriter::new(AtomicFile::create(&path).unwrap(), tensors, &[("format", "pt")]).unwrap();
    writer.write_all(bytemuck::cast_slice(&[1.5f32, -2.0])).unwrap();
    // This is 1.0 in f16.
    writer.write_all(&[0x00, 0x3C]).unwrap();
    assert!(writer.write_all(&[0]).is_err());
    writer.finish().unwrap().commit().unwrap();

    assert_close("floats", &Tensors::open(&path).floats("z \"quoted\""), &[1.5, -2.0], 0.0);
    let file = TensorFile::open(&path).unwrap();
    assert_eq!(file.read_finite(file.tensor("a").unwrap()).unwrap(), [1.0]);
    assert_eq!(file.header().metadata("format"), Some("pt"));
}

#[test]
fn a_stream_that_lacks_declared_bytes_cannot_be_finished() {
    let writer = TensorWriter::new(Vec::new(), [TensorInfo::new("a", Dtype::U8, &[1])], &[]).unwrap();
    assert_error(writer.finish(), &["1 declared bytes were never written"]);
}

#[test]
fn tensors_filled_in_any_order_are_aligned_and_must_be_complete() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tensors.safetensors");
    let start = || {
        let tensors = vec![TensorInfo::new("odd", Dtype::U8, &[3]), TensorInfo::new("wide", Dtype::F32, &[1])];
        let mut writer = TensorFileWriter::create(&path, tensors, &[]).unwrap();
        writer.append("odd", &[1]).unwrap();
        writer.append("wide", &2.5f32.to_le_bytes()).unwrap();
        writer
    };
    assert_error(start().finish(), &["`odd` was never completed"]);
    assert_error(start().append("odd", &[0; 3]), &["`odd` has no room"]);
    let mut writer = start();
    writer.append("odd", &[2, 3]).unwrap();
    writer.finish().unwrap().commit().unwrap();
    assert_eq!(Tensors::open(&path).bytes("odd"), [1, 2, 3]);
    assert_close("wide", &Tensors::open(&path).floats("wide"), &[2.5], 0.0);
    assert_eq!(TensorFile::open(&path).unwrap().header().tensors()[0].name(), "wide");
}

#[test]
fn an_abandoned_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kept");
    std::fs::write(&path, "old").unwrap();
    AtomicFile::create(&path).unwrap().write_all(b"new").unwrap();
    assert_eq!(std::fs::read(&path).unwrap(), b"old");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn damaged_files_are_named_with_their_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let whole = std::fs::read(fixture("llama/model.safetensors")).unwrap();
    let entry =
        |shape: &str, from, to: u64| format!(r#"{{"dtype":"F32","shape":{shape},"data_offsets":[{from},{to}]}}"#);
    let cases = [
        (whole[..whole.len() - 1].to_vec(), "cut off inside tensor `model.norm.weight`"),
        (whole[..100].to_vec(), "cut off inside its header"),
        (Vec::new(), "cut off"),
        ([&whole[..], &[0]].concat(), "1 bytes follow"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "git lfs pull"),
        (vec![0xFF; 16], "header claims"),
        (with_header(&format!(r#"{{"a":{}}}"#, entry("[2]", 0, 4))), "`a` is F32 [2]"),
        (with_header(&format!(r#"{{"a":{}}}"#, entry("[4294967296,4294967296]", 0, u64::MAX))), "`a` is F32"),
        (with_header(&format!(r#"{{"a":{},"b":{}}}"#, entry("[2]", 0, 8), entry("[1]", 4, 8))), "`b` starts at byte 4"),
        (with_header(&format!(r#"{{"a":{},"a":{}}}"#, entry("[1]", 0, 4), entry("[1]", 4, 8))), "`a` is listed twice"),
        (with_header(r#"{"a":{"dtype":"Q3"}}"#), "tensor `a`: unknown variant `Q3`"),
    ];
    for (bytes, cause) in cases {
        std::fs::write(&path, bytes).unwrap();
        assert_error(TensorFile::open(&path), &["model.safetensors", cause]);
    }
}

fn repeatable_cases() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(repeatable_cases())]

    #[test]
    fn a_changed_header_is_refused_or_still_accounts_for_every_byte(at in 8..150usize, byte in 32..127u8) {
        let mut bytes = std::fs::read(fixture("adam.safetensors")).unwrap();
        bytes[at] = byte;
        let mut rest = &bytes[..];
        if let Ok(header) = Header::read(&mut rest, Path::new("changed")) {
            prop_assert_eq!(header.tensors().iter().map(TensorInfo::bytes).sum::<usize>(), rest.len());
        }
    }
}
