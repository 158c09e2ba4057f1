//! AdamW with packed moments, which updates candle's variables in place.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DType, InplaceOp2, Layout, Result, Tensor, TensorId, Var, bail};
use candle_nn::{Optimizer, ParamsAdamW, VarMap};
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{Adam, Group, LARGEST_NORM, Settings, Update, clip_factor, squared_norm};

use crate::packed::{values, with_values};
use crate::{failure, require_cpu};

/// A stand-in for `candle_nn::AdamW` in about 1.1 bytes of state a weight, for f32 and bf16 variables.
///
/// A step updates every variable or, if a gradient is missing or not finite, none.
#[derive(Debug)]
pub struct AdamW4bit {
    adam: Adam,
    variables: BTreeMap<String, Var>,
    /// Those that may go without a gradient.
    optional: HashSet<TensorId>,
    learning_rate: f64,
}

impl AdamW4bit {
    /// An optimizer of named variables, with any of `optim4bit`'s settings. Integer variables are passed over.
    pub fn with_settings(variables: impl IntoIterator<Item = (String, Var)>, settings: Settings) -> Result<Self> {
        let mut variables: Vec<_> = variables.into_iter().filter(|(_, variable)| variable.dtype().is_float()).collect();
        variables.sort_by(|one, other| one.0.cmp(&other.0));
        let (mut adam, mut seen) = (Adam::new(settings).map_err(failure)?, HashSet::new());
        for (name, variable) in &variables {
            require_cpu(&format!("`{name}`"), variable.device())?;
            if !matches!(variable.dtype(), DType::F32 | DType::BF16) {
                bail!("`{name}` is {:?}, but must be F32 or BF16", variable.dtype());
            } else if !seen.insert(variable.id()) {
                bail!("`{name}` was given twice");
            }
            adam.add(name, variable.elem_count()).map_err(failure)?;
        }
        let variables = variables.into_iter().collect();
        Ok(Self { adam, variables, optional: HashSet::new(), learning_rate: settings.learning_rate() })
    }

    /// The same for all of a map's variables.
    pub fn from_var_map(map: &VarMap, settings: Settings) -> Result<Self> {
        Self::with_settings(map.data().lock().map_err(failure)?.clone(), settings)
    }

    /// Lets these variables go without a gradient, as those of an expert do when no token is routed to it. A step then
    /// leaves them as they are.
    pub fn with_optional<'a>(mut self, variables: impl IntoIterator<Item = &'a Var>) -> Self {
        self.optional.extend(variables.into_iter().map(|variable| variable.id()));
        self
    }

    /// [`step`](Optimizer::step), with the gradients scaled down together to at most `max_norm`. Returns their norm.
    ///
    /// # Errors
    ///
    /// If a gradient is not finite, or a variable that is not [optional](Self::with_optional) has none. Nothing is
    /// changed then.
    pub fn step_clipped(&mut self, gradients: &GradStore, max_norm: f64) -> Result<f64> {
        if max_norm.is_nan() || max_norm <= 0.0 {
            bail!("the largest norm is {max_norm}, but must be above 0");
        }
        self.adam.set_learning_rate(Group::FIRST, self.learning_rate).map_err(failure)?;
        let (mut updates, mut sum) = (Vec::new(), 0.0);
        for (name, variable) in &self.variables {
            let Some(gradient) = gradients.get(variable) else { continue };
            if gradient.dims() != variable.dims() {
                bail!("`{name}` has shape {:?}, and its gradient {:?}", variable.dims(), gradient.dims());
            }
            let gradient = gradient.to_dtype(variable.dtype())?.contiguous()?;
            let squares = gradient_squares(&gradient)?;
            sum += squares;
            if !sum.is_finite() {
                bail!("the gradient of `{name}` holds NaN or infinity, so nothing was changed");
            }
            updates.push((name, variable, gradient, squares.sqrt()));
        }
        let (norm, scale) = (sum.sqrt(), clip_factor(sum.sqrt(), max_norm));
        if norm * f64::from(scale) > LARGEST_NORM {
            bail!("the gradients have norm {norm:e}, whose square overflows, so nothing was changed. Clip them");
        }
        self.require_gradients(gradients)?;
        for (name, variable, gradient, norm) in updates {
            variable.inplace_op2(&gradient, &InPlace { adam: RefCell::new(&mut self.adam), name, norm, scale })?;
        }
        Ok(norm)
    }

    /// Several of candle's operations pass no gradient back and do not say so, and what is before them never trains.
    fn require_gradients(&self, gradients: &GradStore) -> Result<()> {
        let mut missing = self.without_gradient(gradients);
        missing.retain(|name| !self.optional.contains(&self.variables[*name].id()));
        let names = match missing[..] {
            [] => return Ok(()),
            [only] => format!("`{only}`"),
            [first, ..] => {
                format!("`{first}` and {} more of the {} variables", missing.len() - 1, self.variables.len())
            }
        };
        bail!(
            "{names} got no gradient, so nothing was changed. candle's `LayerNorm` with a bias, `RmsNorm`, `QMatMul`, \
             `rope` and `softmax_last_dim` pass none back: use `layer_norm_slow`, `rms_norm_slow`, `PackedLinear`, \
             `rope_slow` and `softmax`. If a variable may be unused in a step, name it in `with_optional`"
        )
    }

    /// The variables that got no gradient.
    pub fn without_gradient(&self, gradients: &GradStore) -> Vec<&str> {
        let missing = self.variables.iter().filter(|(_, variable)| gradients.get(variable).is_none());
        missing.map(|(name, _)| name.as_str()).collect()
    }

    /// The size of all moments.
    pub fn state_bytes(&self) -> usize {
        self.adam.state_bytes()
    }

    /// Writes the moments, step counts and settings. The file appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.adam.save(path).map_err(failure)
    }

    /// Takes all of those from a file that was saved for the same variables. Steps then go on bit for bit.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let adam = Adam::load(&path).map_err(failure)?;
        let [saved, own] = [&adam, &self.adam].map(|adam| BTreeMap::from_iter(adam.parameters()));
        if let Some(name) = saved.keys().chain(own.keys()).find(|name| saved.get(*name) != own.get(*name)) {
            let [saved, own] = [&saved, &own].map(|sizes| sizes.get(name).unwrap_or(&0));
            bail!("{} has {saved} values for `{name}`, and this optimizer {own}", path.as_ref().display());
        }
        (self.learning_rate, self.adam) = (adam.settings(Group::FIRST).map_err(failure)?.learning_rate(), adam);
        Ok(())
    }
}

