//! What Pingora asks of a stream.

use std::sync::Arc;

use pingora_core::protocols::raw_connect::ProxyDigest;
use pingora_core::protocols::{self as pingora, SocketDigest, TimingDigest};
use tokio::io::AsyncWriteExt;

use crate::net::wire::Wire;

#[async_trait::async_trait]
impl pingora::Shutdown for Wire {
    async fn shutdown(&mut self) {
        let _ = AsyncWriteExt::shutdown(self).await;
    }
}

impl pingora::UniqueID for Wire {
    fn id(&self) -> i32 {
        self.number()
    }
}

impl pingora::Ssl for Wire {}

impl pingora::Peek for Wire {}

impl pingora::GetTimingDigest for Wire {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl pingora::GetProxyDigest for Wire {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl pingora::GetSocketDigest for Wire {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        None
    }
}
