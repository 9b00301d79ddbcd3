//! Names to addresses, by `/etc/hosts` and `/etc/resolv.conf`.
//!
//! The system's resolver blocks a thread that no timeout can free, so this one is asynchronous.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hickory_resolver::config::{LookupIpStrategy, ResolveHosts};
use hickory_resolver::net::NetError;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, TokioResolver};

use crate::base::config::Period;
use crate::model::{Code, Host, Refusal};
use crate::pipeline::Clearance;

/// How long an answer is used.
const CACHE_FOR: Duration = Duration::from_secs(30);

pub struct Resolver {
    cache: moka::future::Cache<Host, Arc<[IpAddr]>>,
    limit: Period,
}

impl Resolver {
    pub fn new(limit: Period) -> Self {
        let cache = moka::future::Cache::builder().max_capacity(10_000).time_to_live(CACHE_FOR);
        Self { cache: cache.build(), limit }
    }

    /// A query leaves the machine, and its name may carry data, so it takes a clearance.
    pub async fn resolve(&self, _: Clearance, host: &Host) -> Result<Arc<[IpAddr]>, Refusal> {
        if let Some(addresses) = self.cache.get(host).await {
            return Ok(addresses);
        }
        let query = self.cache.try_get_with_by_ref(host, look_up(host)).boxed();
        let reason = match tokio::time::timeout(self.limit.0, query).await {
            Ok(Ok(addresses)) => return Ok(addresses),
            Ok(Err(_)) => format!("DNS has no address for {host}."),
            Err(_) => format!("DNS gave no answer for {host} in {} (limits.dns).", self.limit),
        };
        Err(Refusal::new(Code::Unreachable, reason))
    }
}

/// Both files are read each time, as the system's resolver does, since containers rewrite them.
async fn look_up(host: &Host) -> Result<Arc<[IpAddr]>, NetError> {
    let name = Name::from_ascii(host.as_str())?;
    // Hickory would wait for DNS about the kind of address that the hosts file does not give.
    let mut found = listed_in(&Hosts::from_system().unwrap_or_default(), &name);
    if found.is_empty() {
        let mut resolver = TokioResolver::builder_tokio()?;
        resolver.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        resolver.options_mut().use_hosts_file = ResolveHosts::Never;
        found.extend(resolver.build()?.lookup_ip(name).await?.iter());
    }
    // In one order, so that the same answer finds the same pooled connections.
    let mut found: Vec<_> = found.iter().map(IpAddr::to_canonical).collect();
    found.sort();
    found.dedup();
    Ok(found.into())
}

fn listed_in(hosts: &Hosts, name: &Name) -> Vec<IpAddr> {
    let queries = [RecordType::A, RecordType::AAAA].map(|kind| Query::query(name.clone(), kind));
    let lookups: Vec<_> =
        queries.iter().filter_map(|query| hosts.lookup_static_host(query)).collect();
    let records = lookups.iter().flat_map(|lookup| lookup.answers());
    records.filter_map(|record| record.data.ip_addr()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_answers_with_whichever_kinds_of_address_it_has() {
        let mut hosts = Hosts::default();
        hosts
            .read_hosts_conf(&b"10.0.0.5 Db.test db\n10.0.0.6 both.test\nfd00::6 both.test\n"[..])
            .unwrap();
        let found = |name| {
            let addresses = listed_in(&hosts, &Name::from_ascii(name).unwrap());
            addresses.iter().map(ToString::to_string).collect::<Vec<_>>()
        };
        assert_eq!(found("db.test"), ["10.0.0.5"]);
        assert_eq!(found("db"), ["10.0.0.5"]);
        assert_eq!(found("both.test"), ["10.0.0.6", "fd00::6"]);
        assert!(found("other.test").is_empty());
    }
}
