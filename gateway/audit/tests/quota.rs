use crate::audit::quota::StorageQuota;
use crate::base::config::Size;
use crate::base::limits::Limits;

#[test]
fn only_the_actor_that_stored_its_share_is_refused() {
    let quota =
        StorageQuota::new(&Limits { content_per_hour: Size(100), ..Limits::default() }, None);
    quota.charge(&[("busy", 60), ("quiet", 60), ("busy", 39)]);
    assert!(quota.check("busy").is_ok());

    quota.charge(&[("busy", 1)]);
    // Enough other actors to make it sweep its table.
    (0..100).for_each(|other| quota.charge(&[(&other.to_string(), 1)]));
    assert!(quota.check("busy").unwrap_err().message().contains("limits.content_per_hour"));
    assert!(quota.check("quiet").is_ok());
}

#[test]
fn a_full_disk_refuses_calls_only_to_the_embedded_store() {
    let limits = Limits { free_disk: Size(usize::MAX), ..Limits::default() };
    let embedded = StorageQuota::new(&limits, Some(std::env::temp_dir()));
    assert!(embedded.check("actor").unwrap_err().message().contains("limits.free_disk"));
    assert!(StorageQuota::new(&limits, None).check("actor").is_ok());
}
