//! A PostgreSQL server of one test's own, behind a wire that can be stalled and cut.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::tools;

/// It takes an order from each line of input, and is removed when the input ends.
const SCRIPT: &str = r#"
    source "$1"; start_postgres "$2"; echo "$postgres_url"
    control() { as_postgres "$postgres_bin/pg_ctl" -D "$postgres_data" -l "$postgres_data/log" -s -w "$@"; }
    while read -r order file; do
        case $order in
            restart) control -m immediate restart ;;
            copy) as_postgres "$postgres_bin/pg_basebackup" -d "$postgres_url" -D "$postgres_data.standby" -c fast -N ;;
            tls)
                as_postgres install -m 600 "$file" "$postgres_data/server.key"
                as_postgres cp "$file" "$postgres_data/server.crt"
                echo "ssl = on" >> "$postgres_data/postgresql.conf"
                control restart ;;
            second)
                as_postgres touch "$postgres_data.standby/standby.signal"
                as_postgres "$postgres_bin/pg_ctl" -D "$postgres_data.standby" -l "$postgres_data/second.log" -s -w start -o "-h ${file%:*} -p ${file#*:} -k '' -c max_connections=300"
                trap 'stop_postgres; postgres_data+=.standby; stop_postgres' EXIT ;;
            take-over)
                control -m immediate stop
                as_postgres "$postgres_bin/pg_ctl" -D "$postgres_data.standby" -s -w promote ;;
            promote | put-back)
                control -m immediate stop
                mv "$postgres_data/postmaster.opts" "$postgres_data.standby"
                rm -r "$postgres_data"
                mv "$postgres_data.standby" "$postgres_data"
                [ "$order" = put-back ] || as_postgres touch "$postgres_data/standby.signal"
                control restart 2>/dev/null
                [ "$order" = put-back ] || control promote ;;
        esac
        echo done
    done"#;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wire {
    Sound,
    Stalled,
    Cut,
    /// A commit reaches the server, and its answer is lost.
    CutAtCommit,
}

pub struct Postgres {
    pub url: String,
    /// The same server, by way of the wire.
    pub wired_url: String,
    pub wire: watch::Sender<Wire>,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    _relay: AbortOnDropHandle<()>,
}

impl Postgres {
    pub async fn start(settings: &str) -> Self {
        let mut shell = Command::new("bash");
        shell.args(["-ec", SCRIPT, "bash"]).arg(tools::source("tests/setup.sh")).arg(settings);
        let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(shell.stdout.take().unwrap()).lines();
        let url = output.next_line().await.unwrap().expect("PostgreSQL did not start");
        let server: SocketAddr = url.split(['@', '/']).nth(3).unwrap().parse().unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let wired_url =
            url.replace(&server.to_string(), &listener.local_addr().unwrap().to_string());
        let (wire, state) = watch::channel(Wire::Sound);
        let relay = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server, state.clone()));
            }
        });
        let input = shell.stdin.take().unwrap();
        Self { url, wired_url, wire, input, output, _relay: AbortOnDropHandle::new(relay) }
    }

    /// A crash and its recovery.
    pub async fn restart(&mut self) {
        self.order("restart").await;
    }

    /// Makes a standby, which hears of nothing from here on.
    pub async fn copy_to_standby(&mut self) {
        self.order("copy").await;
    }

    /// The server crashes, and the standby is promoted at its address.
    pub async fn fail_over(&mut self) {
        self.order("promote").await;
    }

    /// The server's files are put back as they were copied, which keeps its timeline.
    pub async fn put_copy_back(&mut self) {
        self.order("put-back").await;
    }

    /// Runs the standby beside the server.
    pub async fn start_standby(&mut self, address: SocketAddr) {
        self.order(&format!("second {address}")).await;
    }

    /// The server crashes, and the standby that runs beside it is promoted.
    pub async fn let_standby_take_over(&mut self) {
        self.order("take-over").await;
    }

    /// `file` holds a certificate and its key.
    pub async fn serve_tls(&mut self, file: &str) {
        self.order(&format!("tls {file}")).await;
    }

    async fn order(&mut self, order: &str) {
        self.input.write_all(format!("{order}\n").as_bytes()).await.unwrap();
        assert_eq!(self.output.next_line().await.unwrap().unwrap(), "done");
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, mut wire: watch::Receiver<Wire>) {
    let Ok(mut server) = TcpStream::connect(server).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (up, down) =
        (carry(from_client, to_server, wire.clone()), carry(from_server, to_client, wire.clone()));
    tokio::select! {
        _ = up => {}
        _ = down => {}
        _ = wire.wait_for(|wire| *wire == Wire::Cut) => {}
    }
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut wire: watch::Receiver<Wire>,
) -> Option<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let length = from.read(&mut buffer).await.ok().filter(|length| *length > 0)?;
        let state = *wire.wait_for(|wire| *wire != Wire::Stalled).await.ok()?;
        // The server's answer to a commit is its tag, `COMMIT`, after the message type `C`.
        if state == Wire::CutAtCommit && buffer[..length].starts_with(b"C\0\0\0\x0bCOMMIT") {
            tokio::time::sleep(Duration::from_millis(5)).await;
            return None;
        }
        to.write_all(&buffer[..length]).await.ok()?;
    }
}
