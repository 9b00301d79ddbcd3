//! A client's remote server, as a section of the config with its credentials.

use std::collections::BTreeMap;

use serde_json::Value;
use toml::{Table, Value as Toml};
use url::Url;

use super::clients::Entry;
use super::section::{DECLINED, Section};
use super::values::{has_random_part, is_secret, settled};
use crate::upstream::mcp::config::{is_own_header, names_a_secret};

pub struct Endpoint {
    pub url: Url,
    pub has_key: bool,
}

impl Endpoint {
    /// A credential covers its path and all below it.
    fn shares_key_with(&self, other: &Self) -> bool {
        let path = |it: &Self| format!("{}/", it.url.path().trim_end_matches('/'));
        let covers = |one: &Self, other: &Self| one.has_key && path(other).starts_with(&path(one));
        self.url.origin() == other.url.origin() && (covers(self, other) || covers(other, self))
    }
}

impl Section<'_> {
    /// `mcp-remote URL --header "Name: value"` is a remote server by another road.
    pub(super) fn bridged(
        &mut self,
        entry: &Entry,
        arguments: &[String],
        variables: &BTreeMap<String, String>,
    ) -> Result<String, String> {
        let url =
            arguments.iter().find(|word| word.starts_with("http")).ok_or("it names no URL")?;
        let headers =
            arguments.iter().zip(arguments.iter().skip(1)).filter(|(flag, _)| *flag == "--header");
        let headers =
            headers.filter_map(|(_, header)| header.split_once(':')).map(|(name, value)| {
                let fill = |value: String, (name, it): (&String, &String)| {
                    value.replace(&format!("${{{name}}}"), it)
                };
                (name.trim().to_owned(), variables.iter().fold(value.trim().to_owned(), fill))
            });
        self.remote(entry, url, headers.collect())
    }

    pub(super) fn remote(
        &mut self,
        entry: &Entry,
        url: &str,
        headers: BTreeMap<String, String>,
    ) -> Result<String, String> {
        let name = self.values.server;
        let url =
            settled(url).ok_or("its URL has a variable that is not set, or may be a secret")?;
        let is_plain =
            |url: &Url| url.scheme().starts_with("http") && !url.authority().contains('@');
        let url =
            Url::parse(&url).ok().filter(is_plain).ok_or("its URL is not plain HTTP or HTTPS")?;
        if entry.kind.eq_ignore_ascii_case("sse")
            || url.path().trim_end_matches('/').ends_with("/sse") && entry.kind.is_empty()
        {
            return Err(
                "it uses the deprecated SSE transport. Most such servers have a /mcp address too"
                    .into(),
            );
        }
        if url.query_pairs().any(|(key, value)| is_secret(&key, &value))
            || crate::secrets::looks_secret(url.path())
            || has_random_part(url.path())
        {
            return Err("its URL holds a credential, which would be written to the config".into());
        }
        self.questions
            .ask(&format!("Connect to {url} as {name}?"))
            .then_some(())
            .ok_or(DECLINED)?;
        let host = format!(
            "{}:{}",
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or_default()
        );
        let (mut fixed, mut credentials) = (Table::new(), String::new());
        for (header, value) in headers.iter().filter(|(header, _)| !is_own_header(header)) {
            let plain =
                settled(value).filter(|it| !names_a_secret(header) && !is_secret(header, it));
            let written =
                plain.clone().unwrap_or_else(|| self.values.template(header, value, false));
            if !self.questions.ask(&format!("  Send it {header}: {written}?")) {
                continue;
            }
            if plain.is_some() {
                fixed.insert(header.clone(), written.into());
            } else {
                let [host, path, header, value] =
                    [&host, url.path(), header, &written].map(Toml::from);
                credentials += &format!(
                    "\n[[credential]]\nhost = {host}\npath = {path}\nheader = {header}\nvalue = {value}\n"
                );
            }
        }
        let endpoint = Endpoint { url: url.clone(), has_key: !credentials.is_empty() };
        if let Some(other) = self.endpoints.iter().find(|it| it.shares_key_with(&endpoint)) {
            return Err(format!(
                "a [[credential]] goes by address, so it would share a key with the server at {}",
                other.url
            ));
        }
        self.endpoints.push(endpoint);
        let mut toml = format!("[mcp.{name}]\nurl = {}\n", Toml::from(url.as_str()));
        for (key, table) in [("headers", fixed), ("oauth", self.oauth(entry))] {
            if !table.is_empty() {
                toml += &format!("{key} = {}\n", Toml::from(table));
            }
        }
        if credentials.is_empty() {
            self.note(&format!(
                "has no key. If the client signs in to it, run `tollhouse tools login {name}`."
            ));
        }
        Ok(toml + &credentials)
    }

    fn oauth(&mut self, entry: &Entry) -> Table {
        let given = |keys: &[&str]| keys.iter().find_map(|key| entry.oauth.get(*key));
        let mut table = Table::new();
        let id = given(&["clientId", "CLIENT_ID", "client_id"]).and_then(Value::as_str);
        table.extend(id.map(|id| ("client_id".into(), self.file.respell(id).into())));
        let scopes = match given(&["scopes", "scope"]).unwrap_or(&entry.scopes) {
            Value::Array(all) => all.iter().filter_map(Value::as_str).collect(),
            other => Vec::from_iter(other.as_str().unwrap_or_default().split_whitespace()),
        };
        table.extend((!scopes.is_empty()).then(|| ("scopes".into(), scopes.into())));
        let port = given(&["callbackPort"]).map(|port| format!("http://localhost:{port}/callback"));
        let callback = given(&["redirectUri"]).and_then(Value::as_str).map(str::to_owned).or(port);
        let is_local = |url: &String| {
            Url::parse(url).is_ok_and(|it| it.scheme() == "http" && crate::net::is_secure(&it))
        };
        table.extend(callback.filter(is_local).map(|url| ("callback".into(), url.into())));
        table.retain(|key, value| {
            self.questions.ask(&format!("  Sign in to it with the {key} {value}?"))
        });
        if given(&["clientSecret", "CLIENT_SECRET", "client_secret"]).is_some() {
            self.note("has a client secret. Add it as `oauth.client_secret`, with the `oauth.issuer` that it is for.");
        }
        table
    }
}
