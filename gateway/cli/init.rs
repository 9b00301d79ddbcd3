//! `tollhouse init`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, WrapErr};
use url::Url;

use super::output::print;
use super::tools::import::{self, ClientChange, ClientFile, Endpoint, Questions};
use crate::app::Config;
use crate::base::text;
use crate::policy;

const TEMPLATE: &str = include_str!("tollhouse.toml");

#[derive(clap::Args)]
pub struct Args {
    /// Also write these packs of rules, such as github,anthropic,pypi
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pack: Vec<String>,
    /// Move an MCP client's servers behind the gateway [default: those of every client found]
    #[arg(long, value_name = "FILE", num_args = 0..=1)]
    from: Option<Vec<PathBuf>>,
    /// Take each command, URL, variable and grant in those files without asking
    #[arg(long, requires = "from")]
    yes: bool,
    /// The agent that this client is to be
    #[arg(long, value_name = "NAME", default_value = "desktop", requires = "from")]
    agent: String,
}

/// Never overwrites a file, so it can be run again to add a pack.
pub fn run(file: &Path, args: Args) -> Result<()> {
    let starter = policy::packs::starter_files(&args.pack)?;
    let named = args.from.as_ref().and_then(|files| files.first()).map(PathBuf::as_path);
    let clients = args.from.as_ref().map(|_| import::read(named)).transpose()?;
    let policies = write_start(file, "", starter)?;
    if let Some(clients) = clients {
        add_servers(file, &clients, named.is_some(), &args)?;
    }
    print(format_args!(
        "\nNothing is permitted until a rule in {}/ says so. Next:\n  \
         tollhouse serve\n  tollhouse token --agent NAME\n\
         List your own domains and people in lists/own.txt there: what goes to others is held.",
        shown(&policies).display()
    ));
    Ok(())
}

/// The config, with `more` at its end, and these files in its policies folder. Gives that folder.
pub fn write_start(file: &Path, more: &str, starter: Vec<(String, &str)>) -> Result<PathBuf> {
    write_new(file, &format!("{TEMPLATE}{more}"))?;
    let policies = Config::load(file)?.policies();
    for (name, content) in starter {
        write_new(&policies.join(name), content)?;
    }
    Ok(policies)
}

fn add_servers(file: &Path, clients: &[ClientFile], is_named: bool, args: &Args) -> Result<()> {
    let config = Config::load(file)?;
    let taken = BTreeSet::from_iter(config.mcp.keys().map(ToString::to_string));
    let mut names =
        clients.iter().flat_map(ClientFile::servers).map(|(title, _)| import::name_of(&title));
    if let Some(name) = names.find(|name| is_named && taken.contains(name)) {
        miette::bail!(
            help = "Remove it from one of the two files. No server was added.",
            "{} already has a server named {name}",
            file.display()
        );
    }
    let [program, own] = [&std::env::current_exe().into_diagnostic()?, config.file.path()]
        .map(|it| it.display().to_string());
    let bridge = [&program, "--config", &own, "stdio", "--agent", &args.agent].map(String::from);
    let folder = config.file.folder();
    let has_key = |url: &Url| {
        config.credential.iter().any(|it| url.host_str() == Some(&it.get_ref().host().to_string()))
    };
    let urls = config.mcp.values().filter_map(|server| server.get_ref().url());
    let endpoints = urls.map(|url| Endpoint { url: url.clone(), has_key: has_key(url) }).collect();
    let imported = import::import(
        clients,
        folder,
        &taken,
        endpoints,
        &bridge,
        Questions::new(is_named, args.yes),
    )?;

    // A config that lists its servers in an inline table cannot take more sections.
    let added = format!("\n{}", imported.toml);
    Config::parse(file.into(), fs::read_to_string(file).into_diagnostic()? + &added)?;
    for (root, files) in [(folder, &imported.manifests), (&config.policies(), &imported.rules)] {
        files.iter().try_for_each(|(name, content)| write_new(&root.join(name), content))?;
    }
    if !imported.servers.is_empty() {
        let mut config = fs::File::options().append(true).open(file).into_diagnostic()?;
        config.write_all(added.as_bytes()).into_diagnostic()?;
        print(format_args!("added  {} to {}", imported.servers.join(", "), shown(file).display()));
    }
    imported.notes.iter().for_each(|note| print(format_args!("note   {}", text::line(note))));
    for ClientChange { path, moved, entry } in &imported.clients {
        let change =
            format!("in {} put this in place of {}", shown(path).display(), moved.join(", "));
        print(format_args!("\nRun `tollhouse tools pin`, and {}:\n", text::line(&change)));
        print(text::block(entry));
    }
    Ok(())
}

fn write_new(path: &Path, content: &str) -> Result<()> {
    if path.exists() {
        print(format_args!("kept   {}", shown(path).display()));
        return Ok(());
    }
    let folder = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(folder)
        .and_then(|()| fs::File::create_new(path)?.write_all(content.as_bytes()))
        .into_diagnostic()
        .wrap_err_with(|| format!("cannot write {}", path.display()))?;
    print(format_args!("wrote  {}", shown(path).display()));
    Ok(())
}

pub fn shown(path: &Path) -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(path).to_owned()
}
