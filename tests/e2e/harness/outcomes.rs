//! The check that ends every test: each forwarded call has exactly one outcome.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

/// The id of the log that a record is in.
pub fn log_of(record: &Value) -> &str {
    record["id"].as_str().unwrap().rsplit_once('-').unwrap().0
}

/// `unstopped` counts the gateways that were killed or are still running. Each of them may have
/// left one unsealed log in which outcomes are missing.
pub fn assert_one_outcome_each(records: &[Value], unstopped: usize) {
    let of_kind = |kind: &'static str| records.iter().filter(move |record| record["kind"] == kind);
    let pruned = of_kind("erased").any(|erased| erased["what"] == "records");
    let sealed: HashSet<_> = of_kind("sealed").map(log_of).collect();

    let mut outcomes = HashMap::new();
    for outcome in of_kind("outcome") {
        if let Some(first) = outcomes.insert(outcome["call"].as_str().unwrap(), outcome) {
            panic!("one call has two outcomes:\n{first}\n{outcome}");
        }
    }
    let mut unended = Vec::new();
    for decision in of_kind("decision").filter(|record| record["disposition"] == "forwarded") {
        if outcomes.remove(decision["id"].as_str().unwrap()).is_none() {
            assert!(
                !sealed.contains(log_of(decision)),
                "a sealed log has no outcome for {decision}"
            );
            unended.push(decision);
        }
    }
    let unfinished_logs: HashSet<_> = unended.iter().copied().map(log_of).collect();
    assert!(unfinished_logs.len() <= unstopped, "forwarded calls have no outcome: {unended:?}");
    assert!(pruned || outcomes.is_empty(), "outcomes belong to no forwarded call: {outcomes:?}");
}
