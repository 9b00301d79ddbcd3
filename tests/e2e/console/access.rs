//! Accounts, roles, sessions and the defences around them.

use http::Method;

use super::account::{PASSWORD, Session};
use super::{Account, admin_actions, first_link, held, holding};
use crate::harness::{Gate, Upstream, client};

#[tokio::test]
async fn pages_need_a_session_and_their_role() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let hold = held(gate.agent("coder").await.delete(api.url("/private"))).await;
    let digest = gate.pending().await[0]["digest"].as_str().unwrap().to_owned();
    // A group counts for nothing without the approver role.
    let session =
        async |role| Account::add(&gate, role, &[role], &["approvers"]).await.session(&gate).await;
    let (approver, auditor, admin) =
        tokio::join!(session("approver"), session("auditor"), session("admin"));
    let everyone = [&Session::stranger(&gate), &approver, &auditor, &admin];

    let page = format!("/holds/{hold}");
    for (path, statuses) in [
        ("/", [303, 200, 200, 200]),
        ("/queue/rows", [303, 200, 200, 200]),
        ("/overview", [303, 200, 200, 200]),
        ("/agents", [303, 200, 200, 200]),
        ("/agents/coder", [303, 200, 200, 200]),
        ("/runs", [303, 200, 200, 200]),
        ("/audit/actors/coder-1", [303, 403, 200, 403]),
        ("/audit/actors/coder-1/version", [303, 403, 200, 403]),
        ("/people", [303, 403, 403, 200]),
        (&page, [303, 200, 200, 403]),
        (&format!("{page}/download"), [303, 200, 200, 403]),
        ("/api/v1/holds", [401; 4]),
        ("/?actor=%00", [400; 4]),
    ] {
        for (web, status) in everyone.iter().zip(statuses) {
            assert_eq!(web.get(path).await.status(), status, "{path}");
        }
    }
    assert!(!admin.page("/").await.contains("/private"));
    let readings = admin_actions(&gate).await.into_iter().filter(|a| a.starts_with("read_hold"));
    assert_eq!(Vec::from_iter(readings), ["read_hold auditor"; 2]);

    let (approve, everything) = (format!("{page}/approve"), [("scope", "everything")]);
    for web in [everyone[0], &auditor, &admin] {
        assert_eq!(web.post(&approve, &[("digest", &digest)]).await.status(), 403);
    }
    assert_eq!(approver.post(&approve, &[("digest", "another")]).await.status(), 409);
    assert_eq!(approver.post(&approve, &[]).await.status(), 422);
    assert_eq!(auditor.post("/freezes", &everything).await.status(), 403);
    assert_eq!(approver.post("/freezes/thaw", &everything).await.status(), 403);
    assert_eq!(approver.post("/people", &[("name", "x"), ("groups", "")]).await.status(), 403);

    let long = "x".repeat(5000);
    let reject = [("digest", &*digest), ("reason", &long)];
    assert_eq!(approver.post(&format!("{page}/reject"), &reject).await.status(), 400);

    for forged in [
        &[][..],
        &[("origin", "http://other.test")],
        &[("origin", "null")],
        &[("sec-fetch-site", "same-site")],
    ] {
        let request = approver.request(Method::POST, &approve).form(&[("digest", &digest)]);
        let request = forged.iter().fold(request, |r, (name, value)| r.header(*name, *value));
        assert_eq!(request.send().await.unwrap().status(), 403, "{forged:?}");
    }
    assert!(gate.records("vote").await.is_empty());
    api.assert_untouched();
}

