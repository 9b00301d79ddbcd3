//! A server's live tools beside their pins.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::PathBuf;

use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};
use serde::Serialize;
use serde_json::Value;
use similar::TextDiff;

use crate::app::Config;
use crate::base::text::{self, word};
use crate::cli::output::{self, print};
use crate::model::Effect;
use crate::model::flow::Audience;
use crate::pipeline::Operator;
use crate::policy::Rules;
use crate::policy::pins::{self, ServerPins, ToolPin};
use crate::upstream::mcp::Survey;

pub struct Review {
    server: String,
    file: PathBuf,
    pinned: ServerPins,
    live: Survey,
    /// Whether the rules judge a write by where it goes.
    is_contained: Result<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Pinned,
    New,
    Changed,
    /// The server no longer lists it.
    Gone,
}

/// A tool, a prompt, or with neither name the server's instructions.
#[derive(Serialize)]
struct Row<'a> {
    id: String,
    server: &'a str,
    tool: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<&'a str>,
    status: Status,
    effect: Option<Effect>,
    definition: Option<Value>,
    /// What was pinned, where that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pinned: Option<Value>,
}

impl Review {
    pub async fn of(operator: &Operator, config: &Config, server: String) -> Result<Self> {
        let live = config.survey(operator, &server).await?;
        let file = config.policies().join(pins::file_name(&server));
        let pinned = match std::fs::read_to_string(&file) {
            Ok(text) => {
                serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                    let help = "Correct it, or delete it and pin the server afresh.";
                    miette!(help = help, "cannot read {}: {error}", file.display())
                })?
            }
            Err(error) if error.kind() == ErrorKind::NotFound => ServerPins::default(),
            Err(error) => bail!("cannot read {}: {error}", file.display()),
        };
        let rules = config.snapshot(&config.policies()).and_then(Rules::compile);
        Ok(Self {
            server,
            file,
            pinned,
            live,
            is_contained: rules.map(|rules| rules.is_contained()),
        })
    }

    /// The pin that a live tool should have. The operator's edits outlast only what is safe.
    fn next_pin(&self, name: &str, definition: &Value) -> ToolPin {
        let is_contained = matches!(self.is_contained, Ok(true));
        let inferred = pins::infer(definition, is_contained);
        match self.pinned.tools.get(name) {
            Some(pin) if !self.live.agrees(definition, &pin.definition) => {
                pin.tightened_by(inferred)
            }
            Some(pin) if is_contained => pin.completed_by(inferred),
            Some(pin) => pin.clone(),
            None => inferred,
        }
    }

    fn rows(&self) -> Vec<Row<'_>> {
        let row = |tool: Option<_>, live: Option<Value>, pinned: Option<Value>, effect| {
            let status = match (&live, &pinned) {
                (Some(live), Some(pin)) if live == pin || self.live.agrees(live, pin) => {
                    Status::Pinned
                }
                (Some(_), Some(_)) => Status::Changed,
                (Some(_), None) => Status::New,
                (None, _) => Status::Gone,
            };
            let server = &*self.server;
            let id = tool.map_or(server.to_owned(), |tool| format!("{server}/{tool}"));
            let pinned = pinned.filter(|_| status != Status::Pinned);
            Row { id, server, tool, prompt: None, status, effect, definition: live, pinned }
        };
        let [said, pinned] = [&self.live.instructions, &self.pinned.instructions]
            .map(|instructions| instructions.clone().map(Value::from));
        let instructions =
            (said.is_some() || pinned.is_some()).then(|| row(None, said, pinned, None));
        let names: BTreeSet<_> = self.live.tools.keys().chain(self.pinned.tools.keys()).collect();
        let tools = names.into_iter().map(|name| {
            let live = self.live.tools.get(name);
            let pin = self.pinned.tools.get(name);
            let effect =
                live.map(|live| self.next_pin(name, live).effect).or(pin.map(|pin| pin.effect));
            row(Some(name.as_str()), live.cloned(), pin.map(|pin| pin.definition.clone()), effect)
        });
        let names = BTreeSet::from_iter(self.live.prompts.keys().chain(self.pinned.prompts.keys()));
        let prompts = names.into_iter().map(|name| {
            let [live, pin] =
                [&self.live.prompts, &self.pinned.prompts].map(|all| all.get(name).cloned());
            let id = format!("{} (prompt {name})", self.server);
            Row { id, prompt: Some(name), ..row(None, live, pin, None) }
        });
        instructions.into_iter().chain(tools).chain(prompts).collect()
    }

    pub fn list(self, json: bool) -> Result<()> {
        let rows = self.rows();
        if json {
            return rows.iter().try_for_each(output::json);
        }
        table(&rows);
        for row in rows.iter().filter(|row| matches!(row.status, Status::New | Status::Changed)) {
            let [before, after] = [&row.pinned, &row.definition].map(|side| match side {
                Some(Value::String(instructions)) => format!("{instructions}\n"),
                Some(definition) => format!("{definition:#}\n"),
                None => String::new(),
            });
            let diff = TextDiff::from_lines(&before, &after).unified_diff().to_string();
            let name = text::line(&row.id);
            let diff = text::block(&diff);
            print(format_args!("\n{name} is {}:\n{}", word(row.status), diff.trim_end()));
        }
        Ok(())
    }

    pub fn pin(self) -> Result<()> {
        let depends = |tool| pins::infer(tool, true) != pins::infer(tool, false);
        let mut unpinned =
            self.live.tools.iter().filter(|(name, _)| !self.pinned.tools.contains_key(*name));
        if self.file.parent().and_then(|tools| tools.parent()).is_some_and(|folder| folder.exists())
            && unpinned.any(|(_, tool)| depends(tool))
            && let Err(error) = self.is_contained
        {
            return Err(error.wrap_err("a new pin depends on the rules, which do not load"));
        }
        let tools =
            self.live.tools.iter().map(|(name, live)| (name.clone(), self.next_pin(name, live)));
        let pins = ServerPins {
            instructions: self.live.instructions.clone(),
            tools: tools.collect(),
            prompts: self.live.prompts.clone(),
            resources: self.live.has_resources,
        };
        if pins != self.pinned || !self.file.exists() {
            self.write(&pins).wrap_err_with(|| format!("cannot write {}", self.file.display()))?;
        }
        let mut rows = self.rows();
        rows.retain(|row| row.status != Status::Pinned);
        let count = pins.tools.len();
        let file = self.file.display();
        if rows.is_empty() {
            print(format_args!("{}: {count} tools, as already pinned in {file}", self.server));
        } else {
            table(&rows);
            print(format_args!("Pinned {count} tools in {file}. Review their effects there."));
        }
        let differs = |(name, pin): &(&String, &ToolPin)| self.pinned.tools.get(*name) != Some(pin);
        let assumed = Vec::from_iter(
            pins.tools.iter().filter(differs).map(|(name, pin)| assumptions(name, pin)),
        );
        if !assumed.is_empty() {
            print("\nAssumed from their schemas and hints. Correct the file where it is wrong:");
            output::table(["TOOL", "GOES TO", "PAYS", "RESULT"], assumed);
        }
        Ok(())
    }

    /// Whole or not at all, since a gateway may be reading it.
    fn write(&self, pins: &ServerPins) -> Result<()> {
        let folder = self.file.parent().unwrap_or(&self.file);
        std::fs::create_dir_all(folder).into_diagnostic()?;
        // A reviewer must be able to see every character that a model will.
        let lines = serde_json::to_string_pretty(pins).into_diagnostic()?;
        let text: String =
            lines.split('\n').map(|line| output::escape_hidden(line) + "\n").collect();
        let draft = self.file.with_extension("draft");
        std::fs::write(&draft, text)
            .and_then(|()| std::fs::rename(&draft, &self.file))
            .into_diagnostic()
    }
}

