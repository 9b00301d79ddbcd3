//! `tollhouse policy import`.

use std::io::Read;
use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, bail, ensure, miette};
use url::Url;

use super::{Folder, count, read_if_present, simulator, write_files};
use crate::app::Config;
use crate::base::config::Name;
use crate::base::text;
use crate::cli::init;
use crate::cli::output::{print, table};
use crate::model::Verdict;
use crate::policy::openapi::{
    self, Document, FILES, Grouping, Imported, MAX_BYTES, Pack, Server, Settings,
};
use crate::policy::{Rules, Snapshot, packs};

/// Of a first import.
const MAX_LISTED: usize = 60;

#[derive(clap::Subcommand)]
pub enum Format {
    /// From OpenAPI 3 or Swagger 2, in JSON or YAML. Reads pass, and the rest is held until you edit it
    Openapi(Args),
}

#[derive(clap::Args)]
pub struct Args {
    file: PathBuf,
    /// The pack's folder under apis/ in the policies folder [default: from the document's title]
    #[arg(long, value_parser = |text: &str| Name::try_from(text.to_owned()).map_err(|why| why.to_string()))]
    name: Option<Name>,
    /// Where the API is, in place of the document's first server. With no path, that server's is kept
    #[arg(long)]
    url: Option<Url>,
    /// What each permit covers [default: operation]
    #[arg(long)]
    by: Option<Grouping>,
    /// Permit only this agent [default: every agent]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Permit only the agents in this group
    #[arg(long, value_name = "NAME", conflicts_with = "agent")]
    group: Option<String>,
    #[command(flatten)]
    folder: Folder,
}

fn read_document(file: &Path) -> Result<Document> {
    let name = file.display().to_string();
    let help = if name.contains("://") {
        "Nothing is fetched. Download it first."
    } else {
        "Give a file in UTF-8."
    };
    let mut text = String::new();
    let read = std::fs::File::open(file)
        .and_then(|it| it.take(MAX_BYTES as u64 + 1).read_to_string(&mut text));
    read.map_err(|error| miette!(help = help, "cannot read {name}: {error}"))?;
    ensure!(text.len() <= MAX_BYTES, "{name} is over {} MiB", MAX_BYTES >> 20);
    Document::parse(&name, &text)
}

impl Args {
    /// What was imported before, which these options must not contradict.
    fn imported(&self, path: &str, text: &str) -> Result<Imported> {
        let mut imported =
            if text.is_empty() { Imported::default() } else { Imported::parse(path, text)? };
        let before = &imported.settings;
        let settings = Settings {
            url: self.url.clone().or(before.url.clone()),
            by: self.by.unwrap_or(before.by),
            agent: self.agent.clone().or(before.agent.clone()),
            group: self.group.clone().or(before.group.clone()),
        };
        let help =
            "Leave the options out, or delete that folder to start afresh, or give another --name.";
        ensure!(
            text.is_empty() || settings == *before,
            help = help,
            "{path} was made with other options"
        );
        imported.settings = settings;
        Ok(imported)
    }
}

/// Nothing is written until the whole document is known to be usable.
pub fn run(file: &Path, Format::Openapi(args): &Format) -> Result<()> {
    let document = read_document(&args.file)?;
    let Some(api) = args.name.as_ref().map(Name::to_string).or_else(|| document.name()) else {
        bail!(
            help = "Give it one with --name.",
            "{} has no title in Latin letters to name the pack by",
            args.file.display()
        );
    };
    let is_first = !file.exists();
    let config = match is_first {
        true => Config::parse(std::path::absolute(file).into_diagnostic()?, String::new())?,
        false => Config::load(file)?,
    };
    let (policies, folder) = (args.folder.path(&config), format!("apis/{api}"));
    let starter = if is_first && args.folder.policies.is_none() {
        packs::starter_files(&[])?
    } else {
        Vec::new()
    };
    let mut present = match policies.exists() {
        true => config.snapshot(&policies)?,
        false => Snapshot { files: Default::default(), settings: config.policy_settings()? },
    };
    for (name, text) in starter.iter().filter(|(name, _)| name.ends_with(".cedar")) {
        present.files.entry(name.clone()).or_insert((*text).into());
    }
    let paths = FILES.map(|name| format!("{folder}/{name}"));
    let mut files = FILES.map(|_| String::new());
    for (text, path) in files.iter_mut().zip(&paths) {
        *text = read_if_present(&policies.join(path))?;
    }
    let ([.., record_path], [.., record]) = (&paths, &files);
    let is_again = !record.is_empty();
    let help = "Give another --name, or delete that folder to start afresh.";
    ensure!(
        is_again || files.iter().all(String::is_empty),
        help = help,
        "{folder} has files, but no import.toml"
    );
    let imported = args.imported(record_path, record)?;
    let pack = openapi::import(
        &document,
        &api,
        imported,
        (&folder, files),
        present,
        &simulator(&config)?,
    )?;
    if let Some(ceiling) = config.ceiling() {
        pack.rules.check_within(&Rules::load(config.snapshot(&ceiling)?)?)?;
    }

    // Only a person's own word opens a private address, never a document's.
    let reach =
        pack.servers.iter().filter(|it| is_first && args.url.is_some() && is_private(&pack, it));
    let reach = Vec::from_iter(reach.map(address));
    if !starter.is_empty() {
        let more = if reach.is_empty() {
            String::new()
        } else {
            format!("\n[egress]\nreach = {reach:?}\n")
        };
        init::write_start(file, &more, starter)?;
    }
    if !pack.added.is_empty() {
        write_files(&policies, paths.iter().zip(&pack.files))?;
        print(format_args!("wrote  {}/", init::shown(&policies.join(&folder)).display()));
    }
    show(&pack, is_again);
    if !is_again {
        show_next_steps(&Config::load(file).unwrap_or(config), &document, &pack);
    }
    Ok(())
}

