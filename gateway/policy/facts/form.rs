//! Query strings and URL-encoded forms, in which `a[b]=c` is the member `b` of `a`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::names::Spelling;
use super::node::{CASE, Flaw, MAX_ITEMS};
use crate::base::form;

/// Brackets past this many stay part of the last name.
const MAX_DEPTH: usize = 32;

#[derive(Clone)]
pub struct Pair<'a> {
    /// The names below the node that holds this pair.
    pub path: Vec<String>,
    pub value: Cow<'a, str>,
    /// Some servers see this pair and others do not.
    ambiguous: bool,
}

impl<'a> Pair<'a> {
    pub fn text(value: Cow<'a, str>) -> Self {
        Self { path: Vec::new(), value, ambiguous: false }
    }

    fn new(key: &str, value: Cow<'a, str>) -> Self {
        let (first, rest) = key.split_once('[').unwrap_or((key, ""));
        let inner = rest.strip_suffix(']').map(|inner| inner.splitn(MAX_DEPTH, "]["));
        let path: Vec<_> = [first].into_iter().chain(inner.into_iter().flatten()).collect();
        let plain = !first.is_empty()
            && (first == key || path.len() > 1)
            && !path.iter().any(|name| name.contains(['[', ']']));
        match plain {
            true => {
                Self { path: path.into_iter().map(Into::into).collect(), value, ambiguous: false }
            }
            false => Self::ambiguous(key, value),
        }
    }

    fn ambiguous(key: &str, value: Cow<'a, str>) -> Self {
        let name = key.split(['[', ']']).find(|name| !name.is_empty()).unwrap_or_default();
        Self { path: vec![name.into()], value, ambiguous: true }
    }

    fn below(&self) -> Self {
        Self { path: self.path.iter().skip(1).cloned().collect(), ..self.clone() }
    }

    /// Whether some server would take this pair for `name`.
    pub fn resembles(&self, name: &str) -> bool {
        // PHP trims a name, and turns its dots and spaces into underscores.
        let mangled = |name: &str| name.trim().replace(['.', ' '], "_");
        self.path.first().is_some_and(|own| Spelling::Words.is_same(&mangled(own), &mangled(name)))
    }
}

fn lossy(bytes: Cow<'_, [u8]>) -> Cow<'_, str> {
    match bytes {
        Cow::Borrowed(bytes) => String::from_utf8_lossy(bytes),
        Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
    }
}

pub fn parse(text: &[u8]) -> Result<Vec<Pair<'_>>, Flaw> {
    let mut pairs: Vec<_> = form::pairs(text)
        .map(|pair| Pair::new(&lossy(pair.name()), lossy(pair.value())))
        .take(MAX_ITEMS + 1)
        .collect();
    // Older servers also split at semicolons.
    let after_semicolons = text.split(|byte| *byte == b';').skip(1);
    let hidden = after_semicolons.filter_map(|part| form::pairs(part).next());
    pairs
        .extend(hidden.map(|pair| Pair::ambiguous(&lossy(pair.name()), "".into())).take(MAX_ITEMS));
    if pairs.len() > MAX_ITEMS {
        return Err(format!("lies among more than {MAX_ITEMS} parameters").into());
    }
    Ok(pairs)
}

/// `None` unless every server would find the same parts, under the same names.
pub fn parse_multipart<'a>(body: &'a [u8], boundary: &str) -> Option<Vec<Pair<'a>>> {
    let pairs = form::parts(body, boundary)?.into_iter().map(|part| {
        // A file is not copied only to be found unreadable.
        let value = str::from_utf8(part.content).unwrap_or("\u{fffd}");
        Some(Pair::new(&String::from_utf8_lossy(part.name?), value.into()))
    });
    pairs.collect()
}

/// The pairs under `name`, which are none if it is absent.
pub fn member<'a>(pairs: &[Pair<'a>], name: &str) -> Result<Vec<Pair<'a>>, Flaw> {
    let mut found = Vec::new();
    for pair in pairs {
        match pair.path.first() {
            None => return Err("lies in text, not in an object".into()),
            Some(own) if own.is_empty() => return Err("lies in a list, not in an object".into()),
            Some(own) if own == name && !pair.ambiguous => found.push(pair.below()),
            Some(own) if own == name => {
                return Err("is spelt in a way that servers read differently".into());
            }
            Some(_) if pair.resembles(name) => return Err(CASE.into()),
            Some(_) => {}
        }
    }
    Ok(found)
}

/// The elements of `a=1&a=2`, `a[]=1&a[]=2` or `a[0][b]=1&a[1][b]=2`.
pub fn elements<'a>(pairs: &[Pair<'a>]) -> Result<Vec<Vec<Pair<'a>>>, Flaw> {
    let mut elements = Vec::new();
    let mut indexed = BTreeMap::<_, Vec<_>>::new();
    for pair in pairs {
        match pair.path.as_slice() {
            [] => elements.push(vec![pair.clone()]),
            [index] if index.is_empty() => elements.push(vec![pair.below()]),
            [index, ..] => {
                let index: u32 =
                    index.parse().map_err(|_| "is not a list with numbered elements")?;
                indexed.entry(index).or_default().push(pair.below());
            }
        }
    }
    elements.extend(indexed.into_values());
    Ok(elements)
}
