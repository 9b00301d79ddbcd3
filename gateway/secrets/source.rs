//! Reads a credential's values from the environment and from files.

use std::io::Read;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use super::matcher::MIN_SECRET_LENGTH;
use crate::base::config::Template;

/// No server takes a longer header.
pub const MAX_VALUE_LENGTH: usize = 64 << 10;

/// A template with its variables replaced.
pub struct Expanded {
    pub text: SecretString,
    /// What each `${…}` stood for.
    pub parts: Vec<SecretString>,
}

/// A header's value, with everything in it that must stay secret.
pub struct SecretHeader {
    pub value: HeaderValue,
    pub secrets: Vec<SecretString>,
}

/// The path in each `${file:PATH}`.
pub fn files(template: &Template) -> Vec<String> {
    let mut files = Vec::new();
    let _ = template.expand_with(|name| {
        files.extend(name.strip_prefix("file:").map(str::to_owned));
        Ok(String::new())
    });
    files
}

pub fn expand(template: &Template, folder: &Path) -> Result<Expanded, String> {
    let mut parts = Vec::new();
    let text = template.expand_with(|name| {
        let (what, text) = match name.strip_prefix("file:") {
            Some(file) => (format!("the file {file}"), read(&folder.join(file))?),
            None => (
                format!("the environment variable {name}"),
                std::env::var(name).unwrap_or_default(),
            ),
        };
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Err(format!("{what} is unset or empty"));
        }
        if text.len() > MAX_VALUE_LENGTH || text.contains(char::is_control) {
            return Err(format!("{what} is not one line of text, of at most 64 KiB"));
        }
        parts.push(text.into());
        Ok(text.to_owned())
    })?;
    Ok(Expanded { text, parts })
}

fn read(file: &Path) -> Result<String, String> {
    let mut text = String::new();
    let opened = std::fs::File::open(file);
    match opened
        .and_then(|opened| opened.take(2 * MAX_VALUE_LENGTH as u64).read_to_string(&mut text))
    {
        Ok(_) => Ok(text),
        Err(error) => Err(format!("cannot read {}: {error}", file.display())),
    }
}

impl Expanded {
    /// The whole text and its parts, if it is long enough to be masked.
    pub fn into_secrets(self) -> Result<Vec<SecretString>, String> {
        check_length(self.text.expose_secret())?;
        Ok(self.parts.into_iter().chain([self.text]).collect())
    }
}

fn check_length(secret: &str) -> Result<(), String> {
    if secret.len() < MIN_SECRET_LENGTH {
        return Err(format!(
            "the secret is under {MIN_SECRET_LENGTH} bytes, too short to mask in replies"
        ));
    }
    Ok(())
}

impl SecretHeader {
    /// A whole value, such as `Bearer abc`, whose scheme is no secret.
    pub fn header(expanded: Expanded) -> Result<Self, String> {
        let text = expanded.text.expose_secret().trim();
        let scheme =
            text.split_once(' ').filter(|(s, _)| s.bytes().all(|b| b.is_ascii_alphabetic()));
        let secret = scheme.map_or(text, |(_, secret)| secret.trim());
        check_length(secret)?;
        let mut secrets = expanded.parts;
        secrets.push(secret.into());
        // A Basic pair that is already encoded may be echoed decoded.
        if scheme.is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))
            && let Ok(pair) = BASE64_STANDARD.decode(secret)
            && let Some((user, password)) = String::from_utf8_lossy(&pair).split_once(':')
        {
            secrets.push(if password.is_empty() { user } else { password }.into());
        }
        Ok(Self { value: sensitive(text)?, secrets })
    }

    pub fn basic(username: Expanded, password: Option<Expanded>) -> Result<Self, String> {
        let password = password.filter(|password| !password.text.expose_secret().is_empty());
        let user = username.text.expose_secret();
        let pass = password.as_ref().map_or("", |password| password.text.expose_secret());
        if user.contains(':') {
            return Err("a Basic username cannot contain `:`".into());
        }
        let pair = format!("{user}:{pass}");
        let encoded = BASE64_STANDARD.encode(pair);
        // Some services take the key as the username, with no password or a fixed one.
        let mut secrets = match password {
            None => username.into_secrets()?,
            Some(fixed) if fixed.parts.is_empty() && !username.parts.is_empty() => {
                username.into_secrets()?.into_iter().chain([fixed.text]).collect()
            }
            Some(password) => password.into_secrets()?,
        };
        secrets.push(encoded.trim_end_matches('=').into());
        Ok(Self { value: sensitive(&format!("Basic {encoded}"))?, secrets })
    }
}

fn sensitive(text: &str) -> Result<HeaderValue, String> {
    let mut value = HeaderValue::from_str(text).map_err(|_| "the value cannot go in a header")?;
    value.set_sensitive(true);
    Ok(value)
}
