//! What an HTTP server has asked one client to remember: its cookies, and where it has moved.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum_extra::extract::cookie::Cookie;
use http::header::SET_COOKIE;
use http::{HeaderMap, HeaderValue};
use jiff::Timestamp;

use crate::upstream::fetch::McpUrl;

const MOST_COOKIES: usize = 32;
/// As in browsers.
const LONGEST_COOKIE: usize = 4096;

#[derive(Default)]
pub struct Affinity {
    /// Where a redirect led.
    pub url: Option<Arc<McpUrl>>,
    /// Load balancers keep a session on one node by these. They go back to this server alone.
    cookies: BTreeMap<String, String>,
    /// When the sign-in was made under which those were set.
    sign_in: Option<Timestamp>,
}

impl Affinity {
    /// A cookie may stand for an account, so it ends with its sign-in. Says whether one has ended.
    pub fn use_sign_in(&mut self, since: Option<Timestamp>) -> bool {
        let has_ended =
            std::mem::replace(&mut self.sign_in, since).is_some_and(|old| Some(old) != since);
        if has_ended {
            self.cookies.clear();
        }
        has_ended
    }

    pub fn keep_cookies(&mut self, response: &HeaderMap) {
        let set = response.get_all(SET_COOKIE).iter().filter(|it| it.len() <= LONGEST_COOKIE);
        for cookie in set.filter_map(|it| Cookie::parse(it.to_str().ok()?).ok()) {
            self.cookies.remove(cookie.name());
            let is_over = match cookie.max_age() {
                Some(age) => !age.is_positive(),
                None => {
                    cookie.expires_datetime().is_some_and(|end| end < std::time::SystemTime::now())
                }
            };
            if !is_over && self.cookies.len() < MOST_COOKIES {
                self.cookies.insert(cookie.name().into(), cookie.value().into());
            }
        }
    }

    pub fn cookie_header(&self) -> Option<HeaderValue> {
        let pairs = self.cookies.iter().map(|(name, value)| format!("{name}={value}"));
        (!self.cookies.is_empty()).then(|| Vec::from_iter(pairs).join("; ").try_into().ok())?
    }
}
