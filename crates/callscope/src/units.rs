//! Durations, sizes and process ids as people type them.

use std::time::Duration;

/// Parses `10us`, `1.5ms` or `5s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    const UNITS: [(&str, f64); 8] = [
        ("ns", 1.0),
        ("us", 1e3),
        ("µs", 1e3),
        ("ms", 1e6),
        ("s", 1e9),
        ("m", 6e10),
        ("min", 6e10),
        ("h", 3.6e12),
    ];
    scaled(text, &UNITS)
        .map(Duration::from_nanos)
        .ok_or_else(|| "expected a number and one of ns, us, ms, s, m or h, as in 10us".to_owned())
}

/// Parses the id of a process.
pub fn pid(text: &str) -> Result<u32, String> {
    let number = text.parse::<i32>().ok().filter(|pid| *pid > 0);
    number.map(i32::cast_unsigned).ok_or_else(|| {
        "expected the id of one process; `pgrep NAME` finds those that have a name".to_owned()
    })
}

/// Parses `4096`, `512K` or `64M`, as bytes. The units are powers of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    const UNITS: [(&str, f64); 4] =
        [("", 1.0), ("k", 1024.0), ("m", 1_048_576.0), ("g", 1_073_741_824.0)];
    let text = text.to_lowercase();
    let bare = text.strip_suffix("ib").or(text.strip_suffix('b')).unwrap_or(&text);
    scaled(bare, &UNITS)
        .ok_or_else(|| "expected a number and one of K, M or G, as in 64M".to_owned())
}

/// Parses `10%`, as 0.1.
pub fn percentage(text: &str) -> Result<f64, String> {
    const MILLIONTHS: [(&str, f64); 1] = [("%", 1e4)];
    let share = scaled(text, &MILLIONTHS).filter(|share| *share > 0);
    let share = share.ok_or("expected a percentage above zero, as in 10%")?;
    Ok(share as f64 / 1e6)
}

fn scaled(text: &str, units: &[(&str, f64)]) -> Option<u64> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let number: f64 = number.parse().ok()?;
    if number == 0.0 && unit.is_empty() {
        return Some(0);
    }
    let value = number * units.iter().find(|(name, _)| *name == unit.trim())?.1;
    (value < i64::MAX as f64).then_some(value.round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit() {
        assert_eq!(duration("10us"), Ok(Duration::from_micros(10)));
        assert_eq!(duration("1.5s"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        for bad in ["5", "", "-1s", "s", "1e99s", "99999999999999h"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_are_binary() {
        for text in ["64M", "64m", "64MB", "64MiB", "65536K", "67108864"] {
            assert_eq!(size(text), Ok(64 << 20), "{text}");
        }
        assert!(size("64X").is_err());
    }
}
