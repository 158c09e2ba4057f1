//! The layer loop on tiny random models, on the CPU and on a naive second device.

mod devices;
mod families;
mod generation;
mod offloading;
mod passes;
mod python;
