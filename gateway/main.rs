//! The `tollhouse` binary.

fn main() -> std::process::ExitCode {
    tollhouse::cli::main()
}
