//! GitHub Actions, names across issuers, and mistakes in `[[issuer]]`.

use serde_json::json;

use super::signer::Signer;
use super::{callers, get, why_refused};
use crate::harness::{Gate, Setup, Upstream};

const GITHUB: &str = "https://token.actions.githubusercontent.com";

/// Every issuer here reads its keys from a file, so that none is fetched.
fn trusting(key: &Signer, issuers: &[&str]) -> Setup {
    let setup = Gate::new().file("keys.json", json!({ "keys": [key.jwk()] }).to_string());
    issuers.iter().fold(setup, |setup, keys| setup.config(&format!("[[issuer]]\n{keys}")))
}

#[tokio::test]
async fn a_github_run_is_an_actor_only_in_a_required_repository() {
    let (api, key) = (Upstream::plain("api.test").await, Signer::rsa("key"));
    let issuer = "kind = 'github'\njwks = 'keys.json'\nrequire.repository_id = [74, '75']";
    let rule = r#"permit (principal in Group::"github:acme", action, resource);"#;
    let gate = trusting(&key, &[issuer]).policy(rule).upstream(&api).start().await;
    let token = |repository: &str, run: &str, attempt: &str| {
        key.sign(json!({
            "iss": GITHUB, "sub": "repo:acme@9/site@74:ref:refs/heads/main", "actor": "committer",
            "repository": "acme/site", "repository_id": repository, "repository_owner": "acme",
            "run_id": run, "run_attempt": attempt,
        }))
    };

    assert!(why_refused(&gate, &token("7", "1", "1")).await.contains("`repository_id` is not"));
    api.assert_untouched();
    assert_eq!(gate.records("refused").await.len(), 1);
    for token in [token("74", "1", "1"), token("74", "1", "2"), token("75", "1", "1")] {
        assert_eq!(get(&gate, &token).await.status(), 200);
    }
    let expected = ["74/1", "74/1", "75/1"].map(|run| format!("github:{run} as github:acme/site"));
    assert_eq!(callers(&gate).await, expected);
    assert_eq!(gate.records("decision").await[0]["person"], "committer");
}

#[tokio::test]
async fn no_issuer_names_anothers_agents_groups_or_actors() {
    let (api, key) = (Upstream::plain("api.test").await, Signer::ec("key"));
    let issuers = [
        "url = 'https://own.test'\njwks = 'keys.json'",
        "url = 'https://partner.test'\njwks = 'keys.json'\nname = 'partner'\nbare = false",
    ];
    let rules = r#"@id("agent") permit (principal == Agent::"deployer", action, resource);
        @id("group") permit (principal in Group::"admins", action, resource);
        @id("partner") permit (principal == Agent::"partner:reader", action, resource);"#;
    let gate = trusting(&key, &issuers).policy(rules).upstream(&api).start().await;
    let token = |issuer: &str, sub: &str, group: &str| {
        key.sign(json!({ "iss": format!("https://{issuer}.test"), "sub": sub, "groups": [group] }))
    };

    assert_eq!(get(&gate, &token("partner", "deployer", "admins")).await.status(), 403);
    for token in [token("own", "partner:reader", "any"), token("own", "any", "partner:*")] {
        assert!(why_refused(&gate, &token).await.contains("of another issuer"));
    }
    api.assert_untouched();
    for token in [token("own", "deployer", "any"), token("partner", "reader", "any")] {
        assert_eq!(get(&gate, &token).await.status(), 200);
    }
    let expected = [
        "partner:deployer as partner:deployer",
        "own.test:deployer as deployer",
        "partner:reader as partner:reader",
    ];
    assert_eq!(callers(&gate).await, expected);
}

#[tokio::test]
async fn an_unsafe_or_mistaken_issuer_stops_the_start() {
    let key = Signer::ec("key");
    let github_as_plain = format!("url = '{GITHUB}'");
    let spiffe = "kind = 'spiffe'\ntrust_domain = 'a.test'\nbundle = 'keys.json'";
    let cases: [(&[&str], _); 13] = [
        (&["kind = 'github'"], "every repository"),
        (&["kind = 'github'\nrequire.repository = 'acme/site'"], "every repository"),
        (&["kind = 'github'\nrequire.repository_id = []"], "is empty"),
        (&[&github_as_plain], "every repository"),
        (&["url = 'https://a.test'", "url = 'https://b.test'"], "could each name"),
        (&["url = 'https://a.test'\nbare = false", spiffe], "both named a.test"),
        (&["url = 'http://a.test'"], "cannot be fetched safely"),
        (&["url = 'https://a.test'\nbundle = 'keys.json'"], "takes no `bundle`"),
        (&["kind = 'spiffe'\ntrust_domain = 'a.test'"], "has no `bundle`"),
        (&[&spiffe.replace("a.test", "spiffe://a.test")], "not a trust domain"),
        (&[&spiffe.replace("keys.json", "absent.pem")], "cannot read keys"),
        (&["kind = 'kubernetes'\napi_ca = 'absent.pem'"], "cannot read"),
        (&["kind = 'substrate'\nbundle = 'keys.json'"], "has no `api_certificate`"),
    ];
    for (issuers, cause) in cases {
        let said = trusting(&key, issuers).refused().await;
        assert!(said.contains(cause) && said.contains("[[issuer]]"), "{cause}: {said}");
    }
}
