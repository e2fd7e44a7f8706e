//! Amounts such as `100m`, `1.5Gi` and `1e3`.

use std::cmp::Ordering;
use std::fmt;

use anyhow::{Result, anyhow};
use k8s_openapi::apimachinery::pkg::api::resource;

const UNIT: i128 = 1_000_000_000;
/// The decimal suffixes, from 10⁻⁹ in steps of 10³.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// An amount, exact to nine decimal places. Quantities compare by amount, however they were
/// written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

impl Quantity {
    pub fn parse(text: &str) -> Result<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (whole, rest) = split_digits(unsigned);
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        let scale = scale_of(suffix).filter(|_| !text.is_empty());
        let (notation, factor, exponent) = scale.ok_or_else(|| {
            anyhow!(
                "{text:?} is not a quantity; write a number and at most one of the suffixes \
                 m, k, M, G, T, Ki, Mi, Gi, Ti, as in 64Mi"
            )
        })?;
        let digits = [whole, fraction].concat();
        let mut nanos = round_up(&digits, factor, exponent + 9 - fraction.len() as i64);
        if notation == Notation::Binary {
            nanos = nanos.min(i128::from(i64::MAX) * UNIT);
        }
        Ok(Self { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
    }

    /// Converts a quantity that `load` has validated. Any other counts as zero.
    pub fn of(quantity: &resource::Quantity) -> Self {
        Self::parse(&quantity.0).unwrap_or_default()
    }

    /// Converts a driver's size, so that it is shown as in `1Gi` where it can be.
    pub fn of_bytes(bytes: i64) -> Self {
        Self { nanos: i128::from(bytes) * UNIT, notation: Notation::Binary }
    }

    /// Returns the amount in whole units. It rounds away from zero, and saturates.
    pub fn value(self) -> i64 {
        self.count(UNIT)
    }

    /// Returns the amount in thousandths. It rounds away from zero, and saturates.
    pub fn milli_value(self) -> i64 {
        self.count(UNIT / 1000)
    }

    fn count(self, unit: i128) -> i64 {
        let count = self.nanos / unit + (self.nanos % unit).signum();
        count.clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// What a suffix stands for: a factor, and a power of ten.
fn scale_of(suffix: &str) -> Option<(Notation, u128, i64)> {
    if let Some(step) = DECIMAL_SUFFIXES.iter().position(|&known| known == suffix) {
        return Some((Notation::Decimal, 1, 3 * step as i64 - 9));
    }
    if let Some(step) = BINARY_SUFFIXES.iter().position(|&known| known == suffix) {
        return Some((Notation::Binary, 1 << (10 * step), 0));
    }
    let exponent: i32 = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
    Some((Notation::Exponent, 1, exponent.into()))
}

/// `digits` × `factor` × 10^`exponent`, by long multiplication, as the digits may be many.
fn round_up(digits: &str, factor: u128, exponent: i64) -> i128 {
    let dropped = usize::try_from(-exponent).unwrap_or(0);
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(dropped));
    let times_factor = |digit: u8| u128::from(digit - b'0') * factor;
    // Rounding up at every step gives the same as rounding up once. A carry has at most 19 digits.
    let zeros = std::iter::repeat_n(b'0', (dropped - fraction.len()).min(20));
    let fraction = fraction.bytes().rev().chain(zeros);
    let carry = fraction.fold(0, |carry, digit| (carry + times_factor(digit)).div_ceil(10));
    let whole = whole
        .bytes()
        .fold(0, |sum: u128, digit| sum.saturating_mul(10).saturating_add(times_factor(digit)));
    let power = 10u128.saturating_pow(exponent.clamp(0, 40) as u32);
    i128::try_from(whole.saturating_mul(power).saturating_add(carry)).unwrap_or(i128::MAX)
}

impl From<Quantity> for resource::Quantity {
    fn from(quantity: Quantity) -> Self {
        Self(quantity.to_string())
    }
}

/// Writes the canonical spelling: no fraction, and the largest suffix that loses nothing.
impl fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reduce = |mut number: i128, base: i128, suffixes: &[&str]| {
            let mut step = 0;
            while number % base == 0 && step + 1 < suffixes.len() {
                (number, step) = (number / base, step + 1);
            }
            (number, step)
        };
        if self.nanos == 0 {
            return formatter.write_str("0");
        }
        let is_whole_kibi = self.nanos % UNIT == 0 && self.nanos.abs() >= 1024 * UNIT;
        if self.notation == Notation::Binary && is_whole_kibi {
            let (number, step) = reduce(self.nanos / UNIT, 1024, &BINARY_SUFFIXES);
            return write!(formatter, "{number}{}", BINARY_SUFFIXES[step]);
        }
        let (number, step) = reduce(self.nanos, 1000, &DECIMAL_SUFFIXES);
        match (self.notation, 3 * step as i64 - 9) {
            (Notation::Exponent, exponent) if exponent != 0 => {
                write!(formatter, "{number}e{exponent}")
            }
            _ => write!(formatter, "{number}{}", DECIMAL_SUFFIXES[step]),
        }
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn values_and_spellings() {
        for (text, value, milli, canonical) in [
            ("0", 0, 0, "0"),
            ("100m", 1, 100, "100m"),
            ("0.1m", 1, 1, "100u"),
            ("+.5", 1, 500, "500m"),
            ("-1.5", -2, -1500, "-1500m"),
            ("1000", 1000, 1_000_000, "1k"),
            ("12e6", 12_000_000, 12_000_000_000, "12e6"),
            ("1.5Gi", 1_610_612_736, 1_610_612_736_000, "1536Mi"),
            ("0.5Ki", 512, 512_000, "512"),
            ("0.1Ki", 103, 102_400, "102400m"),
            ("1E", 10i64.pow(18), i64::MAX, "1E"),
            ("9Ei", i64::MAX, i64::MAX, "9223372036854775807"),
            ("1e-99", 1, 1, "1e-9"),
            ("1.00000000000000000000000000000000000000000001", 2, 1001, "1000000001n"),
        ] {
            let quantity = Quantity::parse(text).unwrap();
            assert_eq!((quantity.value(), quantity.milli_value()), (value, milli), "{text}");
            assert_eq!(quantity.to_string(), canonical);
        }
        assert_eq!(Quantity::parse("1e2000000000").unwrap().value(), i64::MAX);
    }

    #[test]
    fn refusals() {
        for text in ["", "1GB", "1K", "1ki", "1 Gi", "1e", "1e1.5", "1.2.3", "--1", "banana"] {
            assert!(Quantity::parse(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_canonical_spelling_keeps_the_amount(
            text in "[+-]?[0-9]{1,45}(\\.[0-9]{0,45})?([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,3})?"
        ) {
            let quantity = Quantity::parse(&text).unwrap();
            prop_assert_eq!(Quantity::parse(&quantity.to_string()).unwrap(), quantity);
        }

        #[test]
        fn fractions_round_up(thousandths in 0..1_000_000u64) {
            let text = format!("{}.{:03}Mi", thousandths / 1000, thousandths % 1000);
            let bytes = (thousandths << 20).div_ceil(1000);
            prop_assert_eq!(Quantity::parse(&text).unwrap().value(), bytes as i64);
        }
    }
}
