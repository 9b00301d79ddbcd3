//! Numbers read from their digits, so that no float rounds one across a limit.

/// Cedar's decimals have four places.
pub const DECIMAL_PLACES: u8 = 4;

/// The whole numbers on either side of a value. They are equal if it is whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rounded {
    pub down: i64,
    pub up: i64,
}

impl Rounded {
    pub fn exact(self) -> Option<i64> {
        (self.down == self.up).then_some(self.up)
    }
}

/// A JSON number times 10^`places`, or `None` if that is out of range.
pub fn from_json(json: &str, places: u8) -> Option<Rounded> {
    let (mantissa, exponent) = json.split_once(['e', 'E']).unwrap_or((json, "0"));
    let unsigned = mantissa.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let point = i64::try_from(whole.len()).ok()?
        + i64::from(exponent.parse::<i32>().ok()?)
        + i64::from(places);
    let mut size = 0_i128;
    let mut inexact = false;
    let mut position = 0;
    for digit in whole.chars().chain(fraction.chars()) {
        let digit = i128::from(digit.to_digit(10)?);
        if position < point {
            size = size.checked_mul(10)?.checked_add(digit)?;
        } else {
            inexact |= digit != 0;
        }
        position += 1;
    }
    if size != 0 && point > position {
        size = size.checked_mul(10_i128.checked_pow((point - position).try_into().ok()?)?)?;
    }
    let near = size;
    let far = size.checked_add(inexact.into())?;
    let (down, up) = if mantissa.starts_with('-') { (-far, -near) } else { (near, far) };
    Some(Rounded { down: down.try_into().ok()?, up: up.try_into().ok()? })
}

/// The same for text, in the one spelling that every parser reads alike: no `+`, `010` or `1e3`.
pub fn from_text(text: &str, places: u8) -> Option<Rounded> {
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    let plain = digits(whole) && digits(fraction) && (whole == "0" || !whole.starts_with('0'));
    plain.then(|| from_json(text, places)).flatten()
}

/// `scaled` divided by 10^`places`, with every place written.
pub fn with_point(scaled: i64, places: u8) -> String {
    let sign = if scaled < 0 { "-" } else { "" };
    let size = scaled.unsigned_abs();
    let unit = 10_u64.pow(places.into());
    let width = usize::from(places);
    match places {
        0 => scaled.to_string(),
        _ => format!("{sign}{}.{:0width$}", size / unit, size % unit),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_numbers_are_read_exactly() {
        for (json, expected) in [
            ("100", Some((100, 100))),
            ("1e3", Some((1000, 1000))),
            ("1.50E+1", Some((15, 15))),
            ("100.000000000000000000001", Some((100, 101))),
            ("-0.5", Some((-1, 0))),
            ("1e-400", Some((0, 1))),
            ("0e999999", Some((0, 0))),
            ("-9223372036854775808", Some((i64::MIN, i64::MIN))),
            ("9223372036854775808", None),
            ("1e400", None),
        ] {
            assert_eq!(from_json(json, 0).map(|n| (n.down, n.up)), expected, "{json}");
        }
    }

    #[test]
    fn text_converts_only_where_it_is_exact() {
        assert_eq!(from_text("-12.5", 4).and_then(Rounded::exact), Some(-125_000));
        for text in ["", "+1", "010", "1e3", " 1", "1.", ".5", "0x10", "1_000", "--1", "１"] {
            assert_eq!(from_text(text, 0), None, "{text}");
        }
        assert_eq!(with_point(-5, 2), "-0.05");
    }
}
