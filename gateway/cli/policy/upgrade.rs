//! `tollhouse policy upgrade`.

use miette::{Result, miette};
use similar::TextDiff;

use super::Folder;
use crate::app::Config;
use crate::base::files::replace_file;
use crate::base::text;
use crate::cli::output::print;
use crate::policy::packs::{self, Outdated};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    folder: Folder,
}

/// Says whether every copy is now up to date.
pub fn run(config: &Config, args: &Args) -> Result<bool> {
    let folder = args.folder.path(config);
    let outdated = packs::outdated(&folder)?;
    for Outdated { path, copy, today, is_edited } in &outdated {
        let shown = text::line(path);
        if *is_edited {
            let copy = copy.replace("\r\n", "\n");
            let diff = TextDiff::from_lines(copy.as_str(), today.text);
            let newer = format!("the {} pack, revision {}", today.pack, today.revision());
            print(format_args!("edited {shown}"));
            print(text::block(&diff.unified_diff().header(path, &newer).to_string()));
        } else {
            replace_file(&folder.join(path), today.text.as_bytes())
                .map_err(|error| miette!("cannot write {shown}: {error}"))?;
            print(format_args!("wrote  {shown}"));
        }
    }
    let is_done = !outdated.iter().any(|file| file.is_edited);
    print(match is_done {
        true => "The packs are up to date.",
        false => {
            "Edited files were left as they are. Take the fixes over, with the first line. Or move \
             your edits to [pack.NAME] in the config, delete the file, and run `tollhouse init --pack NAME`."
        }
    });
    Ok(is_done)
}
