use super::{HOUR, open, set_clock};
use crate::model::Per;
use crate::store::history::*;

#[tokio::test]
async fn spending_counts_for_its_whole_window_and_no_more_than_a_slice_longer() {
    let (store, _folder) = open().await;
    let db = &mut *store.connection().await.unwrap();
    set_clock(&store, HOUR).await;
    spend(db, store.dialect(), "ours", HOUR, 3).await.unwrap();
    spend(db, store.dialect(), "ours", HOUR, 4).await.unwrap();
    spend(db, store.dialect(), "theirs", HOUR, 100).await.unwrap();

    set_clock(&store, HOUR * 2).await;
    prune(db).await.unwrap();
    assert_eq!(spent(db, store.dialect(), "ours", HOUR).await.unwrap(), 7);

    set_clock(&store, HOUR * 2 + HOUR / 200).await;
    assert_eq!(spent(db, store.dialect(), "ours", HOUR).await.unwrap(), 0);
    assert_eq!(spent(db, store.dialect(), "ours", HOUR * 2).await.unwrap(), 7);
    prune(db).await.unwrap();
    assert_eq!(spent(db, store.dialect(), "ours", HOUR * 2).await.unwrap(), 0);
}

#[tokio::test]
async fn a_refund_leaves_with_the_slice_that_was_charged() {
    let (store, _folder) = open().await;
    let db = &mut *store.connection().await.unwrap();
    set_clock(&store, HOUR).await;
    let slice = spend(db, store.dialect(), "ours", HOUR, 10).await.unwrap();
    set_clock(&store, HOUR * 2).await;
    spend(db, store.dialect(), "ours", HOUR, 5).await.unwrap();
    give_back(db, "ours", slice, 4).await.unwrap();
    assert_eq!(spent(db, store.dialect(), "ours", HOUR).await.unwrap(), 11);

    set_clock(&store, HOUR * 3).await;
    assert_eq!(spent(db, store.dialect(), "ours", HOUR).await.unwrap(), 5);
}

#[tokio::test]
async fn erasing_an_actor_spares_its_agent_and_an_actor_with_a_longer_name() {
    let (store, _folder) = open().await;
    let db = &mut *store.connection().await.unwrap();
    let owners = [(Per::Actor, "a"), (Per::Actor, "ab"), (Per::Agent, "a")];
    let accounts = owners.map(|(per, name)| per.account_prefix(name) + "rule");
    for account in &accounts {
        spend(db, store.dialect(), account, HOUR, 1).await.unwrap();
    }
    for actor in ["a", "ab", "ab"] {
        add_label(db, actor, "tainted").await.unwrap();
    }

    erase(db, "a").await.unwrap();

    for (account, left) in accounts.iter().zip([0, 1, 1]) {
        assert_eq!(spent(db, store.dialect(), account, HOUR).await.unwrap(), left, "{account:?}");
    }
    assert!(labels(db, "a").await.unwrap().is_empty());
    assert_eq!(Vec::from_iter(labels(db, "ab").await.unwrap()), ["tainted"]);
}
