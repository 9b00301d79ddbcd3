//! The network guard, against servers that the test has started.

use super::{column, refusal_codes};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Upstream, problem};

#[tokio::test]
async fn a_private_address_is_reached_only_as_it_is_configured() {
    let (routed, listed) = (Upstream::plain("routed").await, Upstream::plain("listed").await);
    let mapped = Upstream::plain("mapped.test").await;
    let config = format!(
        "route.inner.url = 'http://{}'\negress.reach = ['localhost:{}']",
        routed.address,
        listed.address.port()
    );
    let setup = Gate::new().policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE).upstream(&mapped);
    let gate = setup.config(&config).start().await;
    let agent = gate.agent("coder").await;
    for api in [&routed, &listed, &mapped] {
        let refused = agent.delete(format!("http://{}/", api.address)).send().await.unwrap();
        assert_eq!(problem(refused, 403).await["code"], "blocked");
        api.assert_untouched();
    }
    assert_eq!(refusal_codes(&gate).await, ["blocked"; 3]);
    assert!(gate.pending().await.is_empty(), "nobody is asked about a call that cannot run");

    let by_name = format!("http://localhost:{}/", listed.address.port());
    for url in ["http://tollhouse.internal/route/inner/", &by_name, "http://mapped.test/"] {
        assert_eq!(agent.get(url).send().await.unwrap().text().await.unwrap(), "ok GET /");
    }
}

#[tokio::test]
async fn the_gateways_own_listeners_are_never_dialled() {
    let setup = Gate::new().policy(PERMIT_ALL);
    let (console, agents) = (setup.console(), setup.agents());
    let config =
        format!("egress.reach = ['{console}', '{agents}']\nroute.own.url = 'http://{console}'");
    let gate = setup.config(&config).host("alias.test", console).start().await;
    let agent = gate.agent("coder").await;
    for base in
        [&*console.to_string(), &agents.to_string(), "alias.test", "tollhouse.internal/route/own"]
    {
        let refused = agent.get(format!("http://{base}/healthz")).send().await.unwrap();
        assert!(problem(refused, 403).await["reason"].as_str().unwrap().contains("own listeners"));
    }
    assert_eq!(refusal_codes(&gate).await, ["blocked"; 4]);
}

#[tokio::test]
async fn an_mcp_endpoint_is_not_reached_as_http() {
    let server = Upstream::plain("docs.test").await;
    let address = server.address;
    let config = format!(
        "mcp.docs.url = 'http://docs.test/mcp'
         route.docs.url = 'http://docs.test'
         egress.reach = ['{address}']"
    );
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&server).config(&config).start().await;
    let agent = gate.agent("coder").await;
    for url in [
        "http://docs.test/mcp",
        &format!("http://{address}/%6dcp/"),
        &format!("http://localhost:{}/MCP", address.port()),
        "http://tollhouse.internal/route/docs/mcp",
    ] {
        let refused = problem(agent.post(url).send().await.unwrap(), 403).await;
        assert!(refused["reason"].as_str().unwrap().contains("/mcp/docs"), "{refused}");
    }
    server.assert_untouched();
    assert_eq!(refusal_codes(&gate).await, ["blocked"; 4]);
    assert_eq!(agent.get("http://docs.test/guide").send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn an_upstream_that_cannot_be_reached_or_verified_gets_nothing() {
    let impostor = Upstream::tls("other.test").await;
    // Bound and not listening, so that nothing else can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let setup = Gate::new().policy(PERMIT_ALL).host("api.test", impostor.address);
    let gate = setup.host("down.test", closed.local_addr().unwrap()).start().await;
    let agent = gate.agent("coder").await;
    for (url, cause) in [("https://api.test/", "certificate"), ("https://down.test/", "refused")] {
        let refused = problem(agent.get(url).send().await.unwrap(), 502).await;
        assert!(refused["reason"].as_str().unwrap().contains(cause), "{refused}");
    }
    assert!(impostor.seen().is_empty());
    assert_eq!(column(&gate.outcomes(2).await, "ending"), ["unreachable"; 2]);
}

#[tokio::test]
async fn a_mistake_in_the_settings_is_shown_with_a_remedy() {
    for (config, words) in [
        ("egress.reach = ['http://a.test']", "is not a pattern"),
        ("egress.hosts.'a.test' = '10.0.0.1'", "not an address and port"),
        ("egress.ca = ['missing.pem']", "missing.pem"),
        ("egress.proxy.url = 'socks5://a.test'", "egress.proxy.url"),
        ("route.a.url = 'https://user:pw@a.test'", "[[credential]]"),
        ("route.a.url = 'ftp://a.test'", "must start with"),
    ] {
        let said = Gate::new().config(config).refused().await;
        assert!(said.contains(words) && said.contains("tollhouse.toml:"), "{said}");
    }
}
