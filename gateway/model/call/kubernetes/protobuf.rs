//! An object that a client of Kubernetes sent as protobuf, as a flat list of its values.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::encoding::{WireType, decode_key, decode_varint};

use crate::base::text::escape_bytes;
use crate::model::HttpCall;

const MAGIC: &[u8] = b"k8s\0";
/// The API server takes no more.
const MAX_BYTES: usize = 3 << 20;
const MAX_DEPTH: usize = 24;

/// Its name and its type.
type Field = (&'static str, &'static str);

/// Each field, by its message's type and its number.
static FIELDS: LazyLock<HashMap<(&str, u32), Field>> = LazyLock::new(|| {
    let lines = include_str!("fields.txt").lines().filter(|line| !line.starts_with('#'));
    let lines = lines.filter_map(|line| line.split_once(' '));
    let each = lines.flat_map(|(message, fields)| {
        fields.split(' ').filter_map(move |field| {
            let (number, rest) = field.split_once(':')?;
            Some(((message, number.parse().ok()?), rest.split_once(':').unwrap_or((rest, ""))))
        })
    });
    each.collect()
});

#[derive(Clone, Copy)]
enum Value<'a> {
    Number(i64),
    Bytes(&'a [u8]),
}

/// `None` if it is no message. Kubernetes has no fields of fixed width.
fn parse(mut bytes: &[u8]) -> Option<Vec<(u32, Value<'_>)>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        let varint = decode_varint(&mut bytes).ok()?;
        fields.push(match wire_type {
            WireType::Varint => (number, Value::Number(varint.cast_signed())),
            WireType::LengthDelimited => {
                (number, Value::Bytes(bytes.split_off(..varint.try_into().ok()?)?))
            }
            _ => return None,
        });
    }
    Some(fields)
}

/// Of several, the server keeps the last.
fn last<'a>(fields: &[(u32, Value<'a>)], wanted: u32) -> Option<&'a [u8]> {
    fields.iter().rev().find_map(|field| match *field {
        (number, Value::Bytes(bytes)) if number == wanted => Some(bytes),
        _ => None,
    })
}

struct Walk<'a, F> {
    kind: &'a str,
    show: F,
}

/// Gives `show` each name and value. `None`, with nothing shown, if the body is no such object.
pub fn each_value(call: &HttpCall, body: &[u8], show: impl FnMut(&str, &str)) -> Option<()> {
    call.api.as_ref().filter(|_| call.content_type().mentions("kubernetes.protobuf"))?;
    let envelope = parse(body.strip_prefix(MAGIC).filter(|it| it.len() <= MAX_BYTES)?)?;
    let kind = str::from_utf8(last(&parse(last(&envelope, 1)?)?, 2)?).ok()?;
    let kind = if FIELDS.contains_key(&(kind, 1)) { kind } else { "Object" };
    Walk { kind, show }.message("", "Envelope", &envelope, 0);
    Some(())
}

impl<F: FnMut(&str, &str)> Walk<'_, F> {
    fn message(&mut self, path: &str, message: &str, fields: &[(u32, Value)], depth: usize) {
        let mut counts = HashMap::<u32, usize>::new();
        for (number, value) in fields {
            let by_number = format!("#{number}");
            let (name, ty) = FIELDS.get(&(message, *number)).copied().unwrap_or((&by_number, ""));
            let index = counts.entry(*number).and_modify(|it| *it += 1).or_default();
            let step = name.replace("[]", &format!("[{index}]"));
            let path = match (path, name) {
                (_, "-") => path.into(),
                ("", _) => step,
                _ => format!("{path}.{step}"),
            };
            match *value {
                Value::Number(number) if ty == "bool" => {
                    (self.show)(&path, &(number != 0).to_string())
                }
                Value::Number(number) => (self.show)(&path, &number.to_string()),
                // Go writes each text that is not set.
                Value::Bytes([]) if !name.ends_with("[]") => {}
                Value::Bytes(bytes) => {
                    self.bytes(&path, if ty == "Object" { self.kind } else { ty }, bytes, depth)
                }
            }
        }
    }

    fn bytes(&mut self, path: &str, ty: &str, bytes: &[u8], depth: usize) {
        let is_text = |text: &str| !text.contains(|c: char| c.is_control() && !c.is_whitespace());
        let may_be_message =
            depth < MAX_DEPTH && !(ty.is_empty() && str::from_utf8(bytes).is_ok_and(is_text));
        match may_be_message.then(|| parse(bytes)).flatten().as_deref() {
            Some([(1, Value::Bytes(key)), (2, Value::Bytes(value))]) if ty == "map" => {
                (self.show)(&format!("{path}.{}", escape_bytes(key)), &escape_bytes(value));
            }
            Some(fields) => self.message(path, ty, fields, depth + 1),
            None => (self.show)(path, &escape_bytes(bytes)),
        }
    }
}
