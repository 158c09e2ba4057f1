//! AdamW with packed moments, which updates candle's variables in place.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DType, InplaceOp2, Layout, Result, Tensor, TensorId, Var, bail};
use candle_nn::{Optimizer, ParamsAdamW, VarMap};
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::internal::{LARGEST_NORM, step_with_norm};
use tightfit_optim4bit::{Adam, Group, Settings, Update, clip_factor, squared_norm};

use crate::candle_error;
use crate::cpu::{require_cpu, values, with_values};

/// A replacement for `candle_nn::AdamW` that takes about 1.1 bytes of state a weight, for f32 and bf16 variables.
///
/// A step updates every variable or, if a gradient is missing or not finite, none.
#[derive(Debug)]
pub struct AdamW4bit {
    adam: Adam,
    variables: BTreeMap<String, Var>,
    /// The variables that may go without a gradient.
    optional: HashSet<TensorId>,
    /// The rate that was last set. It is kept here because `adam` refuses a bad one, and candle's setter cannot fail.
    learning_rate: f64,
}

impl AdamW4bit {
    /// Makes an optimizer of named variables, with any of `optim4bit`'s settings. Integer variables are passed over.
    ///
    /// # Errors
    /// If a setting is out of its range, or a variable comes twice, is not on the CPU, or is neither F32 nor BF16.
    pub fn with_settings(variables: impl IntoIterator<Item = (String, Var)>, settings: Settings) -> Result<Self> {
        let mut variables: Vec<_> = variables.into_iter().filter(|(_, variable)| variable.dtype().is_float()).collect();
        variables.sort_by(|(one, _), (other, _)| one.cmp(other));
        let mut adam = Adam::new(settings).map_err(candle_error)?;
        let mut seen = HashSet::new();
        for (name, variable) in &variables {
            require_cpu(&format!("`{name}`"), variable.device())?;
            if !matches!(variable.dtype(), DType::F32 | DType::BF16) {
                bail!("`{name}` is {:?}, but must be F32 or BF16", variable.dtype());
            }
            if !seen.insert(variable.id()) {
                bail!("`{name}` was given twice");
            }
            adam.add(name, variable.elem_count()).map_err(candle_error)?;
        }
        let variables = variables.into_iter().collect();
        Ok(Self { adam, variables, optional: HashSet::new(), learning_rate: settings.learning_rate() })
    }

    /// Makes an optimizer of all of a map's variables, under their names in the map.
    ///
    /// # Errors
    /// If [`with_settings`](Self::with_settings) refuses the settings or a variable.
    pub fn from_var_map(map: &VarMap, settings: Settings) -> Result<Self> {
        let variables = map.data().lock().map_err(candle_error)?.clone();
        Self::with_settings(variables, settings)
    }

    /// Lets these variables go without a gradient, as those of an expert do when no token is routed to it. A step then
    /// leaves them as they are.
    pub fn with_optional<'a>(mut self, variables: impl IntoIterator<Item = &'a Var>) -> Self {
        self.optional.extend(variables.into_iter().map(|variable| variable.id()));
        self
    }

    /// Takes a [step](Optimizer::step) with the gradients scaled down together to at most `max_norm`. Returns their norm
    /// before scaling.
    ///
    /// # Errors
    /// Nothing changes if a gradient is not finite or too large, if a variable that is not
    /// [optional](Self::with_optional) has none, or if `max_norm` or the learning rate is out of its range.
    pub fn step_clipped(&mut self, gradients: &GradStore, max_norm: f64) -> Result<f64> {
        if max_norm.is_nan() || max_norm <= 0.0 {
            bail!("the largest norm is {max_norm}, but must be above 0");
        }
        self.adam.set_learning_rate(Group::FIRST, self.learning_rate).map_err(candle_error)?;

        let checked = check_gradients(&self.variables, gradients)?;
        let mut sum_of_squares = 0.0;
        for gradient in &checked {
            sum_of_squares += gradient.squared_norm;
        }
        let norm = sum_of_squares.sqrt();
        let gradient_scale = clip_factor(norm, max_norm);
        if norm * f64::from(gradient_scale) > LARGEST_NORM {
            bail!("the gradients have norm {norm:e}, whose square overflows, so nothing was changed. Clip them");
        }
        self.require_gradients(gradients)?;

        // Every check has passed, so all of the variables are updated.
        for CheckedGradient { name, variable, values, squared_norm } in checked {
            let adam = RefCell::new(&mut self.adam);
            variable.inplace_op2(&values, &StepInPlace { adam, name, norm: squared_norm.sqrt(), gradient_scale })?;
        }
        Ok(norm)
    }

    /// Refuses a step in which a variable that is not optional has no gradient. Several of candle's operations pass none
    /// back and do not say so, and what comes before them would never train.
    fn require_gradients(&self, gradients: &GradStore) -> Result<()> {
        let mut missing = self.without_gradient(gradients);
        missing.retain(|name| !self.optional.contains(&self.variables[*name].id()));
        let names = match &missing[..] {
            [] => return Ok(()),
            [only] => format!("`{only}`"),
            [first, others @ ..] => {
                format!("`{first}` and {} more of the {} variables", others.len(), self.variables.len())
            }
        };
        bail!(
            "{names} got no gradient, so nothing was changed. candle's `LayerNorm` with a bias, `RmsNorm`, `QMatMul`, \
             `rope` and `softmax_last_dim` pass none back: use `layer_norm_slow`, `rms_norm_slow`, `PackedLinear`, \
             `rope_slow` and `softmax`. If a variable may be unused in a step, name it in `with_optional`"
        )
    }

    /// The names of the variables that got no gradient.
    pub fn without_gradient(&self, gradients: &GradStore) -> Vec<&str> {
        let missing = self.variables.iter().filter(|(_, variable)| gradients.get(variable).is_none());
        missing.map(|(name, _)| name.as_str()).collect()
    }

    /// The bytes that all moments take.
    pub fn state_bytes(&self) -> usize {
        self.adam.state_bytes()
    }

    /// Writes the moments, step counts and settings. The file appears whole or not at all.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.adam.save(path).map_err(candle_error)
    }

    /// Takes the moments, step counts and settings from a file that [`save`](Self::save) wrote. The steps then equal
    /// those of the saved optimizer, bit for bit.
    ///
    /// # Errors
    /// Nothing changes if the file cannot be read, is damaged, or is for variables of other names or sizes.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let saved = Adam::load(path).map_err(candle_error)?;
        let saved_sizes = BTreeMap::from_iter(saved.parameters());
        let own_sizes = BTreeMap::from_iter(self.adam.parameters());
        for name in saved_sizes.keys().chain(own_sizes.keys()) {
            let saved_size = saved_sizes.get(name);
            let own_size = own_sizes.get(name);
            if saved_size != own_size {
                let saved_size = saved_size.unwrap_or(&0);
                let own_size = own_size.unwrap_or(&0);
                bail!("{} has {saved_size} values for `{name}`, and this optimizer {own_size}", path.display());
            }
        }
        self.learning_rate = saved.settings(Group::FIRST).map_err(candle_error)?.learning_rate();
        self.adam = saved;
        Ok(())
    }
}

