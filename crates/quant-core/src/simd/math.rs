//! Elementary functions over vectors.

use std::f32::consts::LOG2_E;

use super::{Floats, Simd};

impl<S: Simd> Floats<S> {
    /// `coefficients` run from the highest power down.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = self.s.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, self.s.splat(coefficient));
        }
        value
    }

    /// Within 2 ulp from -87 to 88. Below that it is zero, above that it saturates, and NaN stays NaN.
    #[inline(always)]
    pub fn exp(self) -> Self {
        const FLOOR: f32 = -87.0;
        // ln 2 in two parts, the first short enough that its multiples are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let x = self.clamp(FLOOR, 88.0);
        let exponent = (x * LOG2_E).round();
        let whole = exponent.to_floats();
        let rest = whole.mul_add(self.s.splat(-LN_2[1]), whole.mul_add(self.s.splat(-LN_2[0]), x));
        let series = rest.polynomial([1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
        let value = series * ((exponent + 127) << 23).as_floats();
        self.s.splat(FLOOR).if_greater(self, self.s.splat(0.0), value)
    }

    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        self.s.splat(1.0) / ((self * -1.0).exp() + 1.0)
    }
}
