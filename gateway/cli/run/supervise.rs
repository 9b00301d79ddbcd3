//! Starting a run's sandbox, and attending it until no process is left in it.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use miette::{IntoDiagnostic, Report, Result, bail, miette};
use rustix::process::Pid;
use tokio::process::Child;

use super::announce::Announcer;
use super::connection::GatewayConnection;
use super::finish;
use super::signals::Signals;
use crate::base::config::Period;
use crate::identity::Grant;
use crate::model::run::{self, RunEnding, RunReport};
use crate::sandbox::Masks;
use crate::sandbox::cgroups::Cgroups;
use crate::sandbox::handover::{Handover, Sockets, Waiting};
use crate::sandbox::process::Process;
use crate::sandbox::terminal::Terminal;
use crate::sandbox::{self, AgentConfig, Plan, Sandbox};
use crate::workspace::{Owner, Workspace};

pub struct Run<'a> {
    pub agent: &'a AgentConfig,
    pub grant: &'a Grant,
    pub record: run::Run,
    pub workspace: &'a mut Workspace,
}

pub struct Ended {
    pub ending: RunEnding,
    /// Why Tollhouse stopped it.
    pub cause: Option<Report>,
}

impl Ended {
    fn stopped(cause: Report) -> Self {
        Self { ending: RunEnding::Stopped, cause: Some(cause) }
    }

    fn exited(status: ExitStatus) -> Self {
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        let status = code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1);
        Self { ending: RunEnding::Exited { status }, cause: None }
    }
}

impl Run<'_> {
    /// After an error, the command has not started.
    pub async fn supervise(
        self,
        plan: Plan,
        connection: &mut GatewayConnection<'_>,
    ) -> Result<Ended> {
        let mut terminal = Terminal::open().into_diagnostic()?;
        let ended = self.supervise_with(plan, connection, &mut terminal).await;
        terminal.into_iter().for_each(Terminal::close);
        ended
    }

    async fn supervise_with(
        mut self,
        plan: Plan,
        connection: &mut GatewayConnection<'_>,
        terminal: &mut Option<Terminal>,
    ) -> Result<Ended> {
        let (started, sockets) = Started::new(plan, &connection.gateway.settings, terminal).await?;
        if let Err(error) = self.record_start(started.waiting.pid, &started.init, connection).await
        {
            started.init.kill().await;
            Cgroups(self.workspace.owner().cgroups.clone()).remove();
            return Err(error);
        }
        eprintln!("tollhouse: actor {}", self.grant.actor);
        let serve =
            connection.keep_attached(&sockets, self.grant, Announcer::new(terminal.as_ref()));
        Ok(started.attend(terminal, self.agent.time, serve).await)
    }

    async fn record_start(
        &mut self,
        pid: Pid,
        init: &Process,
        connection: &GatewayConnection<'_>,
    ) -> Result<()> {
        let Grant { actor, agent, person, .. } = self.grant;
        let owner = Owner {
            config: connection.gateway.settings.file.path().into(),
            actor: actor.clone(),
            agent: agent.clone(),
            person: person.clone(),
            cgroups: Cgroups::cap(self.agent, pid)?.0,
        };
        self.workspace.begin(owner).into_diagnostic()?;
        finish::start_keeper(self.workspace, init).into_diagnostic()?;
        let write = self.workspace.roots().iter().map(|root| root.display().to_string()).collect();
        let report = RunReport::Start(run::Run { write, ..self.record.clone() }.into());
        connection.gateway.report(self.grant, report).await.map(drop)
    }
}

/// A sandbox whose command waits to be let go.
pub struct Started {
    child: Child,
    waiting: Waiting,
    init: Process,
    masks: Masks,
    signals: Signals,
}

impl Started {
    pub async fn new(
        mut plan: Plan,
        settings: &sandbox::Settings,
        terminal: &mut Option<Terminal>,
    ) -> Result<(Self, Sockets)> {
        plan.terminal = terminal.as_ref().map(Terminal::path).transpose().into_diagnostic()?;
        let Sandbox { mut command, handover, masks } = plan.prepare(settings)?;
        let signals = Signals::new().into_diagnostic()?;
        terminal.iter_mut().try_for_each(|it| it.give_to(&mut command)).into_diagnostic()?;
        // In a group of its own, bubblewrap does not die of a Ctrl-C that the command would handle.
        let mut child = command.process_group(0).kill_on_drop(true).spawn().into_diagnostic()?;
        drop(command);
        let (sockets, waiting) = set_up(handover, &mut child).await?;
        let init = Process::init_of(waiting.pid).into_diagnostic()?;
        Ok((Self { child, waiting, init, masks, signals }, sockets))
    }

    /// `serve` answers the sandbox's calls, and ends only with the reason why it cannot.
    pub async fn attend(
        self,
        terminal: &mut Option<Terminal>,
        time: Option<Period>,
        serve: impl Future<Output = Report>,
    ) -> Ended {
        let Self { mut child, waiting, init, masks, mut signals } = self;
        let pid = waiting.pid;
        let attend = async {
            terminal.iter_mut().try_for_each(Terminal::relay_keys)?;
            waiting.let_go().await?;
            signals.forward(pid, terminal.as_ref()).await;
            std::io::Result::Ok(())
        };
        let time = async {
            match time {
                Some(time) => tokio::time::sleep(time.0).await,
                None => std::future::pending().await,
            }
        };
        let ended = tokio::select! {
            status = child.wait() => status.into_diagnostic().map_or_else(Ended::stopped, Ended::exited),
            Err(error) = attend => Ended::stopped(Report::from_err(error)),
            error = serve => Ended::stopped(error),
            () = time => Ended { ending: RunEnding::OutOfTime, cause: None },
            path = masks.uncovered() => Ended::stopped(miette!(
                help = "Keep the gateway's files outside the working folder, and tokens out of git's config.",
                "ended the run: {} was replaced, which uncovered it to the sandbox",
                path.display()
            )),
        };
        // What the command left running could otherwise write after the folder was looked at.
        init.kill().await;
        ended
    }
}

async fn set_up(handover: Handover, child: &mut Child) -> Result<(Sockets, Waiting)> {
    tokio::select! {
        Ok(received) = handover.receive() => Ok(received),
        _ = child.wait() => bail!(help = sandbox::remedy(), "the sandbox could not be set up"),
    }
}