#[tokio::test]
async fn an_account_from_invitation_to_lock_out_across_replicas() {
    let gate = Gate::new().start().await;
    let replica = gate.replica().start().await;
    let admin = Session::stranger(&gate).enter(&first_link(&gate), &[("name", "Admin")]).await;
    let stranger = || Session::stranger(&replica);
    assert_eq!(stranger().post(&first_link(&replica), &[("name", "b")]).await.status(), 410);
    assert_eq!(stranger().post("/sign-in", &[("name", "admin")]).await.status(), 403);

    let form = [("name", "member"), ("approver", "on"), ("groups", " finance, ops ,")];
    let page = admin.post("/people", &form).await.text().await.unwrap();
    let link = regex::Regex::new(r"/welcome/\w+").unwrap().find(&page).unwrap().as_str();
    for name in ["MEMBER", "host", "m\u{435}mber", ""] {
        assert_eq!(
            admin
                .post("/people", &[("name", name), ("groups", ""), ("auditor", "on")])
                .await
                .status(),
            400,
            "{name}"
        );
    }
    for weak in ["", "too short"] {
        assert_eq!(stranger().post(link, &[("password", weak)]).await.status(), 400);
    }
    let older = stranger().enter(link, &[("password", PASSWORD)]).await;
    assert_eq!(stranger().post(link, &[("password", PASSWORD)]).await.status(), 410);
    let mut elsewhere = Session::stranger(&gate);
    elsewhere.cookie.clone_from(&older.cookie);
    assert!(elsewhere.page("/account").await.contains("Groups: finance, ops."));

    let change = |old| [("old", old), ("new", "another password")];
    assert_eq!(older.post("/account/password", &change("wrong")).await.status(), 400);
    let newer = older.enter("/account/password", &change(PASSWORD)).await;
    assert_eq!(elsewhere.get("/account").await.status(), 303);
    assert_eq!(newer.post("/sign-out", &[]).await.status(), 303);
    assert_eq!(newer.get("/account").await.status(), 303);

    let typed = [("name", " Member "), ("password", "another password")];
    let member = stranger().enter("/sign-in", &typed).await;
    gate.cli(&["users", "set", "member", "--role", "admin"]).await.ok();
    member.page("/people").await;
    assert_eq!(admin.post("/people/admin/lock", &[("disabled", "true")]).await.status(), 400);
    assert_eq!(admin.post("/people/member/lock", &[("disabled", "true")]).await.status(), 303);
    assert_eq!(member.get("/").await.status(), 303);
    assert_eq!(stranger().post("/sign-in", &typed).await.status(), 403);

    let story = "add_account admin, sign_in admin, sign_in_failed, add_account admin, \
        set_password member, sign_in member, set_password member, sign_in member, \
        sign_out member, sign_in member, change_account host, change_account admin, sign_in_failed";
    assert_eq!(admin_actions(&gate).await.join(", "), story);
}

#[tokio::test]
async fn guessing_is_throttled_and_sign_in_leads_nowhere_else() {
    let gate = Gate::new().start().await;
    Account::add(&gate, "member", &["auditor"], &[]).await;
    let web = Session::stranger(&gate);
    for (next, goes) in [
        ("/freezes?name=a", "/freezes?name=a"),
        ("//other.test", "/"),
        ("/\\other.test", "/"),
        ("/\t/other.test", "/"),
        ("https://other.test", "/"),
    ] {
        let form = [("name", "member"), ("password", PASSWORD), ("next", next)];
        assert_eq!(web.post("/sign-in", &form).await.headers()["location"], goes);
    }
    let guess = || web.post("/sign-in", &[("name", "MEMBER"), ("password", "a guess")]);
    let guesses = futures::future::join_all((0..15).map(|_| guess())).await;
    let heard = guesses.iter().filter(|guess| guess.status() == 403).count();
    assert!((10..12).contains(&heard), "{heard}");
    assert_eq!(guesses.iter().filter(|guess| guess.status() == 429).count(), 15 - heard);
}

#[tokio::test]
async fn with_tls_cookies_are_bound_to_the_host() {
    let setup = Gate::new();
    let made = rcgen::generate_simple_self_signed([setup.console().ip().to_string()]).unwrap();
    let tls = "console.tls = { cert = 'console.pem', key = 'console.key' }";
    let setup = setup.config(tls).file("console.pem", made.cert.pem()).with_database().await;
    assert!(setup.replica().refused().await.contains("console.key"));
    let gate = setup.file("console.key", made.signing_key.serialize_pem()).start().await;

    // A client that never finishes its handshake holds up nobody.
    let _idle = tokio::net::TcpStream::connect(gate.console()).await.unwrap();
    let console = format!("https://{}", gate.console());
    let client = client(&[&made.cert.pem()]).build().unwrap();
    let request = client.post(format!("{console}{}", first_link(&gate))).header("origin", &console);
    let response = request.form(&[("name", "admin")]).send().await.unwrap();
    let header = |name| response.headers()[name].to_str().unwrap();
    for part in ["__Host-tollhouse=", "HttpOnly", "Secure", "SameSite=Lax", "Path=/"] {
        assert!(header("set-cookie").contains(part), "{}", header("set-cookie"));
    }
    assert!(header("content-security-policy").starts_with("default-src 'none';"));
    assert!(header("strict-transport-security").starts_with("max-age="));
    assert_eq!(header("cache-control"), "no-store");
}

#[tokio::test]
async fn mistakes_in_the_config_name_their_cause() {
    let sso = "[console.sso]\nclient_id = 'a'\n";
    let notify = "[approval.notify.a]\nurl = 'https://hook.test'\n";
    for (config, cause) in [
        ("console.url = 'https://a.test/console'".into(), "has no path"),
        (format!("{sso}issuer = 'http://a.test'\nroles.admin = ['a']"), "not an https:// URL"),
        (format!("{sso}issuer = 'https://a.test'\nroles = {{}}"), "nobody would get a role"),
        (notify.into(), "has no secret"),
        (format!("{notify}secret = 'short'"), "24 or more bytes"),
        (format!("{notify}format = 'slack'\nevents = []"), "hears nothing"),
        (notify.replace("https", "http"), "not an https:// URL"),
    ] {
        let said = Gate::new().config(&config).refused().await;
        assert!(said.contains(cause) && said.contains("tollhouse.toml"), "{said}");
    }
}
