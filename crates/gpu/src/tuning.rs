//! Choosing the kernels of an adapter. A faster one must first give the plain one's results there.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tightfit_quant_core::internal::SumOrder;
use tightfit_quant_core::{Code, Format, Precision, Quantizer, Random, Scheme};
use tightfit_store::internal::{AtomicFile, read_json};
use tightfit_transformer::internal::Destination;

use crate::Error;
use crate::context::{Gpu, Heap, HeapPlan, Matrix};
use crate::kernels::{Arithmetic, Direction, Product, Tile};
use crate::packed::Packed;

/// The rows, inputs and outputs of the product that a kernel is checked on. Each leaves a tile and a step unfilled.
const CHECKED: [usize; 3] = [133, 200, 141];
/// The products that are timed: one with too few tiles to fill a large GPU, and one with enough.
const TIMED: [[usize; 3]; 2] = [[256, 256, 512], [512, 256, 2048]];
/// From this many outputs on, a product is more like the second.
const LARGE_OUTPUT: usize = 1 << 19;
const LEAST_TIME: Duration = Duration::from_millis(20);
/// A desktop resets a GPU that is busy with one submission for two seconds.
const SUBMISSION_SECONDS: f64 = 0.1;
/// The operations a second that are assumed of an adapter that has not been timed. A weak integrated GPU does this many.
const ASSUMED_RATE: f64 = 1e11;
/// The most that f16 may be off, as a share of the largest result. Each operand keeps eleven bits.
const F16_TOLERANCE: f32 = 2e-3;

/// What checking and timing an adapter has found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tuning {
    /// The fastest tile for each of the [`TIMED`] products.
    tiles: [Tile; 2],
    /// The operations a second of the larger one.
    rate: f64,
    /// The tiles that gave other results than the plain one.
    dropped: Vec<Tile>,
}

impl Tuning {
    pub fn untimed(tile: Tile) -> Self {
        Self { tiles: [tile; 2], rate: ASSUMED_RATE, dropped: Vec::new() }
    }

    /// The tile for an output of this size.
    pub fn tile(&self, rows: usize, columns: usize) -> Tile {
        let timed = self.tiles[usize::from(rows * columns >= LARGE_OUTPUT)];
        let [tile_rows, _] = timed.size();
        if 2 * rows <= tile_rows { Tile::PLAIN } else { timed }
    }

    /// The most operations that go into one submission.
    pub fn work_in_a_submission(&self) -> f64 {
        self.rate * SUBMISSION_SECONDS
    }

    /// Takes the fastest of the tiles whose `results` are the plain one's, to the bit.
    fn choose(bench: &mut impl Bench) -> Result<Self, Error> {
        let plain = bench.results(Tile::PLAIN)?.ok_or(Error::Refused { reason: "its plain product failed".into() })?;
        let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
        let mut tuning = Self::untimed(Tile::PLAIN);
        let mut best_rates = [0.0; 2];
        for tile in Tile::ALL {
            if bench.results(tile)?.is_none_or(|results| bits(&results) != bits(&plain)) {
                tuning.dropped.push(tile);
                continue;
            }
            for (size, best_rate) in best_rates.iter_mut().enumerate() {
                let rate = bench.rate(tile, TIMED[size])?;
                if rate > *best_rate {
                    *best_rate = rate;
                    tuning.tiles[size] = tile;
                }
            }
        }
        tuning.rate = best_rates[1];
        Ok(tuning)
    }
}

/// Runs products in any tile.
trait Bench {
    /// The results of the [`CHECKED`] product, or `None` if the driver refuses the tile.
    fn results(&mut self, tile: Tile) -> Result<Option<Vec<f32>>, Error>;

    /// The operations a second.
    fn rate(&mut self, tile: Tile, shape: [usize; 3]) -> Result<f64, Error>;
}

impl Bench for Gpu {
    fn results(&mut self, tile: Tile) -> Result<Option<Vec<f32>>, Error> {
        self.tuning = Tuning::untimed(tile);
        let sample = Sample::new(self, CHECKED)?;
        self.attempt(|gpu| sample.results(gpu, Precision::F32))
    }

