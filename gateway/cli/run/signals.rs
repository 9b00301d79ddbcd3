//! Passing signals on to a sandbox's command.

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::signal::unix::{SignalKind, signal};

use crate::sandbox::terminal::Terminal;

pub struct Signals(Vec<(Signal, tokio::signal::unix::Signal)>);

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        let passed = [
            Signal::INT,
            Signal::QUIT,
            Signal::TERM,
            Signal::HUP,
            Signal::USR1,
            Signal::USR2,
            Signal::WINCH,
        ];
        let listen = |which: Signal| Ok((which, signal(SignalKind::from_raw(which.as_raw()))?));
        passed.into_iter().map(listen).collect::<Result<_, _>>().map(Self)
    }

    pub async fn forward(&mut self, command: Pid, terminal: Option<&Terminal>) {
        loop {
            let received = std::future::poll_fn(|context| {
                let mut signals = self.0.iter_mut();
                let ready = signals
                    .find_map(|(which, s)| s.poll_recv(context).is_ready().then_some(*which));
                ready.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
            });
            match received.await {
                Signal::WINCH => terminal.into_iter().for_each(Terminal::resize),
                // As a terminal would send them. The command makes its group just after it starts.
                key @ (Signal::INT | Signal::QUIT | Signal::HUP) => {
                    let _ =
                        kill_process_group(command, key).or_else(|_| kill_process(command, key));
                }
                other => drop(kill_process(command, other)),
            }
        }
    }
}
