use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::named;
use crate::audit::Committed;
use crate::audit::packing::Draft;
use crate::audit::queue::{OnFailure, MAX_BYTES, Queue, Queued, Waiter};
use crate::model::{Event, Record};
use crate::store::{self, Error};

const HOUR: Duration = Duration::from_hours(1);

fn queued(name: &str, on_failure: OnFailure) -> Queued {
    Queued { draft: Draft::pack(named(name)).unwrap(), on_failure }
}

fn awaited(timeout: Duration) -> (OnFailure, oneshot::Receiver<store::Result<Committed>>) {
    let (answer, answered) = oneshot::channel();
    (OnFailure::Awaited(Waiter { answer, deadline: Instant::now() + timeout }), answered)
}

/// The names in the next group, each followed by its target.
fn take(queue: &Queue) -> Vec<String> {
    let name = |queued: Queued| {
        let record: Record = serde_json::from_slice(&queued.draft.leaf.at("log", 0)).unwrap();
        let Event::Admin { action, target, .. } = record.event else { panic!("{record:?}") };
        action + &target.unwrap_or_default()
    };
    queue.take().into_iter().map(name).collect()
}

#[test]
fn a_group_leaves_out_an_entry_whose_waiter_has_timed_out() {
    let queue = Queue::default();
    queue.push(queued("late", awaited(Duration::ZERO).0)).unwrap();
    queue.push(queued("timely", awaited(HOUR).0)).unwrap();
    queue.push(queued("unawaited", OnFailure::Retried)).unwrap();
    assert_eq!(take(&queue), ["timely", "unawaited"]);
    assert!(queue.is_empty());
}

#[test]
fn a_failure_tells_the_waiters_and_keeps_the_rest_in_order() {
    let queue = Queue::default();
    let (on_failure, mut answered) = awaited(HOUR);
    queue.push(queued("awaited", on_failure)).unwrap();
    queue.push(queued("third", OnFailure::Retried)).unwrap();

    queue.put_back(vec![
        queued("first", OnFailure::Retried),
        queued("once", OnFailure::Once),
        queued("second", OnFailure::Retried),
    ]);
    queue.fail_waiters(&Error::Timeout(HOUR));

    assert!(matches!(answered.try_recv(), Ok(Err(Error::GroupFailed(_)))));
    assert_eq!(take(&queue), ["first", "second", "third"]);
}

#[test]
fn calls_are_refused_before_entries_are_and_lost_entries_are_counted() {
    let queue = Queue::default();
    queue.reserve(MAX_BYTES);
    assert!(queue.is_backlogged());
    queue.push(queued("last", OnFailure::Retried)).unwrap();
    for on_failure in [OnFailure::Retried, OnFailure::Retried, awaited(HOUR).0] {
        assert!(matches!(queue.push(queued("over", on_failure)), Err(Error::QueueFull)));
    }

    queue.release(MAX_BYTES);
    assert!(!queue.is_backlogged());
    assert_eq!(take(&queue), ["last", "records_lost2"]);
    assert!(take(&queue).is_empty());
}
