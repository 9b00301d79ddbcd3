//! `tollhouse init`.

use std::path::Path;

use miette::Result;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_config: &Path, _args: Args) -> Result<()> {
    todo!()
}
