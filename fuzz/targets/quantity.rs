//! A quantity is accepted if the grammar allows it, and has the amount that exact arithmetic gives.

#![no_main]

use mountlet::internal::manifest::Quantity;
use num_bigint::BigInt;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (quantity, exact) = (Quantity::parse(text).ok(), nanos(text));
    assert_eq!(quantity.is_some(), exact.is_some());
    let (Some(quantity), Some(exact)) = (quantity, exact) else { return };
    assert_eq!(quantity.value(), count(&exact, 1_000_000_000));
    assert_eq!(quantity.milli_value(), count(&exact, 1_000_000));
    let canonical = quantity.to_string();
    assert_eq!(Quantity::parse(&canonical).unwrap(), quantity, "{canonical}");
    assert_eq!(nanos(&canonical), Some(exact), "{canonical}");
});

fn count(nanos: &BigInt, unit: i64) -> i64 {
    let away_from_zero = if *nanos < BigInt::ZERO { 1 - unit } else { unit - 1 };
    let count = (nanos + away_from_zero) / unit;
    count.clamp(i64::MIN.into(), i64::MAX.into()).try_into().unwrap()
}

/// The amount in billionths, rounded away from zero. As in Kubernetes, the digits may be missing.
fn nanos(text: &str) -> Option<BigInt> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let suffix = unsigned.trim_start_matches(|each: char| each.is_ascii_digit() || each == '.');
    let number = unsigned.strip_suffix(suffix)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: BigInt = format!("0{whole}{fraction}").parse().ok().filter(|_| !text.is_empty())?;
    let (twos, tens) = powers(suffix)?;
    // A larger exponent changes nothing, as the result is then one billionth or the largest amount.
    let reach = text.len() as i64 + 50;
    let tens = (tens + 9 - fraction.len() as i64).clamp(-reach, reach);
    let (scaled, power) = (digits << twos, BigInt::from(10).pow(tens.unsigned_abs() as u32));
    let amount = if tens < 0 { (scaled + &power - 1u8) / power } else { scaled * power };
    let largest = if twos > 0 { i128::from(i64::MAX) * 1_000_000_000 } else { i128::MAX };
    Some(amount.min(largest.into()) * if text.starts_with('-') { -1 } else { 1 })
}

/// The powers of two and of ten that a suffix stands for.
fn powers(suffix: &str) -> Option<(usize, i64)> {
    Some(match suffix.as_bytes() {
        [] => (0, 0),
        [letter] => {
            (0, 3 * "num_kMGTPE".find(char::from(*letter)).filter(|at| *at != 3)? as i64 - 9)
        }
        [letter, b'i'] => (10 + 10 * "KMGTPE".find(char::from(*letter))?, 0),
        [b'e' | b'E', ..] => (0, suffix[1..].parse::<i32>().ok()?.into()),
        _ => return None,
    })
}