fn table(rows: &[Row]) {
    let cells = rows.iter().map(|row| {
        let said = row.definition.as_ref().or(row.pinned.as_ref());
        let said = said.and_then(|said| said.get("description").unwrap_or(said).as_str());
        let name = if row.tool.or(row.prompt).is_some() {
            row.id.clone()
        } else {
            format!("{} (instructions)", row.id)
        };
        let said = text::shorten(
            said.unwrap_or_default().trim_start().lines().next().unwrap_or_default(),
            50,
        )
        .into_owned();
        [name, word(row.status), word(row.effect), said]
    });
    output::table(["TOOL", "STATUS", "EFFECT", "DESCRIPTION"], cells);
}

fn assumptions(name: &str, pin: &ToolPin) -> [String; 4] {
    let changed = pin.changes.iter().map(|name| format!("the readers of {name}"));
    let named = Vec::from_iter(pin.destinations.iter().cloned().chain(changed)).join(", ");
    let goes = match pin.audience() {
        _ if !named.is_empty() => named,
        Audience::Own => "no outsider".into(),
        Audience::Addressed => "links in its arguments".into(),
        Audience::Open => "unknown".into(),
    };
    let pays = if pin.effect == Effect::Read { Vec::new() } else { pins::amounts(&pin.definition) };
    [
        name.into(),
        goes,
        pays.join(", "),
        Vec::from_iter(pin.result().into_iter().map(word)).join(", "),
    ]
}
