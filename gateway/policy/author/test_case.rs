//! A call as a test case or a command line describes it.

use std::collections::{BTreeMap, BTreeSet};

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use crate::model::call::{Api, aws, kubernetes};
use crate::model::{
    Body, Call, Claims, Effect, HttpCall, McpAction, McpCall, Path, Payload, Scheme, TunnelCall,
};

/// A call, who makes it, and for a test what should come of it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TestCase {
    pub name: Option<String>,
    pub agent: Option<String>,
    pub actor: Option<String>,
    pub groups: Option<Vec<String>>,
    pub claims: Option<Claims>,
    #[serde(deserialize_with = "instant")]
    pub time: Option<Timestamp>,

    /// `METHOD URL`, `websocket URL`, `tunnel HOST:PORT`, or an MCP action, its server and its URI.
    pub request: Option<String>,
    /// `SERVER/TOOL`.
    pub tool: Option<String>,
    pub headers: Option<BTreeMap<String, String>>,
    pub args: Option<Json>,
    pub json: Option<Json>,
    pub form: Option<String>,
    pub body: Option<String>,
    pub graphql: Option<String>,
    /// Refs, with `:` before those that are deleted.
    pub push: Option<Vec<String>>,
    pub push_options: Option<Vec<String>>,
    pub findings: Option<BTreeSet<String>>,
    pub redacted: Option<BTreeSet<String>>,
    /// What GitHub would say of the ids in a GraphQL mutation.
    pub repositories: Option<BTreeSet<String>>,
    /// The service that it is signed for, or all of `context.aws`.
    pub aws: Option<Reading<aws::Request>>,
    /// The name of the cluster that it goes to, or all of `context.kubernetes`.
    pub kubernetes: Option<Reading<kubernetes::Request>>,

    /// Those that the actor already has.
    pub labels: Option<BTreeSet<String>>,
    /// The links and addresses that first appeared in a reply. Others are the agent's own.
    pub received: Option<BTreeSet<String>>,

    pub expect: Option<Expected>,
    pub effect: Option<Effect>,
    pub rule: Option<String>,
    pub summary: Option<String>,
    /// A held step goes ahead, and so counts in the history.
    pub approved: Option<bool>,
    pub response_bytes: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub step: Vec<TestCase>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expected {
    Allow,
    Hold,
    Deny,
    /// Allowed, but its reply goes over a byte budget.
    Cut,
}

/// How a request to a known API is read.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a name, or a table of what rules read")]
pub enum Reading<T> {
    /// As the gateway does, for this service or cluster.
    For(String),
    Given(T),
}

/// JSON as its exact text, or as a TOML value.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Json {
    Text(String),
    Value(Value),
}

impl Json {
    fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Value(value) => value.to_string(),
        }
    }
}

/// TOML has times of its own, so one may come with quotes or without.
fn instant<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        toml::Value::Datetime(time) => time.to_string(),
        _ => String::new(),
    };
    let wrong = |_| serde::de::Error::custom("write a time as 2030-01-01T09:00:00Z");
    text.parse::<Timestamp>().map(Some).map_err(wrong)
}

fn push_body(refs: &[String], options: &[String]) -> String {
    let packet = |line: &String| format!("{:04x}{line}", line.len() + 4);
    let lines = refs.iter().enumerate().map(|(position, name)| {
        let (name, new) = name.strip_prefix(':').map_or((name.as_str(), "2"), |name| (name, "0"));
        let abilities = match (position, options) {
            (0, []) => "\0report-status",
            (0, _) => "\0report-status push-options",
            _ => "",
        };
        packet(&format!("{} {} {name}{abilities}", "1".repeat(40), new.repeat(40)))
    });
    let ending = if options.is_empty() { "" } else { "0000" };
    lines.collect::<String>() + "0000" + &options.iter().map(packet).collect::<String>() + ending
}

impl TestCase {
    /// As it stands in a `tests.toml`.
    pub fn to_toml(&self) -> String {
        toml::to_string(&BTreeMap::from([("case", [self])])).unwrap_or_default()
    }

    pub fn call(&self) -> Result<Call, String> {
        let words: Vec<_> = self.request.iter().flat_map(|line| line.split_whitespace()).collect();
        match (self.tool.as_deref(), words.as_slice()) {
            (Some(tool), []) => {
                let (server, name) = tool.split_once('/').ok_or("write a tool as SERVER/TOOL")?;
                self.mcp(server, McpAction::Tool { name: name.into() })
            }
            (Some(_), _) => Err("give either `request` or `tool`".into()),
            (None, [action @ ("tunnel" | "tcp"), target]) => {
                let (host, port) =
                    target.rsplit_once(':').ok_or(format!("write {action} HOST:PORT"))?;
                let host = host.parse().map_err(|error| format!("{error}"))?;
                let port = port.parse().map_err(|_| format!("{port:?} is not a port"))?;
                Ok(Call::Tunnel(TunnelCall { host, port, tcp: *action == "tcp" }))
            }
            (None, [method, url]) if url.contains("://") => {
                let http = self.http(method, url)?;
                Ok(Call::Http(HttpCall { api: self.api(&http)?.map(Into::into), ..http }))
            }
            (None, [action, server, rest @ ..]) => {
                let action = match (*action, rest.join(" ")) {
                    ("read_resource", uri) => McpAction::ReadResource { uri },
                    ("subscribe_resource", uri) => McpAction::SubscribeResource { uri },
                    ("get_prompt", name) => McpAction::GetPrompt { name },
                    ("complete", name) => McpAction::Complete { name },
                    ("sample", _) => McpAction::Sample,
                    ("elicit", _) => McpAction::Elicit,
                    ("list_roots", _) => McpAction::ListRoots,
                    _ => return Err(format!("{server:?} is not a URL with http:// or https://")),
                };
                self.mcp(server, action)
            }
            (None, _) => {
                Err("give a request such as \"GET https://example.com/\", or a tool".into())
            }
        }
    }

