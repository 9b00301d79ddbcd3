//! The operations that a document describes, in the gateway's terms.

use std::collections::BTreeSet;

use miette::Result;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use url::Url;

use super::document::Node;
use super::fields::{self, Body};
use crate::model::{Host, Path};
use crate::policy::pattern::{PathPattern, placeholders};

const METHODS: [&str; 9] =
    ["get", "head", "options", "query", "post", "put", "patch", "delete", "trace"];
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'\\').add(b'"').add(b'<').add(b'>');
/// What a test puts for a parameter. No API is likely to have a fixed segment like it.
const SAMPLE: &str = "x1";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Server {
    pub scheme: String,
    pub host: String,
    pub port: u16,
    /// With no slash at its end.
    pub base: String,
}

pub struct Operation {
    pub server: Server,
    pub method: String,
    /// As an effect's `path`.
    pub path: String,
    /// The query that some documents write after a path.
    pub query: String,
    pub id: Option<String>,
    pub tag: Option<String>,
    pub summary: Option<String>,
    pub body: Body,
}

#[derive(Default)]
pub struct Operations {
    pub all: Vec<Operation>,
    /// What was left out, for the person who imports it.
    pub notes: BTreeSet<String>,
}

impl Server {
    pub fn of(url: &Url) -> Result<Self, String> {
        let is_web = ["http", "https"].contains(&url.scheme());
        let host = url
            .host_str()
            .filter(|_| is_web)
            .ok_or(format!("{url} is not an http:// or https:// URL"))?;
        Ok(Self {
            scheme: url.scheme().into(),
            host: host.parse::<Host>().map_err(|error| error.to_string())?.to_string(),
            port: url.port_or_known_default().unwrap_or(443),
            base: percent_encoding::percent_decode_str(url.path().trim_end_matches('/'))
                .decode_utf8_lossy()
                .into(),
        })
    }

    pub fn origin(&self) -> String {
        let host =
            if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        match (self.scheme.as_str(), self.port) {
            ("https", 443) | ("http", 80) => format!("{}://{host}", self.scheme),
            (scheme, port) => format!("{scheme}://{host}:{port}"),
        }
    }
}

impl Operation {
    fn with_parameters(&self, fill: &str) -> String {
        let parts = placeholders(&self.path).unwrap_or_default().into_iter();
        parts.flat_map(|(literal, name)| [literal, name.map_or("", |_| fill)]).collect()
    }

    /// What makes it the same operation in a later version, whatever it is then called.
    pub fn key(&self) -> String {
        format!("{} {}{}", self.method, self.server.host, self.with_parameters("{}"))
    }

    pub fn sample_url(&self) -> String {
        self.server.origin() + &self.with_parameters(SAMPLE).replace('*', SAMPLE)
    }
}

const MAX_URL_BYTES: usize = 2000;
const NO_SERVER: &str = "Say where the API is with --url, as in --url https://api.example.com/v1.";

/// The URL of the first server that this node names, with its variables' defaults in it.
fn first_server(node: &Node) -> Result<Option<String>> {
    if let Some(server) = node.items("servers")?.first() {
        let template = server.text("url")?.unwrap_or_default();
        let mut url = String::new();
        for (literal, name) in
            placeholders(&template).map_err(|why| server.mistake(why.message, NO_SERVER))?
        {
            let default = name
                .and_then(|name| server.get("variables")?.get(name)?.text("default").transpose())
                .transpose()?;
            url += &(literal.to_owned()
                + &default.or(name.map(|name| format!("{{{name}}}"))).unwrap_or_default());
            if url.len() > MAX_URL_BYTES {
                return Err(server.mistake("its URL is too long", NO_SERVER));
            }
        }
        return Ok(Some(url));
    }
    let base = node.text("basePath")?;
    let Some(host) = node.text("host")? else { return Ok(base) };
    let schemes = node.items("schemes")?;
    let is_plain =
        schemes.iter().any(|it| it.value == "http") && schemes.iter().all(|it| it.value != "https");
    Ok(Some(format!(
        "{}://{host}{}",
        if is_plain { "http" } else { "https" },
        base.unwrap_or_default()
    )))
}

/// `nodes` may name servers, the innermost first. A given URL with no path keeps the document's.
fn server(nodes: [&Node; 3], given: Option<&Url>) -> Result<Server> {
    let [.., root] = nodes;
    let named = nodes
        .into_iter()
        .find_map(|node| first_server(node).map(|url| url.map(|url| (node, url))).transpose());
    let (node, url) = named.transpose()?.unwrap_or((root, "/".into()));
    let parsed = match given {
        Some(given) if given.path() != "/" => Ok(given.clone()),
        Some(given) => {
            let path = url.split_once("//").map_or(&*url, |(_, rest)| {
                rest.find('/').and_then(|at| rest.get(at..)).unwrap_or("/")
            });
            given.join(if path.starts_with('{') { "/" } else { path })
        }
        None if url.starts_with("//") => Url::parse(&format!("https:{url}")),
        None if url.contains('{') => {
            return Err(
                node.mistake(format!("the server {url} has a variable with no default"), NO_SERVER)
            );
        }
        None => Url::parse(&url),
    };
    let parsed =
        parsed.map_err(|_| node.mistake("no server is named by its whole URL", NO_SERVER))?;
    Server::of(&parsed).map_err(|why| node.mistake(why, NO_SERVER))
}

