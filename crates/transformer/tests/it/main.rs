//! The layer loop on tiny random models, on the CPU and on a naive second device.

mod devices;
mod generation;
mod model;
mod naive;
mod offloading;
mod passes;
mod python;
