//! Secrets in a project's files and commands, which are known by where they stand.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// A URL's password, a token in its query, or a variable that is named for a secret.
#[expect(clippy::expect_used, reason = "the pattern is fixed, and tested")]
static PLACES: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?mx)
        (://[^\s/:@]*:) ([^\s/@]+) (@)
      | ([?&](?i-u:[a-z_]*(?:token|secret|password))=) ([^\s&"']+) ()
      | ((?:^|\s)[A-Z0-9_]*(?:PASSWORD|PASSWD|SECRET|TOKEN|API_KEY)[A-Z0-9_]*=["']?) ([^\s"'$`(]+) ()"#;
    Regex::new(pattern).expect("a valid pattern")
});

/// Overwrites those, and the well-known formats.
pub fn mask_file_text(text: &str) -> String {
    let mask = |found: &Captures| {
        let (_, [before, secret, after]) = found.extract();
        [before, &"*".repeat(secret.len()), after].concat()
    };
    super::formats::masked(&PLACES.replace_all(text, mask))
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_go_and_code_stays() {
        let text =
            "URL=postgres://u:abc@db/x\nexport DB_PASSWORD='abc'\nTOKEN=$(cat x)\ntoken=get()";
        assert_eq!(super::mask_file_text(text), text.replace("abc", "***"));
    }
}
