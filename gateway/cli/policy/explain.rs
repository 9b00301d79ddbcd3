//! `tollhouse policy explain`.

use std::sync::Arc;

use jiff::Timestamp;
use miette::{Result, miette};
use serde_json::{Value, json};

use super::{Folder, recorded_decision, simulator};
use crate::app::Config;
use crate::policy::author::Reading;

use crate::base::text;
use crate::cli::output::{OutputFormat, json, print, table};

use crate::model::{Call, Content, History};
use crate::policy::Decision;
use crate::policy::author::{Explanation, Json, Reach, TestCase};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  tollhouse policy explain 5f3a09c1d2e4b687-42
  tollhouse policy explain --agent coder POST https://api.example.com/refunds --data '{\"amount\":140}'
  tollhouse policy explain --agent coder files/read_file --data '{\"path\":\"/srv/a\"}'
  tollhouse policy explain --agent coder --group coders")]
pub struct Args {
    /// A decision's record; or with --agent, METHOD URL, SERVER/TOOL, or nothing for all it can reach
    #[arg(value_name = "CALL", required_unless_present = "agent")]
    call: Vec<String>,
    #[command(flatten)]
    folder: Folder,
    /// The agent that makes an imagined call
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// A group that it is in (repeatable)
    #[arg(long = "group", value_name = "NAME", requires = "agent")]
    groups: Vec<String>,
    /// A claim of its token; VALUE is JSON, or else text (repeatable)
    #[arg(long = "claim", value_name = "NAME=VALUE", value_parser = |text: &str| pair(text, '='), requires = "agent")]
    claims: Vec<(String, String)>,
    /// A label in its history (repeatable)
    #[arg(long = "label", value_name = "NAME", requires = "agent")]
    labels: Vec<String>,
    /// A header of the request (repeatable)
    #[arg(long = "header", value_name = "NAME: VALUE", value_parser = |text: &str| pair(text, ':'), requires = "agent")]
    headers: Vec<(String, String)>,
    /// The JSON body, or the tool's arguments
    #[arg(long, value_name = "JSON", requires = "agent")]
    data: Option<String>,
    /// A URL-encoded body
    #[arg(long, value_name = "FORM", requires = "agent", conflicts_with = "data")]
    form: Option<String>,
    /// Where GitHub would say that a GraphQL mutation's ids lie; they are not looked up (repeatable)
    #[arg(long = "repository", value_name = "OWNER/NAME", requires = "agent")]
    repositories: Vec<String>,
    /// The request is signed for this service of AWS
    #[arg(long, value_name = "SERVICE", requires = "agent")]
    aws: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn pair(text: &str, between: char) -> Result<(String, String), String> {
    let (name, value) = text.split_once(between).ok_or(format!("it has no {between}"))?;
    Ok((name.trim().into(), value.trim().into()))
}

pub async fn run(config: &Config, args: Args) -> Result<()> {
    if args.agent.is_none() {
        return recorded(config, &args).await;
    }
    let rules = args.folder.rules(config)?;
    let simulator = simulator(config)?;
    let imagined = args.test_case();
    let format = OutputFormat::from_flag(args.json);
    let misused = |why| miette!(help = "See --help for examples.", "{why}");
    if args.call.is_empty() {
        return show_reach(rules.reach(&simulator.actor(&imagined).map_err(misused)?), format);
    }
    let simulated = simulator.simulate(&imagined).map_err(misused)?;
    let history = History { labels: args.labels.iter().cloned().collect(), ..History::default() };
    let explained = simulated.explain(&rules, &history, Timestamp::now()).map_err(misused)?;
    show(&simulated.call.headline(), &simulated.call, &history, explained, format)
}

impl Args {
    fn test_case(&self) -> TestCase {
        let words = Some(self.call.join(" "));
        let data = self.data.clone().map(Json::Text);
        let (request, tool) = if self.call.len() == 1 && !self.call.concat().contains(' ') {
            (None, words)
        } else {
            (words, None)
        };
        let is_http =
            request.iter().flat_map(|line| line.split(' ').nth(1)).any(|url| url.contains("://"));
        let (json, args) = if is_http { (data, None) } else { (None, data) };
        let claim = |text: &String| serde_json::from_str(text).unwrap_or(Value::from(text.clone()));
        TestCase {
            agent: self.agent.clone(),
            groups: Some(self.groups.clone()),
            claims: Some(
                self.claims.iter().map(|(name, text)| (name.clone(), claim(text))).collect(),
            ),
            headers: (!self.headers.is_empty()).then(|| self.headers.iter().cloned().collect()),
            form: self.form.clone(),
            repositories: Some(self.repositories.iter().cloned().collect()),
            aws: self.aws.clone().map(Reading::For),
            request,
            tool,
            json,
            args,
            ..TestCase::default()
        }
    }
}

/// By the rules of its own time, unless `--policies` names others.
async fn recorded(config: &Config, args: &Args) -> Result<()> {
    let id = args.call.join(" ");
    let help = "`tollhouse audit show` lists records. To imagine a call, give --agent.";
    let (mut reader, stored) = recorded_decision(config, &id, help).await?;
    let Some(Content::Call { actor, call, history, .. }) = reader.content(&stored).await? else {
        return Err(miette!("the content of {id} was erased"));
    };
    let rules = match args.folder.policies {
        Some(_) => Arc::new(args.folder.rules(config)?),
        None => reader.rules(stored.record.event.decided().map_or("", |it| &it.snapshot)).await?,
    };
    let whole = reader.with_body(&stored, &call).await?;
    let explain = |call| rules.explain(&history, &actor, call, stored.record.time);
    let explained = explain(&call).ok().or_else(|| explain(whole.as_ref()?).ok());
    let explained =
        explained.ok_or_else(|| miette!("these rules need the body, which was not kept whole"))?;
    show(&id, &call, &history, explained, OutputFormat::from_flag(args.json))
}

fn show(
    id: &str,
    call: &Call,
    history: &History,
    explained: Explanation,
    format: OutputFormat,
) -> Result<()> {
    let Explanation { decision: Decision { verdict, effect, rules: by, reason, .. }, rules } =
        explained;
    let call = text::shorten(&call.headline(), 300).into_owned();
    if format == OutputFormat::Json {
        return json(&json!({
            "id": id, "call": call, "verdict": verdict, "effect": effect, "rules": by,
            "reason": reason, "history": history, "considered": rules,
        }));
    }
    let by = if by.is_empty() { String::new() } else { format!(", by {}", by.join(", ")) };
    let labels = Vec::from_iter(history.labels.iter().cloned()).join(", ");
    let verdict = format!("{}{by}", verdict.as_str());
    let lines = [
        ("Call", &*call),
        ("Effect", effect.as_str()),
        ("Labels", &labels),
        ("Verdict", &verdict),
        ("Reason", &reason),
    ];
    for (title, value) in lines.into_iter().filter(|(_, value)| !value.is_empty()) {
        print(format_args!("{title:8} {}", text::line(value)));
    }
    for rule in rules {
        print("");
        print(text::line(&format!("{} ({}, {}) {}", rule.id, rule.role, rule.place, rule.result)));
        let fields = rule.fields.iter().map(|(name, value)| format!("{name} is {value}"));
        for line in rule.failure.into_iter().chain(fields) {
            print(format_args!("  {}", text::line(&line)));
        }
    }
    Ok(())
}

fn show_reach(reach: Vec<Reach>, format: OutputFormat) -> Result<()> {
    if format == OutputFormat::Json {
        return reach.iter().try_for_each(json);
    }
    if reach.is_empty() {
        print("No permit applies to this agent, so it can reach nothing.");
        return Ok(());
    }
    let rows = reach.into_iter().map(|one| {
        let calls = if one.conditional { "some" } else { "all" };
        [one.action, one.resource, calls.into(), one.permits.join(", "), one.limits.join(", ")]
    });
    table(["ACTION", "RESOURCE", "CALLS", "PERMITTED BY", "MAY BE HELD OR DENIED BY"], rows);
    Ok(())
}
