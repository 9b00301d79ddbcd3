//! Guesses whether a setting holds a credential, whatever it is called.

use std::sync::LazyLock;

use regex::Regex;

use crate::base::text::pattern;

static CREDENTIAL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r#"(?i:://[^/@\s]*:[^/@\s]+@|\b(?:bearer|basic) \S"#,
        r#"|(?:key|token|secret|password|passwd|pwd|authorization)["']?\s*[=:]\s*[^\s/])"#,
        r"|\b(?:gh[pousr]_|github_pat_|glpat-|sk[-_]|xox[a-z]-|AKIA|eyJ)[\w-]{16,}",
    ))
});

pub fn looks_secret(text: &str) -> bool {
    CREDENTIAL.is_match(text) || super::formats::masked(text) != text
}
