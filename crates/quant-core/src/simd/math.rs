//! Elementary functions over vectors.

use std::f32::consts::LOG2_E;

use super::{Floats, Simd};

impl<S: Simd> Floats<S> {
    /// Evaluates a polynomial by Horner's rule. `coefficients` run from the highest power down.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = self.s.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, self.s.splat(coefficient));
        }
        value
    }

    /// The exponential function, within 2 ulp from -87 to 88. Below that range it is zero, and above it, it stays at
    /// its value for 88. NaN stays NaN.
    #[inline(always)]
    pub fn exp(self) -> Self {
        const FLOOR: f32 = -87.0;
        // ln 2 is split in two. The first part has so few bits that its multiples are exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = -2.121_944_4e-4;
        // exp(x) = 2ⁿ · exp(x − n · ln 2). The second factor's argument is small, so a Taylor series gives it.
        let x = self.clamp(FLOOR, 88.0);
        let exponent = (x * LOG2_E).round();
        let n = exponent.to_floats();
        let rest = n.mul_add(self.s.splat(-LN_2_HIGH), x);
        let rest = n.mul_add(self.s.splat(-LN_2_LOW), rest);
        let series = rest.polynomial([1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
        let power_of_two = ((exponent + 127) << 23).as_floats();
        let value = series * power_of_two;
        self.s.splat(FLOOR).if_greater(self, self.s.splat(0.0), value)
    }

    /// The logistic function, `1 / (1 + exp(−x))`.
    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        self.s.splat(1.0) / ((self * -1.0).exp() + 1.0)
    }
}