/// A template as an effect's path. `several` are the parameters whose values may have slashes.
fn path_pattern(template: &str, several: &[String]) -> Result<String, String> {
    // Some documents tell operations apart by a query or a fragment in the key.
    let template = template.split(['?', '#']).next().unwrap_or_default();
    let mut path = String::new();
    for (literal, name) in placeholders(template).map_err(|why| why.message)? {
        if literal.contains(['*', '}']) {
            return Err("its path has a * or a stray }".into());
        }
        path.extend(utf8_percent_encode(literal, ESCAPED));
        match name {
            Some(name) if name.contains(['+', '*']) || several.iter().any(|it| it == name) => {
                path.push('*')
            }
            Some(name) => {
                let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
                // In a summary, these two stand for the request's own.
                let is_taken = ["", "path", "host"].contains(&&*plain);
                path += &format!("{{{plain}{}}}", if is_taken { "_" } else { "" });
            }
            None => {}
        }
    }
    let path = path
        .parse::<Path>()
        .map_err(|why| format!("no request can have its path, since {why}"))?
        .normal()
        .into_owned();
    if path.contains("//") {
        return Err("its path has an empty segment".into());
    }
    PathPattern::parse(&path).map_err(|why| why.message)?;
    Ok(path)
}

impl Operations {
    /// `url` takes the place of the document's servers.
    pub fn read(root: &Node, url: Option<&Url>) -> Result<Self> {
        let mut operations = Self::default();
        for (template, item) in root.members("paths")? {
            let help = "Other files are never read. Bundle the document into one, as `redocly bundle` does.";
            let item = item
                .resolved()?
                .ok_or_else(|| item.mistake("this path is in another file", help))?;
            if !template.starts_with('/') || !item.value.is_object() {
                return Err(item.mistake(
                    "a path must start with /, and be an object of methods",
                    "Correct it.",
                ));
            }
            let mut keys = item.value.as_object().into_iter().flat_map(|it| it.keys());
            if let Some(key) = keys.find(|key| {
                !METHODS.contains(&key.as_str()) && METHODS.contains(&&*key.to_lowercase())
            }) {
                return Err(item.mistake(format!("{key} is not in lower case"), "Correct it."));
            }
            for (method, node) in
                METHODS.into_iter().filter_map(|method| Some((method, item.get(method)?)))
            {
                let node = node
                    .resolved()?
                    .ok_or_else(|| node.mistake("this operation is in another file", help))?;
                if !node.value.is_object() {
                    return Err(node.mistake("an operation must be an object", "Correct it."));
                }
                operations.add(&method.to_uppercase(), template, [&node, &item, root], url)?;
            }
        }
        if operations.all.is_empty() {
            return Err(root.mistake(
                "it describes no operation",
                "Give the file that has the API's `paths`.",
            ));
        }
        let others = root.items("servers")?.into_iter().skip(1).filter(|_| url.is_none());
        for other in others.filter_map(|server| server.text("url").ok()?) {
            operations.notes.insert(format!(
                "The server {other} is left out. Import it with --url and another --name."
            ));
        }
        Ok(operations)
    }

    fn add(
        &mut self,
        method: &str,
        template: &str,
        nodes: [&Node; 3],
        url: Option<&Url>,
    ) -> Result<()> {
        let [node, item, root] = nodes;
        // A document is trusted for one host, which its reader sees at its top.
        let main =
            server([root; 3], url).ok().or_else(|| self.all.first().map(|it| it.server.clone()));
        let server = server(nodes, url)?;
        if main.is_some_and(|main| main.origin() != server.origin()) {
            self.notes.insert(format!(
                "What is on {} is left out, since that is not the first server.",
                server.origin()
            ));
            return Ok(());
        }
        let mut parameters = Vec::new();
        for parameter in [node.items("parameters")?, item.items("parameters")?].concat() {
            parameters.extend(fields::follow(&parameter, &mut self.notes)?);
        }
        let has_slashes = |it: &&Node| {
            ["x-multi-segment", "x-ms-skip-url-encoding"].iter().any(|key| it.value[key] == true)
        };
        let several =
            parameters.iter().filter(has_slashes).filter_map(|it| it.text("name").ok()?);
        let path =
            match path_pattern(&format!("{}{template}", server.base), &Vec::from_iter(several)) {
                Ok(path) => path,
                Err(why) => {
                    self.notes.insert(format!("{method} {template} is left out: {why}."));
                    return Ok(());
                }
            };
        self.all.push(Operation {
            server,
            method: method.into(),
            path,
            query: template.split_once(['?', '#']).unwrap_or_default().1.into(),
            id: node.text("operationId")?,
            tag: node.items("tags")?.first().map(Node::to_text).transpose()?,
            summary: node.text("summary")?,
            body: Body::read(node, &parameters, &mut self.notes)?,
        });
        Ok(())
    }
}
