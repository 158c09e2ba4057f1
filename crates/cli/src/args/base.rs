//! The arguments that say how the base model's weights are stored in memory.

use clap::Args;
use tightfit_planner::{Grouping, Quant, Symmetry};
use tightfit_trainer::internal::parse_grouping;
use tightfit_trainer::options::{BaseOptions, Dtype, QuantOptions};

use super::values::choice;

#[derive(Args)]
pub struct QuantArgs {
    /// Quantize the base: none, nf4, fp4, int4 or int8
    #[arg(long, value_name = "CODE")]
    quant: Option<Quant>,
    /// Weights that share a scale: a number, channel or tensor [default: 64; channel for int8]
    #[arg(long, value_name = "N", value_parser = parse_grouping)]
    block_size: Option<Grouping>,
    /// Where the levels of int4 and int8 sit [default: affine for int4, symmetric for int8]
    #[arg(long, value_parser = choice::<Symmetry>())]
    symmetry: Option<Symmetry>,
    /// Keep the blocks' scales as f32
    #[arg(long)]
    no_double_quant: bool,
}

impl From<QuantArgs> for QuantOptions {
    fn from(args: QuantArgs) -> Self {
        let mut options = Self::default();
        options.quant = args.quant;
        options.block_size = args.block_size;
        options.symmetry = args.symmetry;
        options.no_double_quant = args.no_double_quant;
        options
    }
}

#[derive(Args)]
pub struct BaseArgs {
    #[command(flatten)]
    quant: QuantArgs,
    /// The type of the matrices that stay floats [default: stored; f32 for --method full; 8 bits when generating in int8]
    #[arg(long, value_parser = choice::<Dtype>())]
    dtype: Option<Dtype>,
}

impl From<BaseArgs> for BaseOptions {
    fn from(args: BaseArgs) -> Self {
        let mut options = Self::default();
        options.quant = args.quant.into();
        options.dtype = args.dtype;
        options
    }
}
