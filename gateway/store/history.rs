//! What rules remember about actors.