    fn api(&self, call: &HttpCall) -> Result<Option<Api>, String> {
        let api = match (&self.aws, &self.kubernetes) {
            (None, None) => return Ok(None),
            (Some(Reading::Given(request)), None) => Ok(Api::Aws(request.clone())),
            (None, Some(Reading::Given(request))) => Ok(Api::Kubernetes(request.clone())),
            (Some(Reading::For(service)), None) => {
                let own =
                    aws::DOMAINS.iter().find_map(|domain| aws::Endpoint::of(&call.host, domain));
                let endpoint =
                    own.unwrap_or(aws::Endpoint { service: service.clone(), ..Default::default() });
                let region = endpoint.region.clone().unwrap_or("us-east-1".into());
                aws::Request::read(call, endpoint, aws::Scope { region, service: service.clone() })
                    .map(Api::Aws)
            }
            (None, Some(Reading::For(cluster))) => {
                kubernetes::Request::read(cluster, call, call.path.raw()).map(Api::Kubernetes)
            }
            _ => return Err("give only one of `aws` and `kubernetes`".into()),
        };
        api.map(Some).map_err(|why| format!("it is refused before policy. {why}"))
    }

    pub(in crate::policy) fn set_api(&mut self, api: Api) {
        match api {
            Api::Aws(request) => self.aws = Some(Reading::Given(request)),
            Api::Kubernetes(request) => self.kubernetes = Some(Reading::Given(request)),
        }
    }

    fn mcp(&self, server: &str, action: McpAction) -> Result<Call, String> {
        if self.json.is_some() || !self.payload()?.1.is_empty() || self.headers.is_some() {
            return Err("an MCP call has `args`, and no body or headers".into());
        }
        let args = self.args.as_ref().map_or("{}".into(), Json::text);
        let params = match action {
            McpAction::Tool { .. } | McpAction::GetPrompt { .. } => {
                format!("{{\"arguments\":{args}}}")
            }
            _ => args,
        };
        let params = serde_json::value::RawValue::from_string(params);
        Ok(Call::Mcp(McpCall {
            server: server.into(),
            method: self.request.clone().unwrap_or_default(),
            params: params.map_err(|error| format!("the arguments are not JSON: {error}"))?,
            findings: self.findings.clone().unwrap_or_default(),
            action,
        }))
    }

    /// The body, and the content type that goes with it.
    fn payload(&self) -> Result<(Option<&'static str>, String), String> {
        const JSON: Option<&str> = Some("application/json");
        let bodies = [
            self.json.as_ref().map(|json| (JSON, json.text())),
            self.graphql.as_ref().map(|query| (JSON, json!({ "query": query }).to_string())),
            self.form.clone().map(|form| (Some("application/x-www-form-urlencoded"), form)),
            self.push.as_ref().map(|refs| {
                (
                    Some("application/x-git-receive-pack-request"),
                    push_body(refs, self.push_options.as_deref().unwrap_or_default()),
                )
            }),
            self.body.clone().map(|body| (None, body)),
        ];
        let mut bodies = bodies.into_iter().flatten();
        match (bodies.next(), bodies.next()) {
            (first, None) => Ok(first.unwrap_or_default()),
            _ => Err("give only one of `json`, `form`, `body`, `graphql` and `push`".into()),
        }
    }

    fn http(&self, method: &str, url: &str) -> Result<HttpCall, String> {
        if self.args.is_some() {
            return Err("give an HTTP request its arguments as `json` or `form`".into());
        }
        let wrong =
            |why: &dyn std::fmt::Display| format!("{method} {url} is refused before policy: {why}");
        let uri: Uri = url.parse().map_err(|error| wrong(&error))?;
        let scheme = match uri.scheme_str() {
            Some("http" | "ws") => Scheme::Http,
            Some("https" | "wss") => Scheme::Https,
            _ => return Err(wrong(&"its scheme is not http or https")),
        };
        let (media, body) = self.payload()?;
        let fetches = uri.path().ends_with("/git-upload-pack");
        let media = media.or(fetches.then_some("application/x-git-upload-pack-request"));
        let mut headers = HeaderMap::new();
        headers.extend(media.map(|media| (CONTENT_TYPE, HeaderValue::from_static(media))));
        for (name, value) in self.headers.iter().flatten() {
            let name: HeaderName = name.parse().map_err(|error| wrong(&error))?;
            headers.insert(name, value.parse().map_err(|error| wrong(&error))?);
        }
        let websocket = method == "websocket";
        Ok(HttpCall {
            method: if websocket { Method::GET } else { method.parse().map_err(|e| wrong(&e))? },
            scheme,
            host: uri.host().unwrap_or_default().parse().map_err(|error| wrong(&error))?,
            port: uri.port_u16().unwrap_or(scheme.default_port()),
            path: Path::of_request(uri.path()).map_err(|error| wrong(&error))?,
            query: uri.query().map(Into::into),
            headers,
            body: Body::Whole(Payload(body.into())),
            route: None,
            websocket,
            repositories: self.repositories.iter().flatten().map(|it| it.to_lowercase()).collect(),
            reading: Default::default(),
            redacted: self.redacted.clone().unwrap_or_default(),
            message: false,
            api: None,
            findings: self.findings.clone().unwrap_or_default(),
        })
    }
}
