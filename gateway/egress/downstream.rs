//! Reading from and writing to the agent, for every door.

use bytes::Bytes;
use pingora_core::protocols::http::ServerSession;

use crate::limits::Reservation;
use crate::refusal::Refusal;

/// Reads the rest of the request body, within the reservation's limits.
pub async fn read_body(
    _session: &mut ServerSession,
    _room: &mut Reservation,
) -> Result<Bytes, Refusal> {
    todo!()
}

/// Answers with `application/problem+json`.
pub async fn refuse(_session: &mut ServerSession, _refusal: &Refusal) {
    todo!()
}

/// Resolves when the caller hangs up. The request body must have been read. Safe to cancel.
pub async fn hung_up(_session: &mut ServerSession) {
    todo!()
}
