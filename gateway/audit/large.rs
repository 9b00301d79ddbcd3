//! Large content on its way to the log.
//!
//! It is packed in its actor's turn, and its chunks are stored in small commits ahead of its
//! record. Other actors' records are committed in between.

use super::Log;
use super::chunks::Chunk;
use super::packing::{Draft, Prepared};
use super::rollback::Purpose;
use crate::base::heavy::{self, Turn};
use crate::model::{Content, Entry};
use crate::store;

/// How many new bytes one commit takes.
const STEP_BYTES: usize = 512 << 10;

impl Log {
    /// For [`super::Batch::offer`]. `None` if the content is quick to pack.
    pub async fn prepare(&self, actor: &str, content: &Content) -> Option<Prepared> {
        let weight = content.weight();
        if weight < heavy::LARGE {
            return None;
        }
        let time = crate::model::now().as_millisecond();
        let turn = match content {
            // It must not wait behind its actor's new calls. No actor's id holds a line feed.
            Content::Outcome(_) => Turn::take(&format!("{actor}\noutcomes"), weight).await,
            _ => Turn::take(actor, weight).await,
        };
        // Packing it again will report the error.
        let mut prepared = turn.run(|| Prepared::new(actor, content)).ok()?;
        let new_bytes = prepared.chunks().iter().map(Chunk::new_bytes).sum::<usize>();
        if new_bytes > STEP_BYTES && self.fault().is_none() {
            // If this fails, the record's own commit stores what is missing.
            prepared.is_stored_ahead =
                self.store_ahead(actor, time, prepared.chunks()).await.is_ok();
        }
        Some(prepared)
    }

    pub(super) async fn pack_large(&self, entry: Entry) -> store::Result<Draft> {
        let prepared = match &entry.content {
            Some(content) => self.prepare(entry.actor(), content).await,
            None => None,
        };
        Draft::pack_prepared(entry, prepared)
    }

    async fn store_ahead(&self, actor: &str, time: i64, mut chunks: &[Chunk]) -> store::Result<()> {
        while !chunks.is_empty() {
            let mut bytes = 0;
            let fits = |chunk: &&Chunk| {
                bytes += chunk.weight();
                bytes <= STEP_BYTES
            };
            let step;
            (step, chunks) = chunks.split_at(chunks.iter().take_while(fits).count());
            let commit = async {
                self.begin_for(Purpose::Records).await?.commit_chunks(actor, time, step).await
            };
            store::within(self.timeout(), commit).await?;
        }
        Ok(())
    }
}
