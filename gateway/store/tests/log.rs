use super::open;
use crate::store::log::{LogRow, Source, advance, final_size};

fn log_of(size: i64) -> LogRow {
    LogRow { id: "log".into(), size, checkpoint: String::new(), sealed: false }
}

#[tokio::test]
async fn a_log_advances_only_from_the_size_that_it_has() {
    let (store, _folder) = open().await;
    let db = &mut *store.connection().await.unwrap();
    advance(db, 0, &log_of(2)).await.unwrap();

    assert!(advance(db, 0, &log_of(3)).await.is_err());
    assert!(advance(db, 1, &log_of(3)).await.is_err());
    advance(db, 2, &log_of(5)).await.unwrap();
    assert_eq!(final_size(&store, "log").await.unwrap(), 5);
}

#[tokio::test]
async fn asking_for_the_size_of_a_log_that_was_never_stored_stores_nothing() {
    let (store, _folder) = open().await;
    assert_eq!(final_size(&store, "log").await.unwrap(), 0);
    assert!(Source::live(&store).await.unwrap().logs().await.unwrap().is_empty());
}
