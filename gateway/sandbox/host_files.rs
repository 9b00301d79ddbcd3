//! The host's files that every sandbox sees, and those among them that hold credentials.

use std::path::{Path, PathBuf};

use super::Occupant;

const SYSTEM: &str = "usr bin sbin lib lib32 lib64 libx32 opt nix/store";

/// Listed one by one, because root's sandbox could read all of `/etc`.
const ETC: &str = "alternatives apt/keyrings apt/trusted.gpg.d chromium.d debian_version fonts \
    group inputrc java java-* ld.so.cache ld.so.conf ld.so.conf.d localtime maven/logging \
    maven/m2.conf mime.types os-release passwd protocols python3* services ssl/openssl.cnf \
    terminfo timezone";

/// In a home folder.
const TOOLCHAINS: &str = ".asdf .bun/bin .cargo/bin .deno/bin .local/share/mise .local/share/pipx \
    .local/share/uv/python .local/share/uv/tools .nvm .pyenv .rbenv .rustup .volta go/bin";
/// People keep scripts with tokens in `.local/bin`, and a server needs only these of it.
const LAUNCHERS: &str = ".local/bin/mise .local/bin/pipx .local/bin/uv .local/bin/uvx";

const SYSTEM_CREDENTIALS: &str = "etc/java*/management/jmxremote.password opt/*/.condarc \
    opt/*/conf/settings.xml opt/*/etc/npmrc opt/*/pip.conf usr/etc/npmrc usr/local/etc/npmrc \
    usr/local/pip.conf usr/pip.conf";
const TOOLCHAIN_CREDENTIALS: &str = ".asdf/installs/*/*/etc/npmrc .asdf/installs/*/*/pip.conf \
    .local/share/mise/installs/*/*/etc/npmrc .local/share/mise/installs/*/*/pip.conf \
    .local/share/pipx/logs .local/share/pipx/venvs/*/pip.conf \
    .local/share/pipx/venvs/*/pipx_metadata.json .local/share/uv/tools/*/uv-receipt.toml \
    .nvm/versions/node/*/etc/npmrc .pyenv/versions/*/.condarc .pyenv/versions/*/envs/*/pip.conf \
    .pyenv/versions/*/pip.conf .rbenv/versions/*/etc/gemrc .volta/tools/image/node/*/etc/npmrc";

/// The paths that exist for these patterns, in which a step may end in `*`.
fn expand(base: &Path, patterns: &str) -> Vec<PathBuf> {
    let step = |paths: Vec<PathBuf>, step: &str| match step.strip_suffix('*') {
        None => paths.into_iter().map(|path| path.join(step)).collect(),
        Some(start) => {
            let entries = paths.iter().filter_map(|path| path.read_dir().ok()).flatten().flatten();
            let matching =
                entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
            matching.map(|entry| entry.path()).collect()
        }
    };
    let all =
        patterns.split_whitespace().flat_map(|it| it.split('/').fold(vec![base.into()], step));
    all.filter(|path| path.exists()).collect()
}

pub(super) fn shown(home: Option<&Path>, occupant: Occupant) -> Vec<PathBuf> {
    let programs = if occupant == Occupant::Server { LAUNCHERS } else { ".local/bin" };
    let in_home =
        home.into_iter().flat_map(|home| [TOOLCHAINS, programs].map(|it| expand(home, it)));
    let system = [expand(Path::new("/"), SYSTEM), expand(Path::new("/etc"), ETC)];
    system.into_iter().chain(in_home).flatten().collect()
}

pub(super) fn credentials(home: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let in_home = home.map(|home| expand(home, TOOLCHAIN_CREDENTIALS));
    expand(Path::new("/"), SYSTEM_CREDENTIALS).into_iter().chain(in_home.into_iter().flatten())
}

/// The Unix sockets that are bound just now, as far as their paths are absolute.
pub(super) fn sockets() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let paths = table.lines().filter_map(|line| line.split_once(" /"));
    paths.map(|(_, path)| Path::new("/").join(path)).collect()
}
