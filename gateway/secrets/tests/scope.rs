use super::*;

#[derive(PartialEq)]
enum Via {
    Proxy,
    Route,
}

/// The headers that a request to `url` leaves with.
async fn sent(
    secrets: &Secrets,
    url: &str,
    agent: &str,
    via: Via,
    mut sent: HeaderMap,
) -> HeaderMap {
    let url = url::Url::parse(url).unwrap();
    let actor = actor(agent);
    let to = Destination {
        scheme: if url.scheme() == "https" { Scheme::Https } else { Scheme::Http },
        host: &url.host_str().unwrap().parse().unwrap(),
        port: url.port_or_known_default().unwrap(),
        path: &url.path().parse().unwrap(),
        configured: via == Via::Route,
        actor: Some(&actor),
    };
    secrets.attach(&to, &mut sent).await.unwrap();
    sent
}

#[tokio::test]
async fn a_credential_goes_only_where_it_is_meant_to() {
    let secrets = load(
        "route.inside.url = 'http://inside.test:9000'
         credential = [
           { host = 'API.test.', path = '/acme/*', agents = ['coder'], value = 'for-acme' },
           { host = 'api.test', path = '/acme/app', value = 'for-the-app' },
           { host = 'api.test:8443', value = 'for-8443' },
           { host = 'inside.test', username = 'me', password = 'for-inside' },
         ]",
    )
    .unwrap();
    for (url, agent, via, wanted) in [
        ("https://api.test/acme", "coder", Via::Proxy, "for-acme"),
        ("https://api.test/%61cme/app", "coder", Via::Proxy, "for-acme"),
        ("https://api.test/acme/app/x", "other", Via::Proxy, "for-the-app"),
        ("https://api.test:8443/", "other", Via::Proxy, "for-8443"),
        ("http://inside.test:9000/", "other", Via::Route, "Basic bWU6Zm9yLWluc2lkZQ=="),
        ("https://api.test/acme/x", "other", Via::Proxy, "own"),
        ("https://api.test/acme-rival", "coder", Via::Proxy, "own"),
        ("https://api.test:444/acme", "coder", Via::Proxy, "own"),
        ("https://sub.api.test/acme", "coder", Via::Proxy, "own"),
        ("http://api.test/acme", "coder", Via::Proxy, "own"),
        ("http://api.test:443/acme", "coder", Via::Proxy, "own"),
        ("http://inside.test:9000/", "coder", Via::Proxy, "own"),
    ] {
        let got = sent(&secrets, url, agent, via, headers(&[("authorization", "own")])).await;
        assert_eq!(got, headers(&[("authorization", wanted)]), "{url} as {agent}");
    }
}

#[tokio::test]
async fn nothing_is_asked_for_that_could_not_be_masked() {
    let asked = headers(&[("range", "bytes=0-3"), ("accept-encoding", "dcb, gzip;q=0.5, *")]);
    let secrets = secrets();
    let got = sent(&secrets, "https://api.test/", "coder", Via::Proxy, asked.clone()).await;
    let bearer = format!("Bearer {SECRET}");
    assert_eq!(got, headers(&[("authorization", &bearer), ("accept-encoding", "gzip;q=0.5")]));
    assert_eq!(
        sent(&secrets, "https://other.test/", "coder", Via::Proxy, asked.clone()).await,
        asked
    );
}

#[test]
fn mistakes_are_named() {
    let routes = "route = { a.url = 'http://two.test:1', b.url = 'http://two.test:2' }";
    for (entry, words) in [
        ("host = 'https://a.test', value = 'long-enough'", "is not one host"),
        ("host = '*.a.test', value = 'long-enough'", "is not one host"),
        ("host = 'a.test'", "exactly one kind"),
        ("host = 'a.test', value = 'long-enough', username = 'me'", "exactly one kind"),
        ("host = 'a.test', value = 'Bearer short'", "too short"),
        ("host = 'a.test', username = 'long-enough', password = 'short'", "too short"),
        ("host = 'a.test', value = '${TOLLHOUSE_NOT_SET}'", "TOLLHOUSE_NOT_SET is unset"),
        ("host = 'a.test', value = '${file:missing}'", "cannot read /none/missing"),
        ("host = 'a.test', value = 'long-enough', agents = []", "`agents` is empty"),
        ("host = 'a.test', value = 'long-enough', path = '/a/*/b'", "no pattern"),
        ("host = 'a.test', value = 'long-enough', header = 'Host'", "carry a credential"),
        ("host = 'two.test', value = 'long-enough'", "several ports"),
        (
            "host = 'a.test', oauth = { token_url = 'http://a.test', client_id = 'a', client_secret = 'b' }",
            "does not use TLS",
        ),
    ] {
        let error = load(&format!("{routes}\ncredential = [{{ {entry} }}]")).err().unwrap();
        assert!(error.to_string().contains(words), "{entry}: {error}");
    }
}
