//! One spelling for each host.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A canonical host: lower case, punycode, no trailing dot, IPv6 in brackets.
///
/// The same value feeds policy, DNS, SNI and the log.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Host(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a host name or an IP address")]
pub struct BadHost(String);

impl Host {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.0.trim_matches(['[', ']']).parse().ok()
    }

    /// The name itself and each suffix. An address lies in no domain.
    pub fn domains(&self) -> impl Iterator<Item = &str> {
        let name = self.ip().is_none().then_some(self.as_str());
        std::iter::successors(name, |name| name.split_once('.').map(|(_, parent)| parent))
    }
}

impl FromStr for Host {
    type Err = BadHost;

    fn from_str(text: &str) -> Result<Self, BadHost> {
        let bad = || BadHost(text.chars().take(300).collect());
        if text.contains('%') {
            return Err(bad());
        }
        match url::Host::parse(text).map_err(|_| bad())? {
            url::Host::Domain(name) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                let is_label = |label: &str| {
                    (1..=63).contains(&label.len())
                        && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
                };
                let valid = name.len() <= 253 && name.split('.').all(is_label);
                valid.then(|| Self(name.to_owned())).ok_or_else(bad)
            }
            // Resolvers disagree on hex, octal and integer forms.
            url::Host::Ipv4(address) if address.to_string() != text => Err(bad()),
            url::Host::Ipv6(address) => Ok(Self(match address.to_ipv4_mapped() {
                Some(mapped) => mapped.to_string(),
                None => format!("[{address}]"),
            })),
            address => Ok(Self(address.to_string())),
        }
    }
}

impl TryFrom<String> for Host {
    type Error = BadHost;

    fn try_from(text: String) -> Result<Self, BadHost> {
        text.parse()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::seeded::cases(2000))]

        #[test]
        fn an_accepted_host_is_canonical(text in r"[a-cA-C0-9xé。ß.:%@/\[\] _-]{0,12}|\[[0-9a-fA-F:.]{2,12}\]") {
            if let Ok(host) = text.parse::<Host>() {
                prop_assert_eq!(&host.as_str().parse::<Host>().unwrap(), &host);
                // A URL made from it names the same host, and nothing else.
                let url = url::Url::parse(&format!("https://{host}/")).unwrap();
                prop_assert_eq!(url.host_str(), Some(host.as_str()));
                prop_assert_eq!(url.domain().is_none(), host.ip().is_some());
            }
        }

        #[test]
        fn case_and_a_last_dot_do_not_matter(name in "([a-z0-9_]{1,8}\\.){0,3}[a-z]{2,6}") {
            let host: Host = format!("{}.", name.to_uppercase()).parse().unwrap();
            prop_assert_eq!(host.as_str(), name);
        }

        #[test]
        fn an_address_has_one_spelling(number: u32) {
            let address = std::net::Ipv4Addr::from(number);
            let [a, b, c, d] = address.octets();
            let mapped: Host = format!("[::ffff:{address}]").parse().unwrap();
            prop_assert_eq!(mapped.ip(), Some(address.into()));
            for odd in [format!("{number}"), format!("{number:#x}"), format!("0{a:o}.{b}.{c}.{d}")] {
                prop_assert!(odd.parse::<Host>().is_err(), "{}", odd);
            }
        }
    }
}
