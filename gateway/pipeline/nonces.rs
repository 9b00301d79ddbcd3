//! Things that an agent may do once, whichever replica it asks.

use jiff::Timestamp;

use super::Gateway;
use crate::model::{Refusal, now};
use crate::store::rounds;

impl Gateway {
    /// Says whether this is the first use of `nonce`, and in time.
    pub async fn spend_nonce(&self, nonce: &str, expires: Timestamp) -> Result<bool, Refusal> {
        let spend = async {
            let mut db = self.store().begin().await?;
            let is_first = rounds::spend(&mut db, nonce, expires).await?;
            db.commit().await?;
            Ok(is_first)
        };
        Ok(now() < expires && self.in_time(spend).await?)
    }

    /// For a use that came to nothing. If this cannot be stored, the nonce stays spent.
    pub async fn give_back_nonce(&self, nonce: &str) {
        let give_back = async {
            let mut db = self.store().begin().await?;
            rounds::give_back(&mut db, nonce).await?;
            Ok(db.commit().await?)
        };
        let _ = self.in_time(give_back).await;
    }
}
