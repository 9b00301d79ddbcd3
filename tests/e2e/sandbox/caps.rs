//! Caps on a run's time, memory and processes.

use super::{as_ordinary_user, inside};
use crate::harness::{Gate, Ran};

#[tokio::test]
async fn a_run_that_is_out_of_time_ends_and_is_recorded() {
    let gate = Gate::new().config("agent.coder.time = '6s'").start().await;
    let ran = inside(&gate, "trap '' TERM; touch made; sleep 600").await;
    assert!(ran.code == Some(124) && ran.stderr.contains("created made"), "{ran:?}");
    assert_eq!(gate.records("run_end").await[0]["ending"], "out_of_time");
}

fn was_refused(ran: &Ran) -> bool {
    ran.code == Some(1) && ran.stdout.is_empty() && ran.stderr.contains("be enforced")
}

/// Which of the two it is depends on the host's control groups.
#[tokio::test]
async fn a_cap_is_enforced_or_the_run_is_refused() {
    let memory = "python3 -c 'b\"x\" * (300 << 20)'";
    let processes = "sh -c 'for n in $(seq 40); do sleep 60 & done'";
    for (cap, excess) in [("memory = '100 MiB'", memory), ("processes = 20", processes)] {
        let script = format!("echo started; if {excess}; then echo exceeded; fi");
        let free = Gate::new().start().await;
        assert_eq!(inside(&free, &script).await.ok(), "started\nexceeded\n");
        let setup = || Gate::new().config(&format!("agent.coder.{cap}")).with_database();
        let (ordinary, _binary) = as_ordinary_user(setup().await).await;
        for setup in [setup().await, ordinary] {
            let ran = inside(&setup, &script).await;
            assert!(was_refused(&ran) || ran.stdout == "started\n", "{ran:?}");
        }
    }
}
