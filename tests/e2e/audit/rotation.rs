//! `tollhouse keys rotate`.

use tollhouse::keys::Root;

use super::keeping::HOLD_DELETE;
use super::{assert_has, permitting, post};
use crate::harness::{Gate, Upstream, client, eventually, problem};

const ROOT: &str = ".tollhouse/root.key";

async fn status(gate: &Gate, token: &str, api: &Upstream) -> Option<u16> {
    let sent = gate.proxied(token).build().unwrap().get(api.url("/")).send().await;
    Some(sent.ok()?.status().as_u16())
}

async fn serves_new_tokens(gate: &Gate, api: &Upstream) {
    let token = gate.token("coder", "coder-1").await;
    let passes = async || status(gate, &token, api).await.filter(|status| *status == 200);
    eventually("the new secret to be in use", passes).await;
}

#[tokio::test]
async fn everything_still_opens_and_the_old_secret_opens_nothing() {
    let api = Upstream::plain("api.test").await;
    let setup = permitting(&api).policy(HOLD_DELETE).file("policies/lists/a.txt", "a@b.test");
    let mut gate = setup.start().await;
    let (old_token, ca) = (gate.token("coder", "coder-1").await, gate.ca());
    let agent = gate.proxied(&old_token).build().unwrap();
    post(&agent, api.url("/"), "marker-before").await;
    post(&gate.agent("gone").await, api.url("/"), "marker-erased").await;
    gate.outcomes(2).await;
    gate.cli(&["audit", "erase", "--actor", "gone-1", "--yes"]).await.ok();
    let held = problem(agent.delete(api.url("/x")).send().await.unwrap(), 428).await;
    gate.approve(held["hold"].as_str().unwrap()).await;
    gate.write("kept", gate.cli(&["audit", "checkpoint"]).await.ok());
    let old_secret = std::fs::read(gate.path(ROOT)).unwrap();

    assert_has(&gate.cli(&["keys", "rotate"]).await.ok(), &["root.key.until-"]);
    serves_new_tokens(&gate, &api).await;
    let reached = api.seen().len();
    assert_eq!(status(&gate, &old_token, &api).await, Some(407));
    assert_eq!(api.seen().len(), reached);
    gate.write("old.key", &old_secret);
    assert_has(&gate.cli(&["keys", "rotate", "--new-key", "old.key"]).await.failed(), &["already"]);
    assert_eq!(gate.ca(), ca);
    let approved = gate.agent("coder").await.delete(api.url("/x")).send().await.unwrap();
    assert_eq!(approved.status(), 200);

    gate.cli(&["keys", "rotate"]).await.ok();
    serves_new_tokens(&gate, &api).await;
    gate.stop().await;
    assert_has(&gate.cli(&["audit", "show", "--full"]).await.ok(), &["marker-before"]);
    gate.cli(&["audit", "verify", "--checkpoint", "kept"]).await.ok();
    assert_eq!(gate.cli(&["audit", "key", "--all"]).await.ok().lines().count(), 3);

    let old = Root::read(&gate.path("old.key")).unwrap().unwrap();
    let wrapped = sqlx::query_as::<_, (String, Vec<u8>)>(
        "SELECT name, wrapped FROM keys
         UNION ALL SELECT 'signing key ' || generation, wrapped FROM signing_keys
         UNION ALL SELECT 'data key ' || id || ' ' || since || ' ' || expires || ' ' || actor, wrapped
                   FROM data_keys",
    );
    let new = Root::read(&gate.path(ROOT)).unwrap().unwrap();
    for (name, wrapped) in wrapped.fetch_all(&mut gate.database().connect().await).await.unwrap() {
        assert!(old.unwrap(&name, wrapped.clone()).is_err(), "{name}");
        assert!(new.unwrap(&name, wrapped).is_ok(), "{name}");
    }
}

#[tokio::test]
async fn a_gateway_waits_for_a_secret_that_is_managed_elsewhere() {
    let api = Upstream::plain("api.test").await;
    let setup =
        permitting(&api).file("mounted.key", "1".repeat(64)).file("new.key", "2".repeat(64));
    std::fs::create_dir(setup.path(".tollhouse")).unwrap();
    std::os::unix::fs::symlink(setup.path("mounted.key"), setup.path(ROOT)).unwrap();
    let gate = setup.start().await;
    let old_token = gate.token("coder", "coder-1").await;
    assert_has(&gate.cli(&["keys", "rotate"]).await.failed(), &["--new-key"]);
    assert_has(&gate.cli(&["keys", "rotate", "--new-key", ROOT]).await.failed(), &["already"]);

    gate.cli(&["keys", "rotate", "--new-key", "new.key"]).await.ok();
    let probe = client(&[]).build().unwrap();
    eventually("/readyz to name the cause", async || {
        let answer = probe.get(format!("http://{}/readyz", gate.console())).send().await.unwrap();
        answer.text().await.unwrap().contains("root.key").then_some(())
    })
    .await;
    assert_eq!(status(&gate, &old_token, &api).await, Some(503));
    api.assert_untouched();
    assert_has(&gate.cli(&["audit", "verify"]).await.failed(), &["not this store's root"]);

    gate.write("mounted.key", "2".repeat(64));
    serves_new_tokens(&gate, &api).await;
}

#[tokio::test]
async fn a_rotation_that_was_cut_short_is_finished() {
    let mut gate = Gate::new().start().await;
    gate.stop().await;
    let old_secret = std::fs::read(gate.path(ROOT)).unwrap();
    gate.cli(&["keys", "rotate"]).await.ok();
    std::fs::rename(gate.path(ROOT), gate.path(".tollhouse/root.key.next")).unwrap();
    gate.write(ROOT, &old_secret);
    gate.start_again().await;
    assert_ne!(std::fs::read(gate.path(ROOT)).unwrap(), old_secret);
}

#[tokio::test]
async fn a_follower_of_the_log_reads_on_under_the_new_secret() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).start().await;
    let mut follow = gate.command(&["audit", "show", "--follow"]);
    let _follower =
        follow.stdout(std::fs::File::create(gate.path("followed")).unwrap()).spawn().unwrap();
    let shows = async |text: &str| {
        let followed = async || {
            std::fs::read_to_string(gate.path("followed")).unwrap().contains(text).then_some(())
        };
        eventually(text, followed).await;
    };
    shows("took effect").await;
    gate.cli(&["keys", "rotate"]).await.ok();
    serves_new_tokens(&gate, &api).await;
    shows("GET http://api.test/").await;
}
