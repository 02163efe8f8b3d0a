//! Floating-point formats, including those that Rust has no type for.

use crate::{FloatFormat, Value};

pub(super) fn decode(format: FloatFormat, bits: u128) -> Value {
    match format {
        FloatFormat::Half => Value::Single(half(bits as u16)),
        FloatFormat::Brain => Value::Single(f32::from_bits((bits as u32) << 16)),
        FloatFormat::Single => Value::Single(f32::from_bits(bits as u32)),
        FloatFormat::Double => Value::Double(f64::from_bits(bits as u64)),
        // The leading bit of the significand is stored, but follows from the exponent.
        FloatFormat::X87 => wide((bits >> 64) as u16, bits & (u128::MAX >> 65), 63),
        FloatFormat::Quad => wide((bits >> 112) as u16, bits & (u128::MAX >> 16), 112),
    }
}

fn half(bits: u16) -> f32 {
    let fraction = f32::from(bits & 0x3ff);
    let magnitude = match i32::from(bits >> 10 & 0x1f) {
        0x1f if fraction == 0.0 => f32::INFINITY,
        0x1f => f32::NAN,
        0 => fraction * 2f32.powi(-24),
        exponent => (fraction + 1024.0) * 2f32.powi(exponent - 25),
    };
    if bits >> 15 == 0 { magnitude } else { -magnitude }
}

/// A float whose `head` is a sign and a 15-bit exponent.
fn wide(head: u16, fraction: u128, fraction_bits: i32) -> Value {
    let negative = head >> 15 != 0;
    let special = |magnitude: f64| Value::Double(if negative { -magnitude } else { magnitude });
    let (significand, exponent) = match i32::from(head & 0x7fff) {
        0x7fff if fraction == 0 => return special(f64::INFINITY),
        0x7fff => return special(f64::NAN),
        0 if fraction == 0 => return special(0.0),
        0 => (fraction, 1),
        exponent => (fraction | 1 << fraction_bits, exponent),
    };
    let (digits, power) = shortest(significand, exponent - 16383 - fraction_bits);
    Value::WideFloat(format!("{}{}", if negative { "-" } else { "" }, notation(digits, power)))
}

/// The fewest digits, and their power of ten, that round to `significand * 2^exponent`.
fn shortest(significand: u128, exponent: i32) -> (u128, i32) {
    /// Fits in a `u128`, and is more than any format needs.
    const DIGITS: usize = 38;
    // Below a power of two the neighbour is half as far away.
    let below = if significand.is_power_of_two() { 1 } else { 2 };
    let exact = [4 * significand - below, 4 * significand, 4 * significand + 2]
        .map(|quarters| exact_digits(quarters, exponent - 2));
    let dropped = exact[2].len().saturating_sub(DIGITS);
    let [low, value, high] =
        exact.map(|digits| digits[..digits.len() - dropped].parse::<u128>().unwrap_or(0));
    let power = dropped as i32 + (exponent - 2).min(0);
    let rounded = (1..DIGITS as u32).rev().find_map(|zeros| {
        let unit = 10u128.pow(zeros);
        let digits = (value + unit / 2) / unit;
        (low < digits * unit && digits * unit < high).then_some((digits, power + zeros as i32))
    });
    rounded.unwrap_or((value, power))
}

/// The decimal digits of `value * 2^exponent`, times `10^-exponent` if that is needed to make it whole.
fn exact_digits(mut value: u128, exponent: i32) -> String {
    const BASE: u64 = 1_000_000_000;
    let mut limbs = Vec::new();
    while value != 0 {
        limbs.push((value % u128::from(BASE)) as u64);
        value /= u128::from(BASE);
    }
    let factor: u64 = if exponent < 0 { 5 } else { 2 };
    let mut remaining = exponent.unsigned_abs();
    while remaining != 0 {
        // 5^12 is less than the base, so the carry is a single limb.
        let step = remaining.min(12);
        remaining -= step;
        let multiplier = factor.pow(step);
        let mut carry = 0;
        for limb in &mut limbs {
            carry += *limb * multiplier;
            (*limb, carry) = (carry % BASE, carry / BASE);
        }
        limbs.extend((carry != 0).then_some(carry));
    }
    let digits: String = limbs.iter().rev().map(|limb| format!("{limb:09}")).collect();
    digits.trim_start_matches('0').to_owned()
}

/// `digits * 10^power` as a JSON number.
fn notation(digits: u128, power: i32) -> String {
    let digits = digits.to_string();
    let point = digits.len() as i32 + power;
    let digits = digits.trim_end_matches('0');
    match point {
        -5..=0 => format!("0.{}{digits}", "0".repeat(-point as usize)),
        1..=21 => match digits.split_at_checked(point as usize) {
            Some((whole, fraction)) if !fraction.is_empty() => format!("{whole}.{fraction}"),
            _ => format!("{digits:0<0$}.0", point as usize),
        },
        _ if digits.len() <= 1 => format!("{digits}e{}", point - 1),
        _ => format!("{}.{}e{}", &digits[..1], &digits[1..], point - 1),
    }
}
