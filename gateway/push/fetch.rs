//! Asks a git server for objects, in version 2 of its protocol (`gitprotocol-v2`).

use std::collections::BTreeSet;

use bytes::Bytes;
use gix_hash::ObjectId;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method};

use crate::model::call::git::packets;
use crate::model::{Body, HttpCall, Payload};

/// The server that a push goes to.
pub struct Server<'a> {
    push: &'a HttpCall,
    hash: gix_hash::Kind,
    features: Vec<String>,
}

#[derive(Clone, Copy)]
pub enum Fetch<'a> {
    /// The commits that lead to those wanted, and not to these.
    History { have: &'a BTreeSet<ObjectId> },
    /// Only the objects wanted, and the folders in them.
    Objects,
}

impl<'a> Server<'a> {
    pub fn new(push: &'a HttpCall, hash: gix_hash::Kind) -> Self {
        Self { push, hash, features: Vec::new() }
    }

    pub fn ask_features(&self) -> Option<HttpCall> {
        let query = Some("service=git-upload-pack".into());
        Some(HttpCall { query, ..self.call(Method::GET, "info/refs", Vec::new())? })
    }

    /// Says whether it speaks version 2.
    pub fn learn_features(&mut self, answer: &[u8]) -> bool {
        let lines = Vec::from_iter(packets::lines(answer));
        let fetch = lines.iter().find_map(|line| line.strip_prefix("fetch="));
        self.features = fetch.unwrap_or_default().split(' ').map(str::to_owned).collect();
        lines.iter().any(|line| line == "version 2")
    }

    pub fn has(&self, feature: &str) -> bool {
        self.features.iter().any(|known| known == feature)
    }

    pub fn ask_head(&self) -> Option<HttpCall> {
        self.command("ls-refs", vec!["ref-prefix HEAD".into()])
    }

    pub fn fetch(&self, wanted: &BTreeSet<ObjectId>, what: Fetch) -> Option<HttpCall> {
        let mut arguments = vec!["no-progress".to_owned(), "ofs-delta".into()];
        arguments.extend(wanted.iter().map(|id| format!("want {id}")));
        let mut add_if = |feature: &str, argument: &str| {
            if self.has(feature) {
                arguments.push(argument.into());
            }
        };
        match what {
            Fetch::History { have } => {
                add_if("filter", "filter tree:0");
                arguments.extend(have.iter().map(|id| format!("have {id}")));
            }
            Fetch::Objects => {
                add_if("filter", "filter blob:none");
                add_if("shallow", "deepen 1");
            }
        }
        arguments.push("done".into());
        self.command("fetch", arguments)
    }

    fn command(&self, name: &str, arguments: Vec<String>) -> Option<HttpCall> {
        let mut head = vec![format!("command={name}")];
        head.extend(
            (self.hash != gix_hash::Kind::Sha1).then(|| format!("object-format={}", self.hash)),
        );
        let lines = |lines: Vec<String>| packets::encode(lines.into_iter().map(|line| line + "\n"));
        let body =
            [&lines(head)[..], packets::DELIMITER, &lines(arguments), packets::FLUSH].concat();
        let mut call = self.call(Method::POST, "git-upload-pack", body)?;
        let kind = HeaderValue::from_static("application/x-git-upload-pack-request");
        call.headers.insert(CONTENT_TYPE, kind);
        Some(call)
    }

    fn call(&self, method: Method, service: &str, body: Vec<u8>) -> Option<HttpCall> {
        let (repository, _) = self.push.path.raw().rsplit_once('/')?;
        let mut headers = HeaderMap::new();
        headers.insert("git-protocol", HeaderValue::from_static("version=2"));
        // Some hosts speak git only to clients that say they are git.
        headers.insert(USER_AGENT, HeaderValue::from_static("git/2.0 (Tollhouse)"));
        headers.extend(self.push.headers.get(AUTHORIZATION).map(|it| (AUTHORIZATION, it.clone())));
        Some(HttpCall {
            method,
            path: format!("{repository}/{service}").parse().ok()?,
            query: None,
            headers,
            body: Body::Whole(Payload(body.into())),
            findings: BTreeSet::new(),
            api: None,
            reading: Default::default(),
            ..self.push.clone()
        })
    }
}

pub fn head_in(answer: &[u8]) -> Option<ObjectId> {
    packets::lines(answer).find_map(|line| line.strip_suffix(" HEAD")?.parse().ok())
}

/// `None` if the server refused.
pub fn pack_in(answer: &[u8]) -> Option<Bytes> {
    let mut all = packets::data(answer);
    all.find(|packet| packet.trim_ascii_end() == b"packfile")?;
    Some(packets::first_band(all).into())
}