impl Optimizer for AdamW4bit {
    type Config = ParamsAdamW;

    /// The variables are named by the order in which they were made, since `VarMap::all_vars` gives them in another order
    /// in every process.
    fn new(mut variables: Vec<Var>, config: ParamsAdamW) -> Result<Self> {
        // An id is a counter, but shows its number only as text. A shorter number is a smaller one.
        variables.sort_by_cached_key(|variable| {
            let id = format!("{:?}", variable.id());
            (id.len(), id)
        });
        let settings = Settings::default()
            .with_learning_rate(config.lr)
            .with_betas(config.beta1, config.beta2)
            .with_epsilon(config.eps)
            .with_weight_decay(config.weight_decay);
        let names = (0..).map(|number| format!("variable {number}"));
        Self::with_settings(names.zip(variables), settings)
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.step_clipped(gradients, f64::INFINITY)?;
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    /// A rate that is negative or not finite is refused by the next step.
    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.learning_rate = learning_rate;
        // The rate is passed on now so that `save` writes it. The next step reports any error.
        let _ = self.adam.set_learning_rate(Group::FIRST, learning_rate);
    }
}

/// A variable's gradient, which is finite and contiguous and has the variable's shape and type.
struct CheckedGradient<'a> {
    name: &'a str,
    variable: &'a Var,
    values: Tensor,
    squared_norm: f64,
}

/// Checks and measures the gradient of each variable that has one.
fn check_gradients<'a>(
    variables: &'a BTreeMap<String, Var>,
    gradients: &GradStore,
) -> Result<Vec<CheckedGradient<'a>>> {
    let mut checked = Vec::new();
    for (name, variable) in variables {
        let Some(gradient) = gradients.get(variable) else { continue };
        if gradient.dims() != variable.dims() {
            bail!("`{name}` has shape {:?}, and its gradient {:?}", variable.dims(), gradient.dims());
        }
        let values = gradient.to_dtype(variable.dtype())?.contiguous()?;
        let squared_norm = squared_norm_of(&values)?;
        if !squared_norm.is_finite() {
            bail!("the gradient of `{name}` holds NaN or infinity, so nothing was changed");
        }
        checked.push(CheckedGradient { name, variable, values, squared_norm });
    }
    Ok(checked)
}

fn squared_norm_of(tensor: &Tensor) -> Result<f64> {
    match tensor.dtype() {
        DType::BF16 => with_values(tensor, |values: &[bf16]| Ok(squared_norm(values))),
        _ => with_values(tensor, |values: &[f32]| Ok(squared_norm(values))),
    }
}

/// One variable's step. It is an operation because candle lends a tensor's memory for writing only to those.
struct StepInPlace<'a> {
    /// candle calls an operation through a shared reference.
    adam: RefCell<&'a mut Adam>,
    name: &'a str,
    /// The norm of this variable's gradient, before it is scaled.
    norm: f64,
    gradient_scale: f32,
}

impl InplaceOp2 for StepInPlace<'_> {
    fn name(&self) -> &'static str {
        "tightfit's AdamW"
    }

    fn cpu_fwd(
        &self,
        weights: &mut CpuStorage,
        weights_layout: &Layout,
        gradient: &CpuStorage,
        gradient_layout: &Layout,
    ) -> Result<()> {
        let name = self.name;
        let Some((start, end)) = weights_layout.contiguous_offsets() else { bail!("`{name}` is not contiguous") };
        let update = match weights {
            CpuStorage::F32(all) => Update::new(name, &mut all[start..end], values::<f32>(gradient, gradient_layout)?),
            CpuStorage::BF16(all) => {
                Update::new(name, &mut all[start..end], values::<bf16>(gradient, gradient_layout)?)
            }
            _ => bail!("`{name}` must be F32 or BF16"),
        };
        step_with_norm(&mut self.adam.borrow_mut(), update, self.norm, self.gradient_scale).map_err(candle_error)
    }
}
