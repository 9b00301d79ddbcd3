//! Where a call's data goes, and what its result gives the actor.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::LazyLock;

use http::header::{AUTHORIZATION, COOKIE};
use regex::bytes::Regex;
use url::Url;

use super::{Facts, Known, failed, node};
use crate::model::flow::{Audience, FirstSeen, ResultKind, WITH_SUB_AGENTS};
use crate::model::{Call, Effect, HttpCall};
use crate::net::headers::content_length;
use crate::policy::destinations::{self, Destination, MAX_DESTINATIONS};
use crate::policy::links;
use crate::policy::rule::{Field, Source};

/// A call with more outside destinations, or longer ones, counts as composed by the agent.
const MAX_TRACED: usize = 50;
const MAX_SPELLING_BYTES: usize = 2048;

/// What common clients send of themselves. Any other header could carry data.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static PLAIN_HEADER: LazyLock<Regex> = LazyLock::new(|| {
    let clients = "curl|Wget|python-requests|python-httpx|Python-urllib|Go-http-client|node|undici";
    let codings = "(?:(?:gzip|deflate|br|zstd|identity)(?:, ?)?){1,4}";
    let pattern = format!(
        r"^(?:user-agent:(?:{clients})(?:/[0-9.]{{1,8}})?|accept:\*/\*|accept-language:\*|sec-fetch-mode:cors|accept-encoding:{codings})$"
    );
    Regex::new(&pattern).expect("a valid pattern")
});

/// What a call's pin, or the effects that match it, say.
#[derive(Clone)]
pub struct Flow<'a> {
    pub destinations: Vec<&'a Field>,
    pub changes: Vec<&'a Field>,
    pub audience: Audience,
    pub result: BTreeSet<ResultKind>,
    /// Whether the result also has the kinds that follow from the host.
    pub has_default_result: bool,
    /// The call has an argument that its pin does not know, which could send it anywhere.
    pub has_undeclared: bool,
}

/// A destination, with the text by which it can be traced.
#[derive(Clone)]
pub struct Place {
    pub destination: Destination,
    spelling: Option<Rc<str>>,
    /// The call does not name it: it is its host, or unknown.
    is_implied: bool,
}

impl Default for Flow<'_> {
    fn default() -> Self {
        Self {
            destinations: Vec::new(),
            changes: Vec::new(),
            audience: Audience::Own,
            result: BTreeSet::new(),
            has_default_result: false,
            has_undeclared: false,
        }
    }
}

impl Place {
    fn untraceable(destination: Destination) -> Self {
        Self { destination, spelling: None, is_implied: false }
    }

    fn named(text: &str) -> Option<Self> {
        Some(Self {
            spelling: spelling(text).map(Rc::from),
            ..Self::untraceable(Destination::parse(text)?)
        })
    }
}

/// A URL is traced whole, since its path can carry data. People leave its scheme out.
pub fn spelling(text: &str) -> Option<String> {
    let text = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
    let text = text.strip_suffix('/').unwrap_or(text);
    (1..=MAX_SPELLING_BYTES).contains(&text.len()).then(|| text.into())
}

/// `None` if the request carries anything but its URL.
fn spelling_of_request(http: &HttpCall) -> Option<String> {
    let is_plain = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
        PLAIN_HEADER.is_match(&[name.as_ref(), &b":"[..], value.as_bytes()].concat())
    };
    let is_bare = http.body.bytes().is_empty()
        && !http.websocket
        && http.headers.len() == http.headers.keys_len()
        && http.headers.iter().all(is_plain);
    let query = http.query.as_ref().map(|query| format!("?{query}")).unwrap_or_default();
    spelling(&format!("{}{}{query}", http.authority(), http.path.raw())).filter(|_| is_bare)
}

