//! Reading the host that a TLS client asks for.

use bytes::Bytes;

use super::wire::Wire;
use crate::model::{Code, Host, Refusal};

/// The first byte of a TLS handshake.
pub const HANDSHAKE: u8 = 0x16;

/// The name in the ClientHello, which is left unread.
pub async fn server_name(wire: &Wire) -> Result<Option<Host>, Refusal> {
    let not_tls = || Refusal::new(Code::BadRequest, "The tunnel does not start with TLS.");
    let mut acceptor = rustls::server::Acceptor::default();
    let mut seen = Vec::new();
    loop {
        let bytes = wire.receive().await;
        seen.extend_from_slice(&bytes);
        let mut rest = &bytes[..];
        loop {
            if acceptor.read_tls(&mut rest).map_err(|_| not_tls())? == 0 {
                return Err(not_tls());
            }
            if let Some(accepted) = acceptor.accept().map_err(|_| not_tls())? {
                wire.unread(Bytes::from(seen));
                let name = accepted.client_hello().server_name().map(str::parse).transpose();
                return name.map_err(|_| not_tls());
            } else if rest.is_empty() {
                break;
            }
        }
    }
}
