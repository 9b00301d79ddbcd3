//! These open no socket: the addresses that DNS would give are passed in.

use super::*;

fn guard(toml: &str) -> Guard {
    #[derive(Default, serde::Deserialize)]
    #[serde(default)]
    struct Sections {
        egress: net::Config,
        mcp: ServerConfigs,
    }
    let Sections { egress, mcp } = toml::from_str(toml).unwrap();
    let network = Arc::new(net::Settings { egress, ..Default::default() });
    Guard::new(&network, &mcp, &["127.0.0.1:8701".parse().unwrap()]).unwrap()
}

fn origin(url: &str) -> Origin {
    Origin::of(&url.parse().unwrap()).unwrap()
}

fn check_without_dns(guard: &Guard, door: Door, url: &str) -> Result<(), String> {
    let path = url.parse::<url::Url>().unwrap().path().parse().unwrap();
    let target = Target { door, origin: origin(url), path: Some(&path) };
    guard.check_without_dns(&target).map_err(|refusal| refusal.reason.clone())
}

fn choose(guard: &Guard, door: Door, url: &str, found: &[&str]) -> Result<Vec<Hop>, String> {
    let found: Vec<IpAddr> = found.iter().map(|ip| ip.parse().unwrap()).collect();
    let checked = guard.choose(&Target { door, origin: origin(url), path: None }, &found);
    checked.map(|checked| checked.0).map_err(|refusal| refusal.reason.clone())
}

fn direct(address: &str) -> Result<Vec<Hop>, String> {
    Ok(vec![Hop::Direct(address.parse().unwrap())])
}

#[test]
fn only_public_addresses_on_web_ports_pass_by_default() {
    let guard = guard("");
    let answer = |found| choose(&guard, Door::Proxy, "https://a.test", found);
    assert_eq!(answer(&["10.0.0.1", "1.1.1.1"]), direct("1.1.1.1:443"));
    assert!(answer(&["10.0.0.1"]).unwrap_err().contains("is private"));
    assert!(
        check_without_dns(&guard, Door::Proxy, "https://a.test:22")
            .unwrap_err()
            .contains("port 80")
    );
    assert!(
        check_without_dns(&guard, Door::Proxy, "http://a.localhost")
            .unwrap_err()
            .contains("loopback")
    );
}

#[test]
fn reach_opens_what_it_lists() {
    let guard = guard("egress.reach = ['db.test:5432', '10.1.0.0/16:9000']");
    let answer = |url, ip| choose(&guard, Door::Proxy, url, &[ip]);
    assert_eq!(answer("http://db.test:5432", "10.0.0.1"), direct("10.0.0.1:5432"));
    assert_eq!(answer("http://a.test:9000", "10.1.0.1"), direct("10.1.0.1:9000"));
    assert!(answer("http://db.test", "10.0.0.1").is_err());
    assert!(answer("http://a.test:9000", "10.2.0.1").is_err());
    assert!(answer("http://a.test:9000", "1.1.1.1").is_err());
}

#[test]
fn a_private_route_or_stand_in_opens_nothing_else() {
    let guard = guard("route.a.url = 'http://10.0.0.1'\negress.hosts.'b.test' = '10.0.0.2:81'");
    assert_eq!(check_without_dns(&guard, Door::Route, "http://10.0.0.1"), Ok(()));
    assert_eq!(check_without_dns(&guard, Door::Proxy, "https://b.test"), Ok(()));
    assert!(check_without_dns(&guard, Door::Proxy, "http://10.0.0.1").is_err());
    assert!(check_without_dns(&guard, Door::Proxy, "http://10.0.0.2:81").is_err());
}

#[test]
fn no_setting_opens_the_gateways_own_listeners() {
    let guard = guard("egress = { reach = ['0.0.0.0/0:*'], hosts.'a.test' = '127.0.0.1:8701' }");
    for host in
        ["127.0.0.1:8701", "localhost:8701", "0.0.0.0:8701", "[::ffff:7f00:1]:8701", "a.test"]
    {
        for door in [Door::Proxy, Door::Route, Door::Mcp] {
            let reason = check_without_dns(&guard, door, &format!("http://{host}")).unwrap_err();
            assert!(reason.contains("own listeners"), "{host}: {reason}");
        }
    }
}

#[test]
fn an_mcp_endpoint_is_known_however_it_is_spelt() {
    let guard = guard(
        "egress = { reach = ['127.0.0.0/8:*'], hosts.'alias.test' = '127.0.0.1:3000' }
         mcp.local.url = 'http://localhost:3000/mcp'
         mcp.docs.url = 'https://docs.test/v1/mcp'",
    );
    for url in [
        "http://localhost:3000/mcp",
        "http://127.0.0.2:3000/mcp/",
        "https://alias.test//MCP;x",
        "http://DOCS.test./v1%2F%6dcp",
    ] {
        for door in [Door::Proxy, Door::Route] {
            assert!(
                check_without_dns(&guard, door, url).unwrap_err().contains("MCP server"),
                "{url}"
            );
        }
    }
    assert_eq!(check_without_dns(&guard, Door::Mcp, "http://localhost:3000/mcp"), Ok(()));
    assert_eq!(check_without_dns(&guard, Door::Proxy, "https://docs.test/v1/mcp-guide"), Ok(()));
    assert_eq!(check_without_dns(&guard, Door::Proxy, "http://127.0.0.1:3001/mcp"), Ok(()));
    let tunnel = Target { door: Door::Proxy, origin: origin("https://docs.test"), path: None };
    assert!(guard.check_without_dns(&tunnel).is_err());

    let shared = ["1.1.1.1".parse().unwrap()];
    let docs = origin("https://docs.test");
    let shares = |url| guard.shares_address(&origin(url), &shared, &docs, &shared);
    assert!(shares("https://1.1.1.1") && shares("http://other.test"));
    assert!(!shares("https://other.test"));
}

#[test]
fn a_corporate_proxy_is_given_the_checked_address() {
    let guard = guard("egress.proxy = { url = 'http://proxy.test', direct = ['near.test'] }");
    let answer = |door, url, ip| choose(&guard, door, url, &[ip]);
    let proxied = Ok(vec![Hop::Proxied("1.1.1.1:443".into())]);
    assert_eq!(answer(Door::Proxy, "https://a.test", "1.1.1.1"), proxied);
    assert_eq!(answer(Door::Proxy, "https://near.test", "1.1.1.1"), direct("1.1.1.1:443"));
    assert_eq!(answer(Door::Route, "https://a.test", "10.0.0.1"), direct("10.0.0.1:443"));
    assert!(answer(Door::Proxy, "https://a.test", "10.0.0.1").is_err());
}