impl<'a, 'c: 'a> Facts<'a, 'c> {
    pub(super) fn destination_set(&mut self, source: Source) -> Known<Vec<String>> {
        let is_stated = matches!(source, Source::Destinations | Source::Strangers);
        let mut places = self.places(is_stated)?;
        let granted = destinations::Known::granted(self.question.actor);
        if source != Source::Destinations {
            places.retain(|place| !self.rules.own.covers(&place.destination));
        }
        let mut set = Vec::new();
        for place in places {
            let is_granted = granted.covers(&place.destination);
            let is_in = match source {
                Source::Destinations => true,
                Source::Strangers => !is_granted && !self.rules.known.covers(&place.destination),
                _ if is_granted => source == Source::Named,
                // Until it is traced it counts as an outsider, so that most calls need no tracing.
                Source::Outsiders => self.first_seen(&place) != Ok(FirstSeen::Person),
                Source::Named => self.first_seen(&place)? == FirstSeen::Person,
                Source::Received => self.first_seen(&place)? == FirstSeen::Reply,
                _ => self.first_seen(&place)? == FirstSeen::Agent,
            };
            set.extend(is_in.then(|| place.destination.text().clone()));
        }
        Ok(set)
    }

    fn first_seen(&mut self, place: &Place) -> Known<FirstSeen> {
        let Some(spelling) = &place.spelling else { return Ok(FirstSeen::Agent) };
        let Some(traced) = &self.question.history.first_seen else {
            self.untraced.extend((self.untraced.len() < MAX_TRACED).then(|| spelling.to_string()));
            return Err(failed("destinations", "have not been traced"));
        };
        Ok(match traced.get(&**spelling) {
            // A short name may stand in a task by chance.
            Some(FirstSeen::Person) if matches!(place.destination, Destination::Name(_)) => {
                FirstSeen::Agent
            }
            // One of them may have put it where another reads it.
            Some(FirstSeen::Reply) if self.question.history.labels.contains(WITH_SUB_AGENTS) => {
                FirstSeen::Agent
            }
            seen => seen.copied().unwrap_or(FirstSeen::Agent),
        })
    }

    /// Everywhere that it goes or links to. `is_stated` leaves out what its arguments do not name.
    fn places(&mut self, is_stated: bool) -> Known<Vec<Place>> {
        let (flow, call) = (self.flow.clone()?, self.question.call);
        let is_declared = !flow.destinations.is_empty();
        if !is_declared && (flow.audience == Audience::Own || is_stated && call.as_mcp().is_none())
        {
            return Ok(Vec::new());
        }
        let is_read = self.effect.clone()? == Effect::Read;
        let mut places = self.declared_places(&flow, !is_stated)?;
        if places.len() > MAX_DESTINATIONS {
            return Err(failed("destinations", node::too_many()));
        }
        // Any other text, or a choice of several links, could carry data.
        if is_read && call.as_mcp().is_some() && self.count_texts()? > 1 {
            places.iter_mut().for_each(|place| place.spelling = None);
        }
        if (places.is_empty() || flow.has_undeclared)
            && flow.audience == Audience::Open
            && !is_stated
        {
            places.push(implied_place(call));
        }
        // A link in a plain read adds nobody to its host, and a huge upload cannot be looked through.
        let length = call.as_http().and_then(|http| content_length(&http.headers));
        let is_huge = !is_declared && length > Some(self.rules.snapshot.settings.body as u64);
        if (is_read || is_huge) && places.iter().any(|place| place.is_implied) {
            return Ok(places);
        }
        let mut in_text = Vec::new();
        let mut inside = Vec::new();
        self.each_text(|text| {
            let spelt = is_read.then(|| spelling(text)).flatten();
            let traced = |spelt: String| {
                places
                    .iter()
                    .take(MAX_TRACED)
                    .find(|place| place.spelling.as_deref() == Some(&spelt))
            };
            if let Some(url) = spelt.and_then(traced) {
                // Where it may redirect came with it, from wherever it came.
                let mut targets = Vec::new();
                links::add_links(text, &mut targets);
                let targets =
                    targets.into_iter().take((MAX_DESTINATIONS + 1).saturating_sub(inside.len()));
                return inside
                    .extend(targets.map(|destination| Place { destination, ..url.clone() }));
            }
            links::add_links(text, &mut in_text);
            // What a search asks about is not sent there.
            if !is_read || is_declared {
                links::add_addresses(text, &mut in_text);
            }
        })?;
        places.extend(inside);
        if places.len() + in_text.len() > MAX_DESTINATIONS {
            return Err(failed("destinations", node::too_many()));
        }
        // A link in text may have any path, so the host's having been named does not cover it.
        let is_new = |one: &Destination| {
            matches!(one, Destination::Host(_))
                || places.iter().take(MAX_TRACED).all(|place| place.destination != *one)
        };
        in_text.retain(is_new);
        let whole = |one: Destination| Place {
            spelling: matches!(one, Destination::Address(_)).then(|| one.text().as_str().into()),
            ..Place::untraceable(one)
        };
        places.extend(in_text.into_iter().map(whole));
        Ok(places)
    }

    fn declared_places(&mut self, flow: &Flow<'a>, with_changes: bool) -> Known<Vec<Place>> {
        let mut places = Vec::new();
        for field in &flow.destinations {
            places.extend(self.texts(field)?.iter().filter_map(|text| Place::named(text)));
        }
        for field in flow.changes.iter().filter(|_| with_changes) {
            let thing = |id| {
                Place::untraceable(Destination::Name(format!("{}={id}", field.steps.join("."))))
            };
            places.extend(self.texts(field)?.into_iter().map(thing));
        }
        Ok(places)
    }

    /// The values of a field that has one, or a list of them.
    fn texts(&mut self, field: &'a Field) -> Known<Vec<String>> {
        let mut texts = Vec::new();
        for node in self.find_all(field)? {
            let node = self.tree.node(node);
            let list = node.text().err().map(|_| node.elements());
            let list = list.transpose().map_err(|flaw| failed(field, flaw))?;
            for node in list
                .as_deref()
                .unwrap_or(std::slice::from_ref(node))
                .iter()
                .filter(|it| !it.is_null())
            {
                texts.push(node.text().map_err(|flaw| failed(field, flaw))?.into_owned());
            }
        }
        Ok(texts)
    }

    /// What its pin or its effects declare, and the call names.
    pub fn declared_destinations(&mut self) -> Known<Vec<Destination>> {
        let places = self.declared_places(&self.flow.clone()?, true)?;
        Ok(places.into_iter().map(|place| place.destination).collect())
    }

    /// Those, and the addresses and links in any argument.
    pub fn all_destinations(&mut self) -> Known<Vec<Destination>> {
        let mut found = self.declared_destinations()?;
        self.each_text(|text| {
            links::add_addresses(text, &mut found);
            links::add_links(text, &mut found);
        })?;
        match found.len() > MAX_DESTINATIONS {
            true => Err(failed("destinations", node::too_many())),
            false => Ok(found),
        }
    }

    /// What is in doubt counts as every kind.
    pub fn result(&mut self) -> BTreeSet<ResultKind> {
        let Ok(flow) = self.flow.clone() else { return ResultKind::ALL.into() };
        let mut kinds = flow.result.clone();
        if flow.has_default_result {
            kinds.insert(ResultKind::Untrusted);
            kinds.extend(self.is_host_private().then_some(ResultKind::Private));
        } else if self.question.call.as_mcp().is_some() && !kinds.contains(&ResultKind::Private) {
            // A tool that fetches public pages can fetch the intranet's too.
            let urls: Known<Vec<_>> =
                flow.destinations.iter().map(|field| self.texts(field)).collect();
            let is_public = |urls: Vec<String>| {
                urls.is_empty() == flow.destinations.is_empty()
                    && urls.iter().all(|url| self.is_public_url(url))
            };
            kinds.extend(
                (!urls.is_ok_and(|urls| is_public(urls.concat()))).then_some(ResultKind::Private),
            );
        }
        kinds
    }

    fn is_public_url(&self, text: &str) -> bool {
        let url = if text.contains("://") || text.starts_with("file:") {
            Url::parse(text)
        } else {
            Url::parse(&format!("https://{text}"))
        };
        url.is_ok_and(|url| {
            ["http", "https"].contains(&url.scheme())
                && url.username().is_empty()
                && url
                    .host_str()
                    .is_some_and(|host| !self.rules.is_private(host.trim_end_matches('.')))
        })
    }

    fn is_host_private(&self) -> bool {
        let call = self.question.call;
        let is_signed_in = |http: &HttpCall| {
            http.route.is_some()
                || [AUTHORIZATION, COOKIE].iter().any(|name| http.headers.contains_key(name))
        };
        call.as_http().is_some_and(is_signed_in) || self.rules.is_private(call.resource())
    }
}

fn implied_place(call: &Call) -> Place {
    let (destination, spelling) = match call {
        Call::Mcp(_) => (Destination::Unreadable(destinations::UNKNOWN.into()), None),
        _ => (
            Destination::Host(call.resource().into()),
            call.as_http().and_then(spelling_of_request),
        ),
    };
    Place { destination, spelling: spelling.map(Rc::from), is_implied: true }
}
