//! An estimate with its range.

use std::iter::Sum;
use std::ops::{Add, Div, Mul, Sub};

use serde::Serialize;

/// GiB on one GPU, unless a name says otherwise. `low` is a bound, and `high` holds about nine times in ten.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Amount {
    pub low: f64,
    pub likely: f64,
    pub high: f64,
}

impl Amount {
    pub const ZERO: Self = Self::exact(0.0);

    pub const fn new(low: f64, likely: f64, high: f64) -> Self {
        Self { low, likely, high }
    }

    pub const fn exact(value: f64) -> Self {
        Self::new(value, value, value)
    }

    /// Applies a function that never falls.
    pub fn map(self, rising: impl Fn(f64) -> f64) -> Self {
        Self::new(rising(self.low), rising(self.likely), rising(self.high))
    }

    pub fn max(self, other: Self) -> Self {
        self.zip(other, f64::max)
    }

    pub fn min(self, other: Self) -> Self {
        self.zip(other, f64::min)
    }

    /// The same, for something that may not be there at all.
    pub fn or_nothing(self) -> Self {
        Self { low: 0.0, ..self }
    }

    fn zip(self, other: Self, rising: impl Fn(f64, f64) -> f64) -> Self {
        Self::new(rising(self.low, other.low), rising(self.likely, other.likely), rising(self.high, other.high))
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, f64::add)
    }
}

/// The least remains when the most is taken away.
impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::new(self.low - other.high, self.likely - other.likely, self.high - other.low)
    }
}

/// Neither side may be negative.
impl Mul for Amount {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.zip(other, f64::mul)
    }
}

/// The factor may not be negative.
impl Mul<f64> for Amount {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        self.map(|value| value * factor)
    }
}

impl Div<f64> for Amount {
    type Output = Self;

    fn div(self, divisor: f64) -> Self {
        self.map(|value| value / divisor)
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Self::add)
    }
}
