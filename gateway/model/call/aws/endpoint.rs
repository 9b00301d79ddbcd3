//! Which hosts are AWS's own endpoints. Many others under its domains are customers' servers.

use crate::model::Host;

/// What a credential's `host` says to mean all of a partition's endpoints.
pub const DOMAINS: [&str; 2] = ["amazonaws.com", "amazonaws.com.cn"];
/// What may stand before a service's name, as in `api.ecr`.
const PREFIXES: [&str; 7] = ["api", "data", "metering", "models", "portal", "runtime", "streams"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Endpoint {
    pub service: String,
    pub region: Option<String>,
    /// An S3 bucket that the host names.
    pub bucket: Option<String>,
}

/// Such as `eu-west-1` and `us-gov-east-1`.
pub fn is_region(label: &str) -> bool {
    let is_word = |word: &&str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_lowercase());
    match Vec::from_iter(label.split('-')).split_last() {
        Some((number, words @ [area, _, ..])) => {
            (2..=4).contains(&area.len())
                && words.iter().all(is_word)
                && number.parse::<u8>().is_ok()
        }
        _ => false,
    }
}

pub(super) fn is_account(text: &str) -> bool {
    text.len() == 12 && text.bytes().all(|c| c.is_ascii_digit())
}

impl Endpoint {
    /// `domain` is one of [`DOMAINS`].
    pub fn of(host: &Host, domain: &str) -> Option<Self> {
        let below = |domain: &str| host.as_str().strip_suffix(domain)?.strip_suffix('.');
        // Those for IPv6 have a domain of their own.
        let name =
            below(domain).or_else(|| below("api.aws").filter(|_| !domain.ends_with(".cn")))?;
        let mut labels = Vec::from_iter(name.split('.'));
        let mut region = labels.pop_if(|last| is_region(last));
        labels.pop_if(|last| *last == "dualstack");
        let last = labels.pop()?;
        let mut service = last.strip_suffix("-fips").unwrap_or(last);
        // The older spelling, as in `s3-us-west-2`.
        if let Some(own) =
            service.strip_prefix("s3-").filter(|it| region.is_none() && is_region(it))
        {
            (service, region) = ("s3", Some(own));
        }
        let (service, bucket) = match (service, labels.as_slice()) {
            ("s3" | "s3-accelerate", _) => ("s3", (!labels.is_empty()).then(|| labels.join("."))),
            ("s3-control", [account]) if is_account(account) => (service, None),
            ("ddb", [account]) if is_account(account) => ("dynamodb", None),
            // Websites, access points and Object Lambda reach what customers run.
            _ if service.starts_with("s3") || ["elb", "execute-api"].contains(&service) => {
                return None;
            }
            (_, []) => (service, None),
            (_, [prefix])
                if region.is_some() && PREFIXES.contains(&prefix.trim_end_matches("-fips")) =>
            {
                (service, None)
            }
            _ => return None,
        };
        Some(Self { service: service.into(), region: region.map(Into::into), bucket })
    }
}
