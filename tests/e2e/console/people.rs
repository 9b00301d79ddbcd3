//! Accounts under mistakes: stale forms, odd names, forgotten links and a missing admin.

use super::account::{PASSWORD, Session};
use super::{Account, first_link, held, holding};
use crate::harness::{Gate, Upstream, run};

fn field(page: &str, name: &str) -> String {
    let value = page.split_once(&format!("name=\"{name}\" value=\"")).unwrap().1;
    value.split('"').next().unwrap().replace("&#34;", "\"")
}

#[tokio::test]
async fn a_form_saves_what_it_showed_and_never_undoes_anothers_change() {
    let gate = holding(&Upstream::tls("api.test").await).start().await;
    let admin = Account::add(&gate, "admin", &["admin"], &[]).await.session(&gate).await;
    let add = ["users", "add", "jane", "--group", "Approvers", "--alias", "\"Doe, Jane\",jd"];
    gate.cli(&add).await.ok();
    assert!(admin.page("/people").await.contains("jane. No rule asks this group"));
    let page = admin.page("/people/jane").await;
    let (seen, aliases) = (field(&page, "seen"), field(&page, "aliases"));
    let form =
        [("seen", &*seen), ("aliases", &aliases), ("groups", "Approvers"), ("approver", "on")];
    assert_eq!(admin.post("/people/jane", &form[..3]).await.status(), 400);
    assert_eq!(admin.post("/people/jane", &form).await.status(), 303);

    gate.cli(&["users", "set", "jane", "--role", "auditor"]).await.ok();
    assert_eq!(admin.post("/people/jane", &form).await.status(), 409);
    let jane = &gate.cli(&["users", "list", "--json"]).await.json()[1];
    assert_eq!(
        serde_json::json!([jane["roles"], jane["aliases"]]).to_string(),
        r#"[["auditor"],["Doe, Jane","jd"]]"#
    );
}

#[tokio::test]
async fn the_first_link_lasts_until_there_is_an_admin_and_a_new_password_ends_other_links() {
    let gate = Gate::new().start().await;
    let web = Account::add(&gate, "early", &["approver"], &[]).await.session(&gate).await;
    let link = gate.cli(&["users", "link", "early"]).await.ok();
    web.enter("/account/password", &[("old", PASSWORD), ("new", "another password")]).await;
    let (stranger, first) = (Session::stranger(&gate), first_link(&gate));
    assert_eq!(stranger.get(url::Url::parse(link.trim()).unwrap().path()).await.status(), 410);

    assert_eq!(stranger.post(&first, &[("name", "early")]).await.status(), 400);
    Session::stranger(&gate).enter(&first, &[("name", "admin")]).await.page("/people").await;
    gate.cli(&["users", "disable", "admin"]).await.ok();
    assert_eq!(stranger.post(&first, &[("name", "again")]).await.status(), 410);
}

#[tokio::test]
async fn neither_signing_in_often_nor_a_strangers_guesses_lock_the_owner_out() {
    let gate = Gate::new().start().await;
    Account::add(&gate, "owner", &["auditor"], &[]).await;
    let (stranger, mut owner) = (Session::stranger(&gate), Session::stranger(&gate));
    let right = [("name", "owner"), ("password", PASSWORD)];
    for _ in 0..11 {
        let answer = stranger.post("/sign-in", &right).await;
        let mark = answer.headers().get_all("set-cookie").iter().nth(1).unwrap().to_str().unwrap();
        owner.cookie = mark.split(';').next().unwrap().into();
    }
    let guess = || stranger.post("/sign-in", &[("name", "owner"), ("password", "a guess")]);
    let guesses = futures::future::join_all((0..15).map(|_| guess())).await;
    assert!(guesses.iter().any(|guess| guess.status() == 429));
    owner.enter("/sign-in", &right).await.page("/audit").await;
}

#[tokio::test]
async fn a_token_with_no_console_casts_no_vote_and_an_untypeable_id_is_refused() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let hold = held(gate.agent("coder").await.delete(api.url("/"))).await;
    let said =
        run(gate.command(&["approvals", "reject", &hold]).env("TOLLHOUSE_API_TOKEN", "thp_a"))
            .await;
    assert!(said.failed().contains("no console is named"));
    assert!(gate.records("vote").await.is_empty());
    for id in [" a", "a ", ".."] {
        let said = gate.cli(&["token", "--agent", "coder", "--actor", id]).await.failed();
        assert!(said.contains("cannot begin or end with a space"), "{said}");
    }
    api.assert_untouched();
}