fn address(server: &Server) -> String {
    let host =
        if server.host.contains(':') { format!("[{}]", server.host) } else { server.host.clone() };
    format!("{host}:{}", server.port)
}

/// Whether the network guard is likely to refuse it.
fn is_private(pack: &Pack, server: &Server) -> bool {
    ![80, 443].contains(&server.port) || pack.rules.is_private(&server.host)
}

fn show(pack: &Pack, is_again: bool) {
    let outcome = |verdict| match verdict {
        Some(Verdict::Allow) => "passes",
        Some(Verdict::Hold) => "is held",
        Some(Verdict::Deny) | None => "is denied",
    };
    if !pack.added.is_empty() && (is_again || pack.added.len() <= MAX_LISTED) {
        print("");
        let rows = pack.added.iter().map(|(name, request, verdict)| {
            [name.clone(), request.clone(), outcome(*verdict).into()]
        });
        table(["NEW", "REQUEST", "AND"], rows);
    } else if !pack.added.is_empty() {
        print("Read its effects.toml for what counts as a read: some APIs change things by GET.");
    }
    print("");
    pack.gone.iter().for_each(|name| {
        print(format_args!(
            "gone   {} is no longer described. Its permit stays until you delete it.",
            text::line(name)
        ))
    });
    pack.notes.iter().for_each(|note| print(format_args!("note   {}", text::line(note))));
    let number = |wanted| pack.added.iter().filter(|it| it.2 == Some(wanted)).count();
    let hosts = Vec::from_iter(pack.servers.iter().map(Server::origin)).join(", ");
    print(match pack.added.len() {
        0 => "Nothing is new, and no file was changed.".into(),
        all => format!(
            "Imported {} on {hosts}: {} pass, and {} wait for a person.",
            count(all, "operation"),
            number(Verdict::Allow),
            number(Verdict::Hold)
        ),
    });
}

fn show_next_steps(config: &Config, document: &Document, pack: &Pack) {
    let file = init::shown(config.file.path());
    let is_reached = |server: &&Server| {
        config.egress.reach.iter().any(|it| it.name().is_none_or(|name| name == server.host))
    };
    let unreached = Vec::from_iter(
        pack.servers.iter().filter(|it| is_private(pack, it) && !is_reached(it)).map(address),
    );
    if !unreached.is_empty() {
        print(format_args!(
            "\nOnly public addresses on ports 80 and 443 are dialled. Put this in {}:",
            file.display()
        ));
        print(format_args!("  [egress]\n  reach = {unreached:?}"));
    }
    let has_key = |server: &&Server| {
        config.credential.iter().any(|it| it.get_ref().host().as_str() == server.host)
    };
    if let Some(((header, prefix), server)) =
        document.key_header().zip(pack.servers.iter().find(|it| !has_key(it)))
    {
        print(format_args!("\nTo keep its key from agents, put this in {}:", file.display()));
        print(format_args!(
            "  [[credential]]\n  host = {:?}\n  header = {header:?}\n  value = \"{prefix}${{API_KEY}}\"",
            address(server).trim_end_matches(":443")
        ));
    }
    print("\nNext:\n  tollhouse run --agent NAME -- COMMAND\n  tollhouse approvals");
}
