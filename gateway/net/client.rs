//! The HTTP client for the gateway's own needs, which no agent directs.

use miette::{IntoDiagnostic, Result};
use url::Url;

use super::Settings;
use super::address::Origin;
use super::tls::{H1, H2, client, roots};

pub const USER_AGENT: &str = concat!("tollhouse/", env!("CARGO_PKG_VERSION"));

impl Settings {
    /// A client for the gateway's own needs (issuers, token endpoints, webhooks). It trusts
    /// `egress.ca`, honours `egress.hosts` and the upstream proxy, and follows no redirect.
    pub fn own_client(&self) -> Result<reqwest::Client> {
        let mut tls = client(roots(self)?)?;
        tls.alpn_protocols = vec![H2.into(), H1.into()];
        let mut client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(self.limits.connect.0 + self.limits.tls.0)
            .user_agent(USER_AGENT);
        for (name, to) in &self.egress.hosts {
            client = client.resolve(name.as_str(), to.0);
        }
        if let Some(proxy) = &self.egress.proxy {
            let (url, _) = proxy.address(&self.file)?;
            let egress = self.egress.clone();
            client = client.proxy(reqwest::Proxy::custom(move |asked| {
                let proxied = Origin::of(asked).is_ok_and(|origin| !egress.bypasses_proxy(&origin));
                proxied.then(|| url.clone())
            }));
        }
        client.build().into_diagnostic()
    }
}

pub fn is_secure(url: &Url) -> bool {
    let loopback = match url.host() {
        Some(url::Host::Domain(name)) => name == "localhost",
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    url.scheme() == "https" || url.scheme() == "http" && loopback
}
