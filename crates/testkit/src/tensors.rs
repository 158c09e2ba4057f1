//! An independent reader of safetensors files.

use std::path::Path;

use ndarray::ArrayD;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// A safetensors file, read by Hugging Face's own crate.
pub struct Tensors(Vec<u8>);

impl Tensors {
    /// Reads the whole file.
    pub fn open(path: impl AsRef<Path>) -> Self {
        Self(std::fs::read(path).unwrap())
    }

    fn view(&self, name: &str) -> TensorView<'_> {
        SafeTensors::deserialize(&self.0).unwrap().tensor(name).unwrap()
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> Vec<String> {
        let file = SafeTensors::deserialize(&self.0).unwrap();
        let mut names: Vec<_> = file.iter().map(|(name, _)| name.into()).collect();
        names.sort();
        names
    }

    /// A tensor's bytes.
    pub fn bytes(&self, name: &str) -> &[u8] {
        self.view(name).data()
    }

    /// A tensor's type and shape, as in `F32 [2, 3]`.
    pub fn describe(&self, name: &str) -> String {
        let view = self.view(name);
        format!("{:?} {:?}", view.dtype(), view.shape())
    }

    /// The values of an F32 or BF16 tensor.
    pub fn floats(&self, name: &str) -> ArrayD<f32> {
        let view = self.view(name);
        let values = match view.dtype() {
            Dtype::F32 => view.data().chunks(4).map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap())).collect(),
            Dtype::BF16 => view.data().chunks(2).map(|bytes| f32::from_le_bytes([0, 0, bytes[0], bytes[1]])).collect(),
            other => panic!("{name} is {other:?}"),
        };
        ArrayD::from_shape_vec(view.shape(), values).unwrap()
    }

    /// Writes a copy to `path` with one tensor's bytes replaced by a vector of `dtype`, such as `"U8"`.
    pub fn save_replaced(&self, path: impl AsRef<Path>, name: &str, dtype: &str, bytes: &[u8]) {
        let dtype: Dtype = serde_json::from_value(dtype.into()).unwrap();
        let len = 8 * bytes.len() / dtype.bitsize();
        let replacement = TensorView::new(dtype, vec![len], bytes).unwrap();
        let mut views = Vec::new();
        for other in self.names() {
            let view = if other == name { replacement.clone() } else { self.view(&other) };
            views.push((other, view));
        }
        std::fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// Writes a copy to `path`. `edit` gives each tensor's new names: none to drop it, two to duplicate it.
    pub fn save_renamed(&self, path: impl AsRef<Path>, edit: impl Fn(&str) -> Vec<String>) {
        let mut views = Vec::new();
        for name in self.names() {
            for new_name in edit(&name) {
                views.push((new_name, self.view(&name)));
            }
        }
        let (_, header) = safetensors::SafeTensors::read_metadata(&self.0).unwrap();
        std::fs::write(path, safetensors::serialize(views, header.metadata().clone()).unwrap()).unwrap();
    }
}
