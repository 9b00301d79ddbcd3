//! What must hold for every call, whichever door it comes through.

mod agent;
mod drain;
mod endings;
mod housekeeping;
mod masking;
mod overrides;
mod owners;
mod same_call;
mod scene;
mod unsent;
mod websockets;
mod wire;

/// A way for an agent to make a call, and to come back for it once it is approved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Door {
    ProxyHttp1,
    ProxyHttp2,
    Route,
    /// A route, and then `POST /holds/<id>/resume`.
    RouteResume,
    Tunnel,
    WebSocket,
    McpHttp,
    /// An MCP server over HTTP, and then the tool `tollhouse_resume`.
    McpHttpResume,
    McpStdio,
    /// A stdio server, and then the tool `tollhouse_resume`.
    McpStdioResume,
}

impl Door {
    fn is_stdio(self) -> bool {
        matches!(self, Self::McpStdio | Self::McpStdioResume)
    }

    fn is_mcp(self) -> bool {
        self.is_stdio() || matches!(self, Self::McpHttp | Self::McpHttpResume)
    }
}

/// Makes a test named `<check>::<Door>` for each door, from an `async fn check(door: Door)`.
///
/// Servers run on a second thread, so that they still answer while the gateway is being stopped.
macro_rules! test_doors {
    ($check:ident: $($door:ident),+) => {
        #[expect(non_snake_case, reason = "each test is named after its door")]
        mod $check {
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
                async fn $door() {
                    Box::pin(super::$check(crate::pipeline::Door::$door)).await;
                }
            )+
        }
    };
}
use test_doors;

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, plain).unwrap();
    encoder.finish().unwrap()
}

const FORM: &str = "application/x-www-form-urlencoded";
const JSON: &str = "application/json";
const MULTIPART: &str = "multipart/form-data; boundary=edge";

/// A body of the type [`MULTIPART`].
fn multipart(fields: &[(&str, &str)]) -> String {
    let part = |(name, value): &(&str, &str)| {
        format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    fields.iter().map(part).collect::<String>() + "--edge--\r\n"
}
