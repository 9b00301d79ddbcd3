//! JSON that is validated and indexed once, so that descending into it never scans it again.

use serde::de::IgnoredAny;

use super::value::{Span, Token, Value, tokens};

/// A shorter value is as quick to scan as to look up. Leaving those out keeps the index small.
const MIN_INDEXED_LENGTH: usize = 128;

/// Deep nesting would otherwise make an index several times the size of its text.
const MAX_SPANS: usize = 1 << 20;
/// Nothing deeper is indexed, and nothing that recurses should be given a deeper document.
const MAX_DEPTH: usize = 128;

/// Valid JSON text, with the spans of its long strings, lists and objects in the order they open.
#[derive(Debug)]
pub struct Document<T> {
    text: T,
    spans: Vec<Span>,
    depth: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    #[error("is not UTF-8")]
    Encoding(#[from] std::str::Utf8Error),
    #[error("is not valid JSON ({0})")]
    Syntax(#[from] serde_json::Error),
}

impl<'a> From<Value<'a>> for Document<&'a str> {
    fn from(value: Value<'a>) -> Self {
        Self::index(value.text())
    }
}

impl<T: AsRef<[u8]>> Document<T> {
    pub fn parse(text: T) -> Result<Self, Invalid> {
        serde_json::from_str::<IgnoredAny>(str::from_utf8(text.as_ref())?)?;
        Ok(Self::index(text))
    }

    fn index(text: T) -> Self {
        let mut spans: Vec<Span> = Vec::new();
        let mut open = Vec::new();
        let mut depth = 0;
        let mut deepest = 0;
        for (token, range) in tokens(text.as_ref().trim_ascii()) {
            match token {
                Token::String if range.len() >= MIN_INDEXED_LENGTH && spans.len() < MAX_SPANS => {
                    spans.push(range)
                }
                Token::String => {}
                Token::Open => {
                    depth += 1;
                    deepest = deepest.max(depth);
                    if depth <= MAX_DEPTH {
                        // Once the index is full, this is the position of no span.
                        open.push(spans.len());
                        spans.extend((spans.len() < MAX_SPANS).then_some(range));
                    }
                }
                Token::Close => {
                    if depth <= MAX_DEPTH
                        && let Some(span) = open.pop().and_then(|at| spans.get_mut(at))
                    {
                        span.end = range.end;
                        // All that it holds is shorter still, so it is the last in the index.
                        if span.len() < MIN_INDEXED_LENGTH {
                            spans.pop();
                        }
                    }
                    depth -= 1;
                }
            }
        }
        Self { text, spans, depth: deepest }
    }

    pub fn root(&self) -> Value<'_> {
        let text = str::from_utf8(self.text.as_ref().trim_ascii()).unwrap_or("null");
        Value::indexed(text, &self.spans)
    }

    /// The root, if it is shallow enough for a function that recurses.
    pub fn shallow_root(&self) -> Option<Value<'_>> {
        (self.depth <= MAX_DEPTH).then(|| self.root())
    }

    /// How many lists and objects lie within one another.
    pub fn depth(&self) -> usize {
        self.depth
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value as Tree;

    use super::super::Kind;
    use super::*;

    fn trees() -> impl Strategy<Value = Tree> {
        let text = r#"[a"\\\[\]{},: é\n]{0,8}|[a"\\]{130}"#;
        let leaf = prop_oneof![
            Just(Tree::Null),
            any::<bool>().prop_map(Tree::from),
            any::<i64>().prop_map(Tree::from),
            text.prop_map(Tree::from),
        ];
        leaf.prop_recursive(5, 60, 6, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..6).prop_map(Tree::from),
                prop::collection::vec((text, inner), 0..6).prop_map(Tree::from_iter),
            ]
        })
    }

    fn rebuild(value: Value) -> Tree {
        match value.kind() {
            Kind::Object => value
                .members()
                .map(|(key, value)| (key.as_str().unwrap(), rebuild(value)))
                .collect(),
            Kind::List => value.elements().map(rebuild).collect(),
            _ => serde_json::from_str(value.text()).unwrap(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 128, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn walking_finds_what_serde_wrote(tree in trees()) {
            for text in [format!("{tree}"), format!(" \n{tree:#} ")] {
                prop_assert_eq!(&rebuild(Document::parse(&text).unwrap().root()), &tree);
                prop_assert_eq!(&rebuild(Value::of(serde_json::from_str(&text).unwrap())), &tree);
            }
        }
    }

    #[test]
    fn the_index_of_many_small_or_deep_values_is_small() {
        let flat = Document::parse(format!("[{}0]", "[],0,\"\",".repeat(10_000))).unwrap();
        assert_eq!((flat.spans.len(), flat.depth()), (1, 2));
        let deep = Document::parse("[".repeat(10_000) + &"]".repeat(10_000)).unwrap();
        assert_eq!((deep.spans.len(), deep.depth()), (MAX_DEPTH, 10_000));
        assert!(deep.shallow_root().is_none());
    }
}
