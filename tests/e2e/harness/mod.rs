//! Starts the real binary beside real upstreams.
//!
//! ```text
//! let api = Upstream::tls("api.test").await;
//! let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).start().await;
//! gate.agent("coder").await.get(api.url("/x")).send().await
//! ```

mod database;
mod gate;
mod outcomes;
mod process;
mod setup;
pub mod tools;
mod upstream;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub use database::Database;
pub use gate::Gate;
pub use outcomes::log_of;
pub use process::{Ran, run};
pub use setup::Setup;
pub use upstream::{Seen, Upstream, authority_pem, server_pem, server_pem_for, server_tls};

pub const PERMIT_ALL: &str = r#"@id("all") permit (principal, action, resource);"#;

pub const HOLD_IRREVERSIBLE: &str = r#"
@id("hold-irreversible") @approval("approvers") @reason("This cannot be undone.")
forbid (principal, action, resource) when { context.effect == Effect::"irreversible" };"#;

/// Only a hang takes this long, even on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// An address for a server that binds it later. Its port is below those that the kernel gives out,
/// so no other test gets it meanwhile.
pub fn unused_address() -> SocketAddr {
    loop {
        let port = 10_000 + u16::from_le_bytes(tollhouse::base::random::random()) % 20_000;
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        if socket.bind(([127, 0, 0, 1], port).into()).is_ok() {
            return socket.local_addr().unwrap();
        }
    }
}

/// The body of a refusal, after checking its status and type.
pub async fn problem(response: reqwest::Response, status: u16) -> serde_json::Value {
    let (got, kind) = (response.status(), response.headers().get("content-type").cloned());
    let body = response.text().await.unwrap();
    assert_eq!(got, status, "{body}");
    assert_eq!(kind.unwrap(), "application/problem+json", "{body}");
    serde_json::from_str(&body).unwrap()
}

/// A client that ignores the machine's proxy settings, follows no redirect and trusts `roots`.
pub fn client(roots: &[&str]) -> reqwest::ClientBuilder {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let roots = roots.iter().map(|pem| reqwest::Certificate::from_pem(pem.as_bytes()).unwrap());
    let client = reqwest::Client::builder().no_proxy().tls_certs_only(roots);
    client.redirect(reqwest::redirect::Policy::none()).timeout(PATIENCE)
}