    fn rate(&mut self, tile: Tile, shape: [usize; 3]) -> Result<f64, Error> {
        self.tuning = Tuning::untimed(tile);
        let sample = Sample::new(self, shape)?;
        let seconds = self.seconds_for(LEAST_TIME, |gpu| sample.multiply(gpu, Direction::Forward, Precision::F32))?;
        Ok(sample.operations() / seconds)
    }
}

/// The size of the cooperative matrices that a product in f16 runs on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fragments {
    pub side: usize,
    /// The threads of four subgroups.
    pub threads: usize,
}

/// An adapter's cooperative matrices.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cooperative {
    /// It has none, or none that work.
    Absent,
    Unchecked(Fragments),
    Checked(Fragments),
}

impl Cooperative {
    pub fn new(side: Option<u32>, subgroup_size: u32) -> Self {
        side.map_or(Self::Absent, |side| {
            Self::Unchecked(Fragments { side: side as usize, threads: 4 * subgroup_size as usize })
        })
    }

    pub fn fragments(self) -> Option<Fragments> {
        if let Self::Checked(fragments) = self { Some(fragments) } else { None }
    }
}

impl Gpu {
    /// Chooses the tiles, or reads the choice that was made for this adapter and driver.
    pub(crate) fn tune(&mut self, cache_folder: Option<&Path>) -> Result<(), Error> {
        let path = cache_folder.map(|folder| self.cache_file(folder));
        let cached = path.as_ref().and_then(|path| read_json::<Tuning>(path).ok());
        self.tuning = match cached.filter(|tuning| tuning.rate > 0.0) {
            Some(tuning) => tuning,
            None => {
                let tuning = Tuning::choose(self)?;
                // Without its file, the choice is only made again.
                let _ = path.map(|path| save(&tuning, &path));
                tuning
            }
        };
        for [rows, columns] in self.tuning.dropped.iter().map(|tile| tile.size()) {
            let name = &self.info().name;
            self.notes.push(format!("The product's {rows} x {columns} tile is wrong on {name}, and is not used"));
        }
        self.free_dropped()
    }

    fn cache_file(&self, folder: &Path) -> PathBuf {
        let info = self.info();
        let kernel = &Tile::source();
        let key = [&info.name, info.backend, &info.driver, env!("CARGO_PKG_VERSION"), kernel].join("\n");
        folder.join(format!("gpu-{:016x}.json", xxhash_rust::xxh3::xxh3_64(key.as_bytes())))
    }

    /// The operations a second of a large product with an NF4 weight in f32, as they were timed when it was first opened.
    pub fn product_rate(&self) -> f64 {
        self.tuning.rate
    }

    /// Readies the kernels of a precision. If those of f16 turn out wrong here, it leaves a [note](Self::take_notes), and
    /// their products run in f32.
    ///
    /// # Errors
    /// If the adapter lacks the precision, or has failed.
    pub fn ready(&mut self, precision: Precision) -> Result<(), Error> {
        self.info().require(precision)?;
        let (Precision::F16, Cooperative::Unchecked(fragments)) = (precision, self.cooperative) else { return Ok(()) };
        let sample = Sample::new(self, CHECKED)?;
        let plain = sample.results(self, Precision::F32)?;
        self.cooperative = Cooperative::Checked(fragments);
        let fast = self.attempt(|gpu| sample.results(gpu, Precision::F16))?;
        if !fast.is_some_and(|fast| is_close(&fast, &plain)) {
            self.cooperative = Cooperative::Absent;
            self.notes.push(format!("The product in f16 is wrong on {}, so f32 is used instead", self.info().name));
        }
        drop(sample);
        self.free_dropped()
    }

    /// The time that `work` takes, measured over at least `least_time` once its kernels are compiled.
    pub(crate) fn seconds_for(&mut self, least_time: Duration, work: impl Fn(&mut Self)) -> Result<f64, Error> {
        work(self);
        self.finish()?;
        let mut repeats = 1;
        loop {
            let started = Instant::now();
            (0..repeats).for_each(|_| work(self));
            self.finish()?;
            if started.elapsed() >= least_time {
                return Ok(started.elapsed().as_secs_f64() / f64::from(repeats));
            }
            repeats *= 4;
        }
    }
}

fn is_close(fast: &[f32], plain: &[f32]) -> bool {
    let largest = plain.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    fast.iter().zip(plain).all(|(fast, plain)| (fast - plain).abs() <= F16_TOLERANCE * largest)
}