fn gradient_squares(gradient: &Tensor) -> Result<f64> {
    match gradient.dtype() {
        DType::BF16 => with_values(gradient, |values: &[bf16]| Ok(squared_norm(values))),
        _ => with_values(gradient, |values: &[f32]| Ok(squared_norm(values))),
    }
}

impl Optimizer for AdamW4bit {
    type Config = ParamsAdamW;

    /// The variables are numbered in the order of their making, as `VarMap::all_vars` has another in every process.
    fn new(mut variables: Vec<Var>, ParamsAdamW { lr, beta1, beta2, eps, weight_decay }: ParamsAdamW) -> Result<Self> {
        // An id is a counter, but shows its number only as text.
        variables.sort_by_cached_key(|variable| {
            let id = format!("{:?}", variable.id());
            (id.len(), id)
        });
        let settings = Settings::default().with_learning_rate(lr).with_betas(beta1, beta2).with_epsilon(eps);
        let names = (0..).map(|number| format!("variable {number}"));
        Self::with_settings(names.zip(variables), settings.with_weight_decay(weight_decay))
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.step_clipped(gradients, f64::INFINITY).map(drop)
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    /// A rate that makes no sense is refused by the next step.
    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.learning_rate = learning_rate;
        let _ = self.adam.set_learning_rate(Group::FIRST, learning_rate);
    }
}

struct InPlace<'a> {
    adam: RefCell<&'a mut Adam>,
    name: &'a str,
    norm: f64,
    scale: f32,
}

impl InplaceOp2 for InPlace<'_> {
    fn name(&self) -> &'static str {
        "tightfit's AdamW"
    }

    fn cpu_fwd(&self, weights: &mut CpuStorage, place: &Layout, gradient: &CpuStorage, layout: &Layout) -> Result<()> {
        let Some((start, end)) = place.contiguous_offsets() else { bail!("`{}` is not contiguous", self.name) };
        let name = self.name;
        let update = match weights {
            CpuStorage::F32(all) => Update::new(name, &mut all[start..end], values::<f32>(gradient, layout)?),
            CpuStorage::BF16(all) => Update::new(name, &mut all[start..end], values::<bf16>(gradient, layout)?),
            _ => bail!("`{name}` must be F32 or BF16"),
        };
        tightfit_optim4bit::step_with_norm(&mut self.adam.borrow_mut(), update, self.norm, self.scale).map_err(failure)
    }
}
