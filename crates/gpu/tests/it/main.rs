//! The GPU against naive references, the CPU and the Python stack. Without an adapter, each test says that it is skipped.

mod awkward;
mod failures;
mod families;
mod optimizer;
mod passes;
mod tensors;

use tightfit_gpu::internal::{GpuModel, Placement, Tile};
use tightfit_gpu::{Adapter, Gpu, Options};
use tightfit_model::Streamed;
use tightfit_testbed::model::Model;
use tightfit_transformer::internal::{Capacity, Decoder};

/// An adapter, and how a test opens it and puts models on it.
#[derive(Clone)]
struct Rig {
    adapter: Adapter,
    options: Options,
    streamed: Streamed,
}

impl Rig {
    /// The best adapter, under wgpu's default limits and with every weight resident.
    fn find() -> Option<Self> {
        let Ok(adapter) = Adapter::best() else {
            tightfit_testkit::skip_without_gpu();
            return None;
        };
        let mut options = Options::default();
        options.cache_folder = None;
        options.has_default_limits = true;
        options.tile = Some(Tile::PLAIN);
        Some(Self { adapter, options, streamed: Streamed::Nothing })
    }

    /// With the adapter's own limits, if it has cooperative matrices.
    fn with_f16(mut self) -> Option<Self> {
        self.options.has_default_limits = false;
        self.adapter.info().require(tightfit_quant_core::Precision::F16).is_ok().then_some(self)
    }

    fn with_tile(&self, tile: Tile) -> Self {
        let mut rig = self.clone();
        rig.options.tile = Some(tile);
        rig
    }

    fn streaming(&self, streamed: Streamed) -> Self {
        Self { streamed, ..self.clone() }
    }

    fn open(&self) -> Gpu {
        Gpu::open_with(&self.adapter, &self.options).unwrap()
    }

    fn decoder<'a>(&self, model: &'a Model, capacity: Capacity) -> Decoder<'a, GpuModel<'a>> {
        let placement = Placement { storage: model.storage, streamed: self.streamed, stash_folder: None };
        let device = GpuModel::for_training(
            self.open(),
            model.architecture(),
            model.base(self.streamed),
            model.adapters.clone(),
            placement,
            model.optimizer,
            model.trains_weights,
        );
        model.decoder(device.unwrap(), capacity)
    }
}
