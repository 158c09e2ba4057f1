//! A build without GPUs.

use tightfit_planner::Precision;

use super::GpuInfo;
use crate::Error;
use crate::engine::{Engine, Model};

pub fn list() -> Vec<GpuInfo> {
    Vec::new()
}

#[derive(Debug)]
pub enum Gpu {}

impl Gpu {
    pub fn open(_choose: impl FnOnce(&[GpuInfo]) -> Option<usize>) -> Result<Option<Self>, Error> {
        Ok(None)
    }

    pub fn best() -> Result<Self, Error> {
        Err(Self::missing(0))
    }

    pub fn missing(_number: usize) -> Error {
        Error::Machine("this build has no GPU back end. Build it with the feature `gpu`, or use the CPU".into())
    }

    pub fn info(&self) -> GpuInfo {
        match *self {}
    }

    pub fn available_bytes(&self) -> Option<usize> {
        match *self {}
    }

    pub fn product_rate(&self) -> f64 {
        match *self {}
    }

    pub fn ready(&mut self, _precision: Precision) -> Result<Vec<String>, Error> {
        match *self {}
    }

    pub fn into_engine<'a>(self, _model: Model<'a, '_>) -> Result<Box<dyn Engine + 'a>, Error> {
        match self {}
    }
}