fn save(tuning: &Tuning, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    std::fs::create_dir_all(path.parent().expect("it is in a folder"))?;
    let mut file = AtomicFile::create(path)?;
    file.write_all(&serde_json::to_vec(tuning)?)?;
    Ok(file.commit()?)
}

/// A linear layer in NF4 with random values.
pub(crate) struct Sample {
    weight: Packed,
    x: Matrix,
    y: Matrix,
    _heap: Heap,
}

impl Sample {
    pub fn new(gpu: &mut Gpu, [rows, inputs, outputs]: [usize; 3]) -> Result<Self, Error> {
        let random = Random::new(0);
        let fill = |start: usize, out: &mut [f32]| {
            for (value, position) in out.iter_mut().zip(start as u64..) {
                *value = random.uniform(position) - 0.5;
            }
            Ok::<_, Error>(())
        };
        let format = Format::from(Scheme::new(Code::Nf4).with_double_quant(true));
        let mut plan = HeapPlan::default();
        let weight = Packed::new(format, &[outputs, inputs], &mut |len| plan.take(len))?;
        let [x, y] = [inputs, outputs].map(|columns| plan.take_floats(rows * columns).matrix(rows, columns));
        let heap = gpu.allocate(plan, "a product to time")?;
        weight.upload(gpu, &Quantizer::new(format).pack_with(&[outputs, inputs], fill)?);
        let mut values = vec![0.0; rows * inputs];
        fill(0, &mut values)?;
        gpu.write(bytemuck::cast_slice(&values), x.buffer);
        Ok(Self { weight, x, y, _heap: heap })
    }

    /// Going backward replaces `x`.
    pub fn multiply(&self, gpu: &mut Gpu, direction: Direction, precision: Precision) {
        let (left, out) = if direction == Direction::Forward { (self.x, self.y) } else { (self.y, self.x) };
        let arithmetic = Arithmetic { precision, order: SumOrder::Fastest };
        gpu.multiply(Product::new(direction, left, &self.weight), Destination::Set(out), arithmetic);
    }

    pub fn operations(&self) -> f64 {
        2.0 * (self.x.rows * self.x.columns * self.y.columns) as f64
    }

    /// What comes of going forward and then backward. `x` is put back afterwards.
    fn results(&self, gpu: &mut Gpu, precision: Precision) -> Result<Vec<f32>, Error> {
        let mut original = vec![0; self.x.buffer.len];
        gpu.read(self.x.buffer, &mut original)?;
        self.multiply(gpu, Direction::Forward, precision);
        self.multiply(gpu, Direction::Backward, precision);
        let mut results = vec![0.0; self.x.rows * self.x.columns];
        gpu.read(self.x.buffer, bytemuck::cast_slice_mut(&mut results))?;
        gpu.write(&original, self.x.buffer);
        Ok(results)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An adapter on which larger tiles are faster, but the largest is a bit off and the wide one does not compile.
    struct Faulty;

    impl Bench for Faulty {
        fn results(&mut self, tile: Tile) -> Result<Option<Vec<f32>>, Error> {
            let last = if tile == Tile::Large { 2f32.next_up() } else { 2.0 };
            Ok((tile != Tile::Wide).then(|| vec![1.0, last]))
        }

        fn rate(&mut self, tile: Tile, [rows, ..]: [usize; 3]) -> Result<f64, Error> {
            let [tile_rows, _] = tile.size();
            Ok(if rows == TIMED[0][0] { 1.0 / tile_rows as f64 } else { tile_rows as f64 })
        }
    }

    #[test]
    fn the_fastest_tile_that_is_right_is_chosen_for_each_size() {
        let expected =
            Tuning { tiles: [Tile::Small, Tile::Medium], rate: 64.0, dropped: vec![Tile::Wide, Tile::Large] };
        assert_eq!(Tuning::choose(&mut Faulty), Ok(expected));
    }

    #[test]
    fn f16_may_differ_by_its_rounding_and_no_more() {
        assert!(is_close(&[10.01, 0.0], &[10.0, 0.001]));
        assert!(!is_close(&[10.0, 0.1], &[10.0, 0.001]));
        assert!(!is_close(&[10.0, f32::NAN], &[10.0, 0.001]));
    }
}
